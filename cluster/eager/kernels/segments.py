"""Reductions over the rows that share a segment id."""

import math
import operator
from itertools import dropwhile, pairwise
from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_int, require_below
from cluster.eager.kernels.numerics import (
    combine_rows,
    divide_toward_zero,
    finfo,
    is_integer,
    require_scalars,
    widen,
)
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel

_TRACED: dict[np.ufunc, str] = {
    np.add: "add",
    np.multiply: "multiply",
    np.maximum: "max",
    np.minimum: "min",
}


def _limits(data: Array) -> Any:
    return np.iinfo(data.dtype) if is_integer(data) else finfo(data.dtype)


def _unsorted(
    xp: Namespace, data: Array, ids: Array, num_segments: Array, combine: np.ufunc, start: Any
) -> Any:
    require_scalars(num_segments=num_segments)
    count = int(num_segments)
    if count < 0:
        raise InvalidArgumentError(f"num_segments is {count}, but cannot be negative")
    if data.shape[: ids.ndim] != ids.shape:
        raise InvalidArgumentError(f"the data's shape must start with that of the ids, {ids.shape}")
    rows = widen(data).reshape(ids.size, *data.shape[ids.ndim :])
    ids = ids.reshape(-1)
    result = xp.full((count, *rows.shape[1:]), start, rows.dtype)
    if xp is not np:
        at = result.at[xp.where(ids < 0, count, ids)]
        result = getattr(at, _TRACED[combine])(rows, mode="drop")
    elif rows.size:
        if ids.max() >= count:
            raise InvalidArgumentError(f"segment id {ids.max()} is out of range [0, {count})")
        if ids.min() < 0:  # a negative id drops its row
            ids, rows = ids[ids >= 0], rows[ids >= 0]
        combine_rows(combine, result, ids, rows)
    return result.astype(data.dtype, copy=False)


@kernel("UnsortedSegmentSum")
def unsorted_segment_sum(xp: Namespace, data: Array, ids: Array, num_segments: Array) -> Any:
    return _unsorted(xp, data, ids, num_segments, np.add, 0)


@kernel("UnsortedSegmentMax")
def unsorted_segment_max(xp: Namespace, data: Array, ids: Array, num_segments: Array) -> Any:
    return _unsorted(xp, data, ids, num_segments, np.maximum, _limits(data).min)


@kernel("UnsortedSegmentMin")
def unsorted_segment_min(xp: Namespace, data: Array, ids: Array, num_segments: Array) -> Any:
    return _unsorted(xp, data, ids, num_segments, np.minimum, _limits(data).max)


@kernel("UnsortedSegmentProd")
def unsorted_segment_prod(xp: Namespace, data: Array, ids: Array, num_segments: Array) -> Any:
    return _unsorted(xp, data, ids, num_segments, np.multiply, 1)


@kernel("SegmentSum", host_only=True)
def segment_sum(xp: Namespace, data: Array, ids: Array) -> Any:
    if ids.ndim != 1 or ids.shape != data.shape[:1]:
        raise InvalidArgumentError("the segment ids must be a vector with one entry for each row")
    if ids.size and (ids[0] < 0 or (ids[1:] < ids[:-1]).any()):
        raise InvalidArgumentError("the segment ids must be sorted, and none can be negative")
    return unsorted_segment_sum(np, data, ids, np.asarray(int(ids[-1]) + 1 if ids.size else 0))


@kernel("SegmentMean", host_only=True)
def segment_mean(xp: Namespace, data: Array, ids: Array) -> Any:
    wide = widen(data)  # integers overflow in their own dtype, as in TensorFlow
    totals = segment_sum(np, wide, ids)
    counts = np.maximum(np.bincount(ids), 1).astype(wide.dtype).reshape(-1, *[1] * (data.ndim - 1))
    means = divide_toward_zero(np, totals, counts) if is_integer(data) else totals / counts
    return means.astype(data.dtype, copy=False)


def _sorted(combine: np.ufunc, empty: int) -> Kernel:
    """`empty` is the value of a segment with no rows."""

    def reduce(xp: Namespace, data: Array, ids: Array) -> Any:
        result = np.full_like(segment_sum(np, data, ids), empty)
        present, starts = np.unique(ids, return_index=True)
        result[present] = combine.reduceat(data, starts, dtype=data.dtype)
        return result

    return reduce


def with_segments(result: Array, num_segments: Array, empty: int) -> Array:
    """`result`, with rows of `empty` added up to `num_segments`."""
    count = read_int(num_segments, "num_segments")
    if count < len(result):
        raise InvalidArgumentError(f"num_segments is {count}, but the ids need {len(result)}")
    rest = np.full((count - len(result), *result.shape[1:]), empty, result.dtype)
    return np.concatenate([result, rest])


add_kernels(
    {
        "SegmentMax": _sorted(np.maximum, 0),
        "SegmentMin": _sorted(np.minimum, 0),
        "SegmentProd": _sorted(np.multiply, 1),
    },
    host_only=True,
)


@kernel("UnsortedSegmentJoin", host_only=True)
def unsorted_segment_join(
    xp: Namespace, texts: Array, ids: Array, num_segments: Array, *, separator: str
) -> Array:
    count, shape = read_int(num_segments, "num_segments"), texts.shape[ids.ndim :]
    if not texts.ndim or texts.shape[: ids.ndim] != ids.shape:
        raise InvalidArgumentError(f"the data's shape must start with that of the ids, {ids.shape}")
    if count < 0:
        raise InvalidArgumentError(f"num_segments is {count}, but cannot be negative")
    require_below(np, ids, "segment_ids", count)
    columns, owners = texts.reshape(ids.size, math.prod(shape)).T, ids.reshape(-1)
    order = np.argsort(owners, kind="stable")
    bounds = np.searchsorted(owners[order], np.arange(count + 1)).tolist()
    join, ordered = separator.encode(errors="surrogateescape").join, columns[:, order].tolist()
    parts = (each[start:stop] for start, stop in pairwise(bounds) for each in ordered)
    # As in TensorFlow, no separator follows the empty strings at a segment's start.
    joined = [join(dropwhile(operator.not_, each)) for each in parts]
    return np.array(joined, STRING).reshape(count, *shape)
