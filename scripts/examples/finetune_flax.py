"""Fine-tune distilgpt2 with Flax and optax under plain `jax.distributed`, and export it.

    python finetune_flax.py runs/flax --processes 2 --process 0 &
    python finetune_flax.py runs/flax --processes 2 --process 1

Kill it and run it again, on any number of processes, and it resumes. At the end, transformers
can load runs/flax/export.
"""

import argparse
import json
import re
import shutil
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from cluster import checkpoint

fetch = partial(hf_hub_download, "distilbert/distilgpt2")
SPLIT = nnx.with_partitioning(nnx.initializers.normal(), (None, "devices"))  # of every matrix
Linear = partial(nnx.Linear, kernel_init=SPLIT)
Embed = partial(nnx.Embed, embedding_init=SPLIT)
Norm = partial(nnx.LayerNorm, epsilon=1e-5, use_fast_variance=False)


class Block(nnx.Module):
    def __init__(self, width, heads, rngs):
        def pair(first, out, hidden):
            layers = {first: (width, out), "c_proj": (hidden, width)}
            return nnx.Dict({name: Linear(*shape, rngs=rngs) for name, shape in layers.items()})

        self.heads = heads
        self.ln_1, self.attn = Norm(width, rngs=rngs), pair("c_attn", 3 * width, width)
        self.ln_2, self.mlp = Norm(width, rngs=rngs), pair("c_fc", 4 * width, 4 * width)

    def __call__(self, x):
        mixed = self.attn.c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(mixed, 3, axis=2), is_causal=True)
        x += self.attn.c_proj(attended.reshape(x.shape))
        return x + self.mlp.c_proj(jax.nn.gelu(self.mlp.c_fc(self.ln_2(x))))


class Gpt2(nnx.Module):
    def __init__(self):
        config, rngs = json.loads(Path(fetch("config.json")).read_bytes()), nnx.Rngs(0)
        width, heads = config["n_embd"], config["n_head"]
        self.wte = Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = Embed(config["n_positions"], width, rngs=rngs)
        self.h = nnx.List(Block(width, heads, rngs) for _ in range(config["n_layer"]))
        self.ln_f = Norm(width, rngs=rngs)

    def __call__(self, tokens):
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def stored_name(name):
    """From `h/0/ln_1/scale/value` to `transformer.h.0.ln_1.weight`."""
    name = re.sub("(kernel|scale|embedding)$", "weight", name.removesuffix("/value"))
    return "transformer." + name.replace("/", ".")


def main(folder, steps, save_every):
    say = partial(print, flush=True) if jax.process_index() == 0 else lambda _: None
    words = Path(__file__).with_name("lighthouse.txt").read_text("utf-8-sig")
    corpus = np.array(Tokenizer.from_file(fetch("tokenizer.json")).compile().encode(words).ids)
    optimizer = optax.adamw(1e-4)
    form, params = nnx.split(nnx.eval_shape(Gpt2))  # shapes and shardings, with no values
    moments = jax.eval_shape(optimizer.init, params)
    moments = optax.tree.map_params(optimizer, lambda _, like: like, moments, params)
    like = {"params": params, "optimizer": moments}

    def loss_of(params, tokens):
        scores = nnx.merge(form, params)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:]).mean()

    def update(state, tokens):
        loss, grads = jax.value_and_grad(loss_of)(state["params"], tokens)
        updates, moments = optimizer.update(grads, state["optimizer"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}, loss

    with checkpoint.Checkpointer(folder / "checkpoints", keep=2) as checkpoints:
        done, state = checkpoints.restore(like)
        if state is like:  # nothing was saved yet
            params = checkpoint.restore(fetch("model.safetensors"), params, rename=stored_name)
            state = {"params": params, "optimizer": optimizer.init(params)}
        shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
        train = jax.jit(update, donate_argnums=0, out_shardings=(shardings, None))
        for step in range(done + 1, steps + 1):
            # A batch depends on the step alone, so a resumed run sees the same ones.
            starts = np.random.default_rng(step).integers(len(corpus) - 32, size=(2, 1))
            state, loss = train(state, corpus[starts + np.arange(33)])
            say(f"step {step}: loss {float(loss):.4f}")
            if step % save_every == 0 or step == steps:
                checkpoints.save(step, state)  # in the background, while `state` is donated

    checkpoint.export(folder / "export", state["params"], rename=stored_name)
    for file in ("config.json", "tokenizer.json") if jax.process_index() == 0 else ():
        shutil.copyfile(fetch(file), folder / "export" / file)
    say(f"exported to {folder / 'export'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--coordinator", default="127.0.0.1:8476", help="process 0 listens here")
    for option, default in {"processes": 1, "process": 0, "steps": 20, "save-every": 5}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    args = parser.parse_args()
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,
    )
    with jax.set_mesh(
        jax.make_mesh((jax.device_count(),), ("devices",), (jax.sharding.AxisType.Auto,))
    ):
        main(args.folder, args.steps, args.save_every)
