"""GPT-2's architecture, written once for any mesh. Only SHARDING knows that there is one."""

import numpy as np

from cluster import ops

# The first matrix of each pair is split by columns and the second by rows, so that a pair needs
# one all-reduce. The first pattern that matches a name wins.
SHARDING = {
    "wte.weight": ("model", None),
    "*.c_attn.weight": (None, "model"),
    "*.c_fc.weight": (None, "model"),
    "*.c_attn.bias": ("model",),
    "*.c_fc.bias": ("model",),
    "*.c_proj.weight": ("model", None),
    "*": (),
}


def logits(params, tokens, layers, heads):
    """The scores of each next token: [batch, time] in, [batch, time, vocabulary] out."""
    batch, time = tokens.shape
    earlier = np.tril(np.ones((time, time), bool))

    def dense(x, name):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(x, name):
        return ops.layer_norm(x, params[f"{name}.weight"], params[f"{name}.bias"], 1e-5)

    def attend(x, name):
        parts = ops.split(dense(x, f"{name}.c_attn"), 3, axis=-1)
        q, k, v = (ops.reshape(part, (batch, time, heads, -1)) for part in parts)
        scores = ops.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        weights = ops.softmax(ops.where(earlier, scores, -np.inf))
        mixed = ops.einsum("bhqk,bkhd->bqhd", weights, v)
        return dense(ops.reshape(mixed, x.shape), f"{name}.c_proj")

    x = ops.take(params["wte.weight"], tokens, axis=0) + params["wpe.weight"][:time]
    for layer in (f"h.{i}" for i in range(layers)):
        x = x + attend(norm(x, f"{layer}.ln_1"), f"{layer}.attn")
        hidden = ops.gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
        x = x + dense(hidden, f"{layer}.mlp.c_proj")
    return ops.einsum("btd,vd->btv", norm(x, "ln_f"), params["wte.weight"])


def initial_params(vocabulary, context, width, layers):
    rng = np.random.default_rng(0)
    matrices = {"wte": (vocabulary, width), "wpe": (context, width)}
    norms = ["ln_f"]
    for layer in (f"h.{i}" for i in range(layers)):
        norms += [f"{layer}.ln_1", f"{layer}.ln_2"]
        matrices[f"{layer}.attn.c_attn"] = (width, 3 * width)
        matrices[f"{layer}.attn.c_proj"] = (width, width)
        matrices[f"{layer}.mlp.c_fc"] = (width, 4 * width)
        matrices[f"{layer}.mlp.c_proj"] = (4 * width, width)
    params = {}
    for name, shape in matrices.items():
        params[f"{name}.weight"] = 0.05 * rng.standard_normal(shape, np.float32)
        if name.startswith("h."):
            params[f"{name}.bias"] = np.zeros(shape[1], np.float32)
    for name in norms:
        params[f"{name}.weight"] = np.ones(width, np.float32)
        params[f"{name}.bias"] = np.zeros(width, np.float32)
    return params
