"""Ops that read shapes, compute with them, or give the same elements another shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_ints, read_shape, resolve_axis
from cluster.eager.table import Namespace, kernel


def _sizes(xp: Namespace, sizes: int | Sequence[int], dtype: np.dtype[Any]) -> Any:
    try:
        return xp.asarray(np.array(sizes, dtype))
    except OverflowError:
        raise InvalidArgumentError(f"{sizes} does not fit {dtype}: set out_type to int64") from None


@kernel("Shape")
def shape_of(xp: Namespace, value: Array, *, out_type: np.dtype[Any]) -> Any:
    return _sizes(xp, value.shape, out_type)


@kernel("ShapeN")
def shapes_of(xp: Namespace, values: list[Array], *, out_type: np.dtype[Any]) -> Any:
    return [_sizes(xp, value.shape, out_type) for value in values]


@kernel("Size")
def size_of(xp: Namespace, value: Array, *, out_type: np.dtype[Any]) -> Any:
    return _sizes(xp, value.size, out_type)


@kernel("Rank")
def rank_of(xp: Namespace, value: Array) -> Any:
    return xp.asarray(value.ndim, np.int32)


@kernel("EnsureShape")
def ensure_shape(xp: Namespace, value: Array, *, shape: Shape | None) -> Any:
    if shape is not None and (
        len(shape) != value.ndim
        or any(wanted not in (-1, size) for wanted, size in zip(shape, value.shape, strict=True))
    ):
        raise InvalidArgumentError(f"the shape is not compatible with the expected {shape}")
    return value


def resolve_reshape(shape: Shape, requested: Array | Sequence[int]) -> Shape:
    """The shape that Reshape gives, with any -1 filled in."""
    sizes = read_ints(requested, "shape", or_scalar=True)
    if sizes.count(-1) > 1 or min(sizes, default=0) < -1:
        raise InvalidArgumentError(f"one size may be -1 and no other negative, unlike {sizes}")
    resolved = sizes
    if -1 in sizes:
        # Zeros on both sides cancel, so that (0, 6) as (0, -1, 2) is (0, 3, 2).
        total = math.prod(size for size in shape if size or 0 not in sizes)
        missing = total // math.prod(size for size in sizes if size > 0)
        resolved = tuple(missing if size == -1 else size for size in sizes)
    if math.prod(resolved) != math.prod(shape):
        raise InvalidArgumentError(f"cannot give {math.prod(shape)} elements the shape {sizes}")
    return resolved


@kernel("Reshape")
def reshape(xp: Namespace, tensor: Array, shape: Array) -> Any:
    return tensor.reshape(resolve_reshape(tensor.shape, shape))


@kernel("ExpandDims")
def expand_dims(xp: Namespace, value: Array, dim: Array) -> Any:
    if dim.size != 1:
        raise InvalidArgumentError(f"'dim' must hold one value, not {dim.size}")
    axis = resolve_axis(dim.item(), value.ndim + 1)
    return value.reshape((*value.shape[:axis], 1, *value.shape[axis:]))


@kernel("Squeeze")
def squeeze(xp: Namespace, value: Array, *, squeeze_dims: tuple[int, ...]) -> Any:
    axes = {resolve_axis(axis, value.ndim) for axis in squeeze_dims}
    for axis in axes:
        if value.shape[axis] != 1:
            raise InvalidArgumentError(f"cannot squeeze axis {axis}, whose size is not 1")
    return value.squeeze(tuple(axes) or None)


@kernel("Transpose")
def transpose(xp: Namespace, x: Array, perm: Array) -> Any:
    axes = [resolve_axis(axis, x.ndim) for axis in read_ints(perm, "perm", x.ndim)]
    if len(set(axes)) != x.ndim:
        raise InvalidArgumentError(f"'perm' must name each axis once, but is {axes}")
    return x.transpose(axes)


@kernel("BroadcastTo")
def broadcast_to(xp: Namespace, value: Array, shape: Array) -> Any:
    sizes = read_shape(shape, "shape")
    if broadcast_shapes(value.shape, sizes) != sizes:
        raise InvalidArgumentError(f"cannot broadcast the input to {sizes}")
    return xp.broadcast_to(value, sizes)


@kernel("Tile")
def tile(xp: Namespace, value: Array, multiples: Array) -> Any:
    repeats = read_shape(multiples, "multiples", value.ndim)
    return xp.tile(value, repeats) if repeats else value


def _aligned(first: Shape, second: Shape) -> list[tuple[int, int]]:
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    pairs = list(zip(padded[0], padded[1], strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise InvalidArgumentError(f"the shapes {first} and {second} do not broadcast")
    return pairs


def broadcast_shapes(first: Shape, second: Shape) -> Shape:
    return tuple(b if a == 1 else a for a, b in _aligned(first, second))


@kernel("BroadcastArgs", host_only=True)
def broadcast_args(xp: Namespace, s0: Array, s1: Array) -> Any:
    return np.array(broadcast_shapes(read_ints(s0, "s0"), read_ints(s1, "s1")), s0.dtype)


@kernel("BroadcastGradientArgs", host_only=True)
def broadcast_gradient_args(xp: Namespace, s0: Array, s1: Array) -> Any:
    first, second = read_ints(s0, "s0"), read_ints(s1, "s1")
    pairs = [] if first == second else _aligned(first, second)
    return tuple(
        np.array([axis for axis, pair in enumerate(pairs) if pair[side] == 1], s0.dtype)
        for side in (0, 1)
    )
