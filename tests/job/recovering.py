"""A training program that lets a hook disturb it before each step."""

from pathlib import Path

import numpy as np

from cluster import ops

STEPS = 8
START = np.linspace(-1, 1, 48, dtype=np.float32).reshape(12, 4)


def train(worker, hook, victims):
    w = worker.variable("w", np.zeros_like(START), ("x",))
    done, _ = worker.checkpoints.restore()
    for step in range(done, STEPS):
        hook(worker, step, victims)
        batch = np.random.default_rng(step).standard_normal((12, 12), np.float32)
        x = worker.distribute(batch, ("x",))
        _, grad = ops.value_and_grad(lambda w, x: ops.mean(ops.tanh(x @ w) ** 2))(w.value, x)
        w.assign(w.value - 0.5 * grad)
        saving = worker.checkpoints.save(step + 1)
        if step % 2:
            saving.result()
        if worker.should_stop():
            break
    return done, worker.count, w.value.numpy()


def first_time(flag):
    if Path(flag).exists():
        return False
    Path(flag).touch()
    return True
