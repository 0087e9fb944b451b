"""A training program that can be told to kill something, once, at a given step."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from cluster import ops

STEPS = 8


def train(worker, hook=None):
    start = np.linspace(-1, 1, 48, dtype=np.float32).reshape(12, 4)
    w = worker.variable("w", start, ("x",))
    done, _ = worker.checkpoints.restore()
    for step in range(done, STEPS):
        if hook is not None:
            hook(worker, step)
        batch = np.random.default_rng(step).standard_normal((12, 12), np.float32)
        x = worker.distribute(batch, ("x",))
        _, grad = ops.value_and_grad(lambda w, x: ops.mean(ops.tanh(x @ w) ** 2))(w.value, x)
        w.assign(w.value - 0.5 * grad)
        saving = worker.checkpoints.save(step + 1)
        if step % 2:
            saving.result()
    return done, worker.count, w.value.numpy()


def first_time(flag):
    if Path(flag).exists():
        return False
    Path(flag).touch()
    return True


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def wait_to_be_killed():
    time.sleep(120)
