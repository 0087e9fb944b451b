"""Random ops. A sample depends only on the stream and its place in the tensor."""

import math
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels import philox
from cluster.eager.kernels.numerics import require_scalars
from cluster.eager.kernels.philox import Stream
from cluster.eager.resources import ResourceManager
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel

_Distribution = Callable[..., Array]

STATELESS: dict[str, _Distribution] = {
    "StatelessRandomNormal": philox.normal,
    "StatelessRandomUniform": philox.uniform,
    "StatelessRandomUniformInt": philox.uniform_int,
    "StatelessTruncatedNormal": philox.truncated_normal,
}
_STATEFUL: dict[str, _Distribution] = {
    "RandomStandardNormal": philox.normal,
    "RandomUniform": philox.uniform,
    "RandomUniformInt": philox.uniform_int,
    "TruncatedNormal": philox.truncated_normal,
}
_CONTAINER = "_random"
_CHUNK = 1 << 13  # groups made at once, few enough to stay in the cache


def sample_box(
    op_name: str,
    shape: Sequence[int] | Array,
    seed: Sequence[int] | Array,
    dtype: np.dtype[Any],
    box: Box,
    *other_inputs: Array,
) -> Array:
    """One box of a stateless op's output, made in time proportional to the box."""
    if np.shape(seed) != (2,):
        raise InvalidArgumentError(f"the seed must have shape (2,), not {np.shape(seed)}")
    stream = Stream.scrambled(int(seed[0]), int(seed[1]))
    return _sample(STATELESS[op_name], stream, _shape(shape), np.dtype(dtype), box, other_inputs)


def _shape(shape: Sequence[int] | Array) -> Shape:
    if np.ndim(shape) != 1:
        raise InvalidArgumentError(f"the shape must be a vector, not of rank {np.ndim(shape)}")
    sizes = tuple(int(size) for size in shape)
    if min(sizes, default=0) < 0 or math.prod(sizes) >= 1 << 63:
        raise InvalidArgumentError(f"{sizes} is not a shape: it has a negative size, or is too big")
    return sizes


def _runs(shape: Shape, box: Box) -> tuple[Array, int]:
    """Where the box's contiguous runs start in the flattened tensor, and their length."""
    starts, length, stride = np.zeros(1, np.int64), 1, 1
    for size, (start, stop) in zip(reversed(shape), reversed(box), strict=True):
        if length == stride:
            starts, length = starts + start * stride, length * (stop - start)
        else:
            starts = (np.arange(start, stop)[:, None] * stride + starts).reshape(-1)
        stride *= size
    return starts, length


def _sample(
    distribution: _Distribution,
    stream: Stream,
    shape: Shape,
    dtype: np.dtype[Any],
    box: Box,
    bounds: Sequence[Array],
) -> Array:
    if bounds:
        low, high = map(np.asarray, bounds)
        require_scalars(minval=low, maxval=high)
        if 0 not in shape and low >= high:
            raise InvalidArgumentError(f"minval {low} must be less than maxval {high}")
    if boxes.size_of(box) == 0:
        return np.empty(boxes.shape_of(box), dtype)
    starts, length = _runs(shape, box)
    size = philox.group_size(dtype)
    firsts, skips = np.divmod(starts, size)
    per_run = -(-(int(skips.max()) + length) // size)
    samples = np.empty((len(starts) * per_run, size), dtype)
    groups = (firsts[:, None] + np.arange(per_run)).reshape(-1).view(np.uint64)
    for at in range(0, len(groups), _CHUNK):
        samples[at : at + _CHUNK] = distribution(stream, groups[at : at + _CHUNK], dtype, *bounds)
    runs = samples.reshape(len(starts), -1)
    if runs.shape[1] > length:
        windows = np.lib.stride_tricks.sliding_window_view(runs, length, axis=1)
        samples = windows[np.arange(len(starts)), skips]
    samples.setflags(write=False)
    return samples.reshape(boxes.shape_of(box))


def _stateless(name: str) -> Kernel:
    def sample(xp: Namespace, shape: Array, seed: Array, *bounds: Array, dtype: Any) -> Array:
        return sample_box(name, shape, seed, dtype, boxes.whole(_shape(shape)), *bounds)

    return sample


@dataclass(slots=True)
class _Cursor:
    """How many of a seeded stream's counters are spent."""

    spent: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def reserve(self, count: int) -> int:
        with self.lock:
            self.spent += count
            return self.spent - count


def _draw(
    name: str,
    shape: Shape,
    dtype: np.dtype[Any],
    seeds: tuple[int, int],
    resources: ResourceManager,
    *bounds: Array,
) -> Array:
    if any(seeds):
        cursor = resources.lookup_or_create(_CONTAINER, f"{name} {dtype} {seeds}", _Cursor)
        stream = Stream(*seeds, cursor.reserve(math.prod(shape) * philox.COUNTERS_PER_SAMPLE))
    else:
        stream = Stream(secrets.randbits(64), secrets.randbits(64))
    return _sample(_STATEFUL[name], stream, shape, dtype, boxes.whole(shape), bounds)


def _stateful(name: str) -> Kernel:
    def sample(
        xp: Namespace,
        shape: Array,
        *,
        dtype: Any,
        seed: int,
        seed2: int,
        resource_manager: ResourceManager,
    ) -> Array:
        return _draw(name, _shape(shape), dtype, (seed, seed2), resource_manager)

    return sample


@kernel("RandomUniformInt", host_only=True)
def random_uniform_int(
    xp: Namespace,
    shape: Array,
    low: Array,
    high: Array,
    *,
    seed: int,
    seed2: int,
    resource_manager: ResourceManager,
) -> Array:
    seeds = seed, seed2
    return _draw("RandomUniformInt", _shape(shape), low.dtype, seeds, resource_manager, low, high)


add_kernels({name: _stateless(name) for name in STATELESS}, host_only=True)
add_kernels(
    {name: _stateful(name) for name in _STATEFUL if name != "RandomUniformInt"}, host_only=True
)
