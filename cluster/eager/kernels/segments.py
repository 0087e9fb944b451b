"""Reductions over the rows that share a segment id."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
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
    lowest = np.iinfo(data.dtype).min if is_integer(data) else finfo(data.dtype).min
    return _unsorted(xp, data, ids, num_segments, np.maximum, lowest)


@kernel("UnsortedSegmentMin")
def unsorted_segment_min(xp: Namespace, data: Array, ids: Array, num_segments: Array) -> Any:
    highest = np.iinfo(data.dtype).max if is_integer(data) else finfo(data.dtype).max
    return _unsorted(xp, data, ids, num_segments, np.minimum, highest)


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


def _sorted_extreme(combine: np.ufunc) -> Kernel:
    def extreme(xp: Namespace, data: Array, ids: Array) -> Any:
        result = np.zeros_like(segment_sum(np, data, ids))  # an empty segment gives zero
        present, starts = np.unique(ids, return_index=True)
        result[present] = combine.reduceat(data, starts)
        return result

    return extreme


add_kernels(
    {"SegmentMax": _sorted_extreme(np.maximum), "SegmentMin": _sorted_extreme(np.minimum)},
    host_only=True,
)
