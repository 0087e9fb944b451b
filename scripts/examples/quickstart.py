"""Train a small transformer on the letters of a text, save it, and check the checkpoint."""

from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import transformer

from cluster import ops

TEXT = np.frombuffer(Path(__file__).with_name("lighthouse.txt").read_bytes(), np.uint8)
TOKENS = np.unique(TEXT, return_inverse=True)[1].astype(np.int32)
VOCABULARY = 32  # room for its letters, in a size that splits evenly


def main(worker, steps, batch, context, width, layers, heads, learning_rate):
    def loss_of(params, tokens):
        scores = transformer.logits(params, tokens[:, :-1], layers, heads)
        return ops.mean(ops.cross_entropy(scores, tokens[:, 1:]))

    variables = {}
    for name, value in transformer.initial_params(VOCABULARY, context, width, layers).items():
        pattern = next(each for each in transformer.SHARDING if fnmatchcase(name, each))
        variables[name] = worker.variable(name, value, transformer.SHARDING[pattern])
    velocity = {name: ops.zeros_like(variable.value) for name, variable in variables.items()}

    losses = []
    for step in range(1, steps + 1):
        starts = np.random.default_rng(step).integers(len(TOKENS) - context, size=(batch, 1))
        tokens = worker.distribute(TOKENS[starts + np.arange(context + 1)], ("data",))
        params = {name: variable.value for name, variable in variables.items()}
        loss, grads = ops.value_and_grad(loss_of)(params, tokens)
        for name, variable in variables.items():
            velocity[name] = 0.9 * velocity[name] + grads[name]
            variable.assign(variable.value - learning_rate * velocity[name])
        worker.report(step, loss=loss)
        losses.append(float(loss))
        if worker.index == 0 and (step % 10 == 0 or step in (1, steps)):
            print(f"step {step:3}/{steps}  loss {losses[-1]:.4f}")

    verify(worker, worker.checkpoints.save(steps).result())
    return losses


def verify(worker, saved):
    """Restore with another layout, and compare."""
    like = {
        name: SimpleNamespace(shape=variable.shape, dtype=variable.dtype, sharding=("data",))
        for name, variable in worker.variables.items()
    }
    for name, restored in worker.restore(saved, like).items():
        if restored.numpy().tobytes() != worker.variables[name].value.numpy().tobytes():
            raise AssertionError(f"{name} changed on its way through the checkpoint")
    if worker.index == 0:
        print(f"verified: {len(like)} tensors, restored with another layout, match bit for bit")
