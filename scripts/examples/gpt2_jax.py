"""GPT-2 in plain JAX. `params` maps the names in Hugging Face's files to arrays."""

import jax
import jax.numpy as jnp


def shapes(config):
    """The shape of each trained parameter, from the model's config.json."""
    width = config["n_embd"]
    found = {
        "wte.weight": (config["vocab_size"], width),
        "wpe.weight": (config["n_positions"], width),
    }
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    layers = {f"h.{i}.{name}": block[name] for i in range(config["n_layer"]) for name in block}
    for name, shape in (layers | {"ln_f": (width,)}).items():
        found |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"transformer.{name}": shape for name, shape in found.items()}


def logits(params, tokens, heads):
    """The scores of each next token, [batch, length, vocabulary], for tokens [batch, length]."""
    params = {name.removeprefix("transformer."): value for name, value in params.items()}
    batch, length = tokens.shape

    def affine(x, name):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def normed(x, name):
        x = jax.nn.standardize(x, epsilon=1e-5, algorithm="stable")
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][:length]
    for layer in range(sum(name.endswith(".ln_1.weight") for name in params)):
        at = f"h.{layer}"
        mixed = affine(normed(x, f"{at}.ln_1"), f"{at}.attn.c_attn")
        q, k, v = jnp.split(mixed.reshape(batch, length, 3 * heads, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += affine(attended.reshape(x.shape), f"{at}.attn.c_proj")
        hidden = jax.nn.gelu(affine(normed(x, f"{at}.ln_2"), f"{at}.mlp.c_fc"))
        x += affine(hidden, f"{at}.mlp.c_proj")
    return normed(x, "ln_f") @ params["wte.weight"].T
