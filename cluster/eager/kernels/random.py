"""Uniform and normal samples. Each depends only on the stream and its place in the tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, DType, Shape, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels import philox, seeding
from cluster.eager.kernels.numerics import require_scalars
from cluster.eager.kernels.philox import PhiloxStream
from cluster.eager.resources import Handle, ResourceManager
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel

_Distribution = Callable[..., Array]

_FLOATS = "bfloat16 float16 float32 float64"
_INTEGERS = "int32 int64 uint32 uint64"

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
_KEYED: dict[str, _Distribution] = {
    "StatelessRandomNormalV2": philox.normal,
    "StatelessRandomUniformFullIntV2": philox.uniform_full_int,
    "StatelessRandomUniformIntV2": philox.uniform_int,
    "StatelessRandomUniformV2": philox.uniform,
    "StatelessTruncatedNormalV2": philox.truncated_normal,
}
_ON_A_VARIABLE: dict[str, tuple[_Distribution, str]] = {
    "StatefulStandardNormalV2": (philox.normal, _FLOATS),
    "StatefulTruncatedNormal": (philox.truncated_normal, _FLOATS),
    "StatefulUniform": (philox.uniform, _FLOATS),
    "StatefulUniformFullInt": (philox.uniform_full_int, _INTEGERS),
    "StatefulUniformInt": (philox.uniform_int, _INTEGERS),
}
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
    stream = seeding.from_seed(seed)
    return _sample(
        STATELESS[op_name], stream, sample_shape(shape), np.dtype(dtype), box, other_inputs
    )


def sample_shape(shape: Sequence[int] | Array) -> Shape:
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
    stream: PhiloxStream,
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


def sample_whole(
    distribution: _Distribution, stream: PhiloxStream, shape: Shape, dtype: Any, *bounds: Array
) -> Array:
    return _sample(distribution, stream, shape, np.dtype(dtype), boxes.whole(shape), bounds)


def counters_for(shape: Shape) -> int:
    return math.prod(shape) * philox.COUNTERS_PER_SAMPLE


def _stateless(name: str) -> Kernel:
    def sample(xp: Namespace, shape: Array, seed: Array, *bounds: Array, dtype: Any) -> Array:
        return sample_box(name, shape, seed, dtype, boxes.whole(sample_shape(shape)), *bounds)

    return sample


def _draw(
    name: str,
    shape: Shape,
    dtype: np.dtype[Any],
    seeds: tuple[int, int],
    resources: ResourceManager,
    *bounds: Array,
) -> Array:
    stream = seeding.reserve(resources, f"{name} {dtype}", seeds, counters_for(shape))
    return sample_whole(_STATEFUL[name], stream, shape, dtype, *bounds)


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
        return _draw(name, sample_shape(shape), dtype, (seed, seed2), resource_manager)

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
    return _draw(
        "RandomUniformInt", sample_shape(shape), low.dtype, seeds, resource_manager, low, high
    )


@kernel("StatelessRandomUniformFullInt", host_only=True)
def stateless_full_int(xp: Namespace, shape: Array, seed: Array, *, dtype: Any) -> Array:
    return sample_whole(
        philox.uniform_full_int, seeding.from_seed(seed), sample_shape(shape), dtype
    )


def _require_dtype(dtype: DType, allowed: str) -> None:
    if name_of(dtype) not in allowed.split():
        raise InvalidArgumentError(f"dtype must be one of {allowed}, not {name_of(dtype)}")


@kernel("NonDeterministicInts", host_only=True)
def nondeterministic_ints(xp: Namespace, shape: Array, *, dtype: DType) -> Array:
    _require_dtype(dtype, _INTEGERS)
    return sample_whole(philox.uniform_full_int, seeding.unseeded(), sample_shape(shape), dtype)


def _keyed(distribution: _Distribution) -> Kernel:
    def sample(
        xp: Namespace,
        shape: Array,
        key: Array,
        counter: Array,
        alg: Array,
        *bounds: Array,
        dtype: Any,
    ) -> Array:
        stream = seeding.from_key(key, counter, alg)
        return sample_whole(distribution, stream, sample_shape(shape), dtype, *bounds)

    return sample


def _on_a_variable(distribution: _Distribution, dtypes: str) -> Kernel:
    def sample(
        xp: Namespace,
        state: Handle,
        alg: Array,
        shape: Array,
        *bounds: Array,
        dtype: DType,
        resource_manager: ResourceManager,
    ) -> Array:
        _require_dtype(dtype, dtypes)
        sizes = sample_shape(shape)
        stream = seeding.advance(resource_manager, state, alg, counters_for(sizes))
        return sample_whole(distribution, stream, sizes, dtype, *bounds)

    return sample


add_kernels({name: _keyed(each) for name, each in _KEYED.items()}, host_only=True)
add_kernels({name: _on_a_variable(*row) for name, row in _ON_A_VARIABLE.items()}, host_only=True)
add_kernels({name: _stateless(name) for name in STATELESS}, host_only=True)
add_kernels(
    {name: _stateful(name) for name in _STATEFUL if name != "RandomUniformInt"}, host_only=True
)
