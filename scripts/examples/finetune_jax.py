"""Fine-tune a GPT-2 on a text with JAX and optax. Run it again, and it resumes."""

import json
from pathlib import Path

import gpt2_jax
import jax
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from jax.sharding import NamedSharding, PartitionSpec
from tokenizers import Tokenizer


def make_step(mesh, config, optimizer):
    """`step(state, tokens) -> (state, loss)`, and the state's shapes with their shardings."""

    def placed(leaf):  # every matrix is split over all devices, and so are its moments in Adam
        splits = leaf.ndim == 2 and leaf.shape[1] % mesh.size == 0
        spec = PartitionSpec(None, mesh.axis_names) if splits else PartitionSpec()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    def loss_of(params, tokens):
        scores = gpt2_jax.logits(params, tokens[:, :-1], config["n_head"])
        return optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:]).mean()

    def step(state, tokens):
        loss, grads = jax.value_and_grad(loss_of)(state["params"], tokens)
        updates, moments = optimizer.update(grads, state["optimizer"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}, loss

    shapes = gpt2_jax.shapes(config)
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    like = {"params": params, "optimizer": jax.eval_shape(optimizer.init, params)}
    like = jax.tree.map(placed, like)
    return jax.jit(step, donate_argnums=0, out_shardings=(shardings_of(like), None)), like


def shardings_of(tree):
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def fetch(model, file):
    """`model` is a folder, or a name on Hugging Face."""
    return str(Path(model, file)) if Path(model).is_dir() else hf_hub_download(model, file)


def main(worker, model, text, steps, batch, length, learning_rate, save_every):
    """Returns the loss of each step that it ran. `text` is relative to this file."""
    config = json.loads(Path(fetch(model, "config.json")).read_bytes())
    tokenizer = Tokenizer.from_file(fetch(model, "tokenizer.json")).compile()
    words = (Path(__file__).parent / text).read_text("utf-8-sig")
    corpus = np.array(tokenizer.encode(words).ids, np.int32)
    if not length < min(len(corpus), config["n_positions"] + 1):
        raise ValueError(f"length {length} is too much for the model or for {len(corpus)} tokens")

    optimizer = optax.adamw(learning_rate)
    train, like = make_step(worker.jax_mesh, config, optimizer)
    done, state = worker.checkpoints.restore(like)
    if state is like:  # nothing was saved yet
        params = worker.restore(fetch(model, "model.safetensors"), like["params"])
        init = jax.jit(optimizer.init, out_shardings=shardings_of(like["optimizer"]))
        state = {"params": params, "optimizer": init(params)}

    by_row, losses = NamedSharding(worker.jax_mesh, PartitionSpec("data")), []
    for step in range(done + 1, steps + 1):
        # A batch depends on the step alone, so a resumed run sees the same ones.
        starts = np.random.default_rng(step).integers(len(corpus) - length, size=(batch, 1))
        rows = corpus[starts + np.arange(length + 1)]
        tokens = jax.make_array_from_callback(rows.shape, by_row, rows.__getitem__)
        state, loss = train(state, tokens)
        worker.report(step, loss=loss)
        losses.append(float(loss))
        if worker.index == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")
        stopping = worker.should_stop()
        if stopping or step % save_every == 0 or step == steps:
            worker.checkpoints.save(step, state)  # in the background, while `state` is donated
        if stopping:
            break
    return losses
