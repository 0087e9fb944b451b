"""Train a small transformer on the letters of a text, lose a host on the way, and go on."""

import os
import signal
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import transformer

from cluster import ops

TEXT = np.frombuffer(Path(__file__).with_name("lighthouse.txt").read_bytes(), np.uint8)
TOKENS = np.unique(TEXT, return_inverse=True)[1].astype(np.int32)
VOCABULARY = 32  # room for its letters, in a size that splits evenly


def main(worker, steps, batch, context, width, layers, heads, learning_rate, kill_at):
    """Each run trains up to the next multiple of `steps`, and returns the losses that it saw."""

    def loss_of(params, tokens):
        scores = transformer.logits(params, tokens[:, :-1], layers, heads)
        return ops.mean(ops.cross_entropy(scores, tokens[:, 1:]))

    variables, velocity = {}, {}
    for name, value in transformer.initial_params(VOCABULARY, context, width, layers).items():
        sharding = next(s for each, s in transformer.SHARDING.items() if fnmatchcase(name, each))
        variables[name] = worker.variable(name, value, sharding)
        velocity[name] = worker.variable(f"velocity/{name}", np.zeros_like(value), sharding)
    done, _ = worker.checkpoints.restore()

    losses, last = [], (done // steps + 1) * steps
    for step in range(done + 1, last + 1):
        starts = np.random.default_rng(step).integers(len(TOKENS) - context, size=(batch, 1))
        tokens = worker.distribute(TOKENS[starts + np.arange(context + 1)], ("data",))
        params = {name: variable.value for name, variable in variables.items()}
        loss, grads = ops.value_and_grad(loss_of)(params, tokens)
        # Only a run's first attempt starts from a multiple of `steps`, so this happens once.
        if worker.index == 1 and done % steps == 0 and step - done == kill_at:
            print(f"killing this host in step {step}, as a preemption might")
            os.kill(os.getpid(), signal.SIGKILL)
        for name, variable in variables.items():
            velocity[name].assign(0.9 * velocity[name].value + grads[name])
            variable.assign(variable.value - learning_rate * velocity[name].value)
        worker.report(step, loss=loss)
        worker.checkpoints.snapshot(step)  # in memory, where it outlives this process
        losses.append(float(loss))
        if worker.index == 0 and (step % 10 == 0 or step in (done + 1, last)):
            print(f"step {step:3}/{last}  loss {losses[-1]:.4f}")

    verify(worker, worker.checkpoints.save(last).result())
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
