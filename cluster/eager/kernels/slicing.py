"""Ops that take a regular part of a tensor, or reverse it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import (
    assign,
    read_ints,
    read_shape,
    require_below,
    resolve_axis,
    zeros,
)
from cluster.eager.table import Namespace, kernel

Ints: TypeAlias = Array | Sequence[int]
Index: TypeAlias = tuple[range | int | None, ...]
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def resolve_slice(shape: Shape, begin: Ints, size: Ints) -> tuple[range, ...]:
    """The indices that Slice takes of each dimension."""
    starts, counts = read_ints(begin, "begin", len(shape)), read_ints(size, "size", len(shape))
    taken = []
    for axis, (length, start, count) in enumerate(zip(shape, starts, counts, strict=True)):
        stop = length if count == -1 else start + count
        if not 0 <= start <= stop <= length:
            raise InvalidArgumentError(
                f"begin {start} and size {count} do not fit axis {axis}, whose size is {length}"
            )
        taken.append(range(start, stop))
    return tuple(taken)


def resolve_strided_slice(
    shape: Shape,
    begin: Ints,
    end: Ints,
    strides: Ints,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Index:
    """For each dimension, the indices taken or the one it shrinks to; None is a new axis."""
    steps = read_ints(strides, "strides")
    starts, stops = read_ints(begin, "begin", len(steps)), read_ints(end, "end", len(steps))
    if ellipsis_mask & (ellipsis_mask - 1):
        raise InvalidArgumentError("a slice can have only one ellipsis")
    consuming = ~(ellipsis_mask | new_axis_mask) & ((1 << len(steps)) - 1)
    skipped = len(shape) - consuming.bit_count()
    if skipped < 0:
        raise InvalidArgumentError(
            f"the slice indexes {consuming.bit_count()} axes, but the input has {len(shape)}"
        )
    index: list[range | int | None] = []
    axis = 0
    for position, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << position
        if ellipsis_mask & bit:
            index += map(range, shape[axis : axis + skipped])
            axis += skipped
        elif new_axis_mask & bit:
            index.append(None)
        elif step == 0:
            raise InvalidArgumentError(f"the stride of axis {axis} cannot be 0")
        elif shrink_axis_mask & bit:
            index.append(_shrunk(axis, shape[axis], start, step))
            axis += 1
        else:
            part = slice(
                None if begin_mask & bit else start, None if end_mask & bit else stop, step
            )
            index.append(range(shape[axis])[part] or range(0))
            axis += 1
    return (*index, *map(range, shape[axis:]))


def _shrunk(axis: int, length: int, start: int, step: int) -> int:
    if step < 0:
        raise InvalidArgumentError(f"axis {axis} is shrunk, so its stride cannot be negative")
    if not -length <= start < length:
        raise InvalidArgumentError(f"index {start} is outside axis {axis}, whose size is {length}")
    return start % length


def as_subscript(index: Index) -> tuple[Any, ...]:
    """A resolved index in the form that an array takes."""
    parts = (
        slice(part.start, None if part.stop < 0 else part.stop, part.step)
        if isinstance(part, range)
        else part
        for part in index
    )
    return (*parts, ...)


@kernel("Slice")
def slice_(xp: Namespace, value: Array, begin: Array, size: Array) -> Any:
    return value[as_subscript(resolve_slice(value.shape, begin, size))]


@kernel("StridedSlice")
def strided_slice(
    xp: Namespace,
    value: Array,
    begin: Array,
    end: Array,
    strides: Array,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Any:
    steps = read_ints(strides, "strides")
    starts, stops = read_ints(begin, "begin", len(steps)), read_ints(end, "end", len(steps))
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return value[_strided_subscript(value.shape, starts, stops, steps, masks)]


@lru_cache(maxsize=1024)
def _strided_subscript(
    shape: Shape, begin: Shape, end: Shape, strides: Shape, masks: tuple[int, ...]
) -> tuple[Any, ...]:
    named = dict(zip(_MASKS, masks, strict=True))
    return as_subscript(resolve_strided_slice(shape, begin, end, strides, **named))


@kernel("StridedSliceGrad")
def strided_slice_grad(
    xp: Namespace,
    shape: Array,
    begin: Array,
    end: Array,
    strides: Array,
    dy: Array,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Any:
    sizes = read_shape(shape, "shape")
    index = resolve_strided_slice(
        sizes,
        begin,
        end,
        strides,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )
    sliced = tuple(1 if part is None else len(part) for part in index if not isinstance(part, int))
    if dy.shape != sliced:
        raise InvalidArgumentError(f"'dy' must have the slice's shape {sliced}, not {dy.shape}")
    return assign(xp, zeros(xp, sizes, dy.dtype), as_subscript(index), dy)


@kernel("ReverseV2")
def reverse(xp: Namespace, tensor: Array, axis: Array) -> Any:
    axes = [resolve_axis(each, tensor.ndim) for each in read_ints(axis, "axis")]
    if len(set(axes)) != len(axes):
        raise InvalidArgumentError(f"'axis' names an axis twice: {axes}")
    return xp.flip(tensor, tuple(axes)) if axes else tensor


@kernel("ReverseSequence")
def reverse_sequence(
    xp: Namespace, value: Array, seq_lengths: Array, *, seq_dim: int, batch_dim: int
) -> Any:
    if seq_dim == batch_dim or not (0 <= seq_dim < value.ndim and 0 <= batch_dim < value.ndim):
        raise InvalidArgumentError(
            f"seq_dim {seq_dim} and batch_dim {batch_dim} must differ and be in [0, {value.ndim})"
        )
    batch, steps = value.shape[batch_dim], value.shape[seq_dim]
    if seq_lengths.shape != (batch,):
        raise InvalidArgumentError(f"'seq_lengths' must be a vector of {batch} elements")
    require_below(xp, seq_lengths, "seq_lengths", steps + 1)
    lengths, step = seq_lengths[:, None], xp.arange(steps)
    source = xp.where(step < lengths, lengths - 1 - step, step)
    rows = xp.moveaxis(value, (batch_dim, seq_dim), (0, 1))
    return xp.moveaxis(rows[xp.arange(batch)[:, None], source], (0, 1), (batch_dim, seq_dim))
