"""Writes two frozen V1 graphs with seeded weights, each with an input and its output."""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from bench.suites.sessions import FEED, FETCH

v1 = tf.compat.v1
_UNITS, _CLASSES = 128, 12
_WINDOW, _SHRINK = 12, 0.709  # the cascade's field of view, and the step between two scales


def _weights(rng: np.random.Generator, *shape: int) -> Any:
    return v1.constant(rng.standard_normal(shape) / math.sqrt(math.prod(shape[:-1])), v1.float32)


def lstm(rng: np.random.Generator, frames: Any) -> Any:
    """A keyword spotter: `frames` is (steps, batch, features), and each step gets its classes."""
    steps, batch, features = frames.shape
    kernel, bias = _weights(rng, features + _UNITS, 4 * _UNITS), _weights(rng, 4 * _UNITS)
    inputs = v1.TensorArray(v1.float32, steps).unstack(frames)

    def step(at: Any, cell: Any, hidden: Any, outputs: Any) -> Any:
        gates = v1.nn.bias_add(v1.concat([inputs.read(at), hidden], 1) @ kernel, bias)
        admit, new, forget, emit = v1.split(gates, 4, 1)
        cell = v1.sigmoid(forget + 1) * cell + v1.sigmoid(admit) * v1.tanh(new)
        hidden = v1.sigmoid(emit) * v1.tanh(cell)
        return at + 1, cell, hidden, outputs.write(at, hidden)

    zeros = v1.zeros([batch, _UNITS])
    start = 0, zeros, zeros, v1.TensorArray(v1.float32, steps)
    outputs = v1.while_loop(lambda at, *_: at < steps, step, start)[-1].stack()
    return v1.nn.softmax(v1.reshape(outputs, [-1, _UNITS]) @ _weights(rng, _UNITS, _CLASSES))


def cascade(rng: np.random.Generator, image: Any) -> Any:
    """A face detector's first stage: two scores and a box for each window, at each scale."""

    def convolve(x: Any, side: int, outputs: int) -> Any:
        filters = _weights(rng, side, side, x.shape[-1], outputs)
        return v1.nn.bias_add(v1.nn.conv2d(x, filters, 1, "VALID"), _weights(rng, outputs))

    def prelu(x: Any) -> Any:
        return v1.where(x > 0, x, x * (0.25 * _weights(rng, x.shape[-1])))

    def scale(at: Any, size: Any, found: Any) -> Any:
        x = v1.image.resize_bilinear(image, v1.cast(size, v1.int32))
        x = v1.nn.max_pool(prelu(convolve(x, 3, 10)), 2, 2, "SAME")
        x = prelu(convolve(prelu(convolve(x, 3, 16)), 3, 32))
        windows = v1.concat([v1.nn.softmax(convolve(x, 1, 2)), convolve(x, 1, 4)], -1)
        return at + 1, size * _SHRINK, found.write(at, v1.reshape(windows, [-1, 6]))

    found = v1.TensorArray(v1.float32, 0, dynamic_size=True, infer_shape=False)
    start = 0, v1.constant(image.shape[1:3].as_list(), v1.float32) * 0.6, found
    loop = v1.while_loop(lambda _, size, __: v1.reduce_min(size) >= _WINDOW, scale, start)
    return loop[-1].concat()


def export(folder: Path) -> None:
    v1.disable_control_flow_v2()
    rng = np.random.default_rng(0)
    for build, shape in ((lstm, (100, 1, 40)), (cascade, (1, 240, 320, 3))):
        value = rng.standard_normal(shape, np.float32)
        with v1.Graph().as_default() as built, v1.Session() as session:
            v1.identity(build(rng, v1.placeholder(v1.float32, shape, "input")), "output")
            output = session.run(FETCH, {FEED: value})
        (folder / f"{build.__name__}.pb").write_bytes(built.as_graph_def().SerializeToString())
        np.savez(folder / f"{build.__name__}.npz", input=value, output=output)


if __name__ == "__main__":
    export(Path(sys.argv[1]))
