"""Ops that select, group or reorder elements by value, so their shapes depend on the data."""

import math
from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._indexing import (
    read_ints,
    require_below,
    require_rank,
    resolve_axis,
    zeros,
)
from cluster.eager.kernels._sparse import group_indices
from cluster.eager.table import Namespace, kernel


@kernel("Where", host_only=True)
def where(xp: Namespace, condition: Array) -> Any:
    if condition.dtype == np.float16:
        raise UnimplementedError("as in TensorFlow, a CPU takes no float16: cast it to bool first")
    require_rank(condition, "condition", 1)
    return np.argwhere(condition).astype(np.int64, copy=False)


def _first_appearances(x: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Where each distinct row first appears, and the place of each row among those."""
    # NumPy cannot sort the NaNs of ml_dtypes' floats.
    keys = x if x.dtype == STRING or np.issubdtype(x.dtype, np.number) else x.astype(np.float32)
    _, first, group = np.unique(
        keys.ravel(), return_index=True, return_inverse=True, equal_nan=False
    )
    if x.ndim > 1:
        rows = group_indices(group.reshape(len(x), math.prod(x.shape[1:])))[1]
        _, first, group = np.unique(rows, return_index=True, return_inverse=True)
    by_appearance = np.argsort(first)
    return first[by_appearance], _inverse(by_appearance, dtype)[group]


@kernel("Unique", "UniqueV2", host_only=True)
def unique(xp: Namespace, x: Array, axis: Array | None = None, *, out_idx: np.dtype[Any]) -> Any:
    axes = () if axis is None else read_ints(axis, "axis")
    if len(axes) > 1 or (not axes and x.ndim != 1):
        raise InvalidArgumentError("the input must be a vector, or else 'axis' must name one axis")
    position = resolve_axis(axes[0], x.ndim) if axes else 0
    first, places = _first_appearances(np.moveaxis(x, position, 0), out_idx)
    return x.take(first, position), places


@kernel("UniqueWithCounts", "UniqueWithCountsV2", host_only=True)
def unique_with_counts(xp: Namespace, *inputs: Array, out_idx: np.dtype[Any]) -> Any:
    distinct, places = unique(np, *inputs, out_idx=out_idx)
    return distinct, places, np.bincount(places).astype(out_idx)


@kernel("InvertPermutation", host_only=True)
def invert_permutation(xp: Namespace, x: Array) -> Any:
    if x.ndim != 1:
        raise InvalidArgumentError("the input must be a vector")
    require_below(np, x, "x", x.size)
    inverse = _inverse(x, x.dtype)
    if (inverse < 0).any():
        raise InvalidArgumentError(f"this is not a permutation: {inverse.argmin()} is missing")
    return inverse


def _inverse(permutation: Array, dtype: np.dtype[Any]) -> Array:
    inverse = np.full(permutation.size, -1, dtype)
    inverse[permutation] = np.arange(permutation.size)
    return inverse


@kernel("DynamicPartition", host_only=True)
def dynamic_partition(xp: Namespace, data: Array, partitions: Array, *, num_partitions: int) -> Any:
    rows = _rows_of(data, partitions)
    require_below(np, partitions, "partitions", num_partitions)
    owners = partitions.ravel()
    ends = np.bincount(owners, minlength=num_partitions).cumsum()
    return np.split(rows[np.argsort(owners, kind="stable")], ends[:-1])


@kernel("DynamicStitch", "ParallelDynamicStitch", host_only=True)
def dynamic_stitch(xp: Namespace, indices: list[Array], data: list[Array]) -> Any:
    parts = [_rows_of(values, index) for values, index in zip(data, indices, strict=True)]
    row_shape = parts[0].shape[1:]
    count = max(int(index.max(initial=-1)) for index in indices) + 1
    merged = zeros(np, (count, *row_shape), parts[0].dtype)
    for index, rows in zip(indices, parts, strict=True):
        if rows.shape[1:] != row_shape:
            raise InvalidArgumentError(f"cannot stitch rows of {row_shape} and {rows.shape[1:]}")
        require_below(np, index, "indices", count)
        merged[index.ravel()] = rows
    return merged


def _rows_of(data: Array, index: Array) -> Array:
    """`data` with one row for each element of `index`."""
    if data.shape[: index.ndim] != index.shape:
        raise InvalidArgumentError(f"the data's shape {data.shape} must start with {index.shape}")
    return data.reshape(index.size, *data.shape[index.ndim :])


@kernel("UnravelIndex", host_only=True)
def unravel_index(xp: Namespace, indices: Array, dims: Array) -> Array:
    shape = read_ints(dims, "dims")
    if indices.ndim > 1 or not shape or min(shape) < 1:
        raise InvalidArgumentError("give a scalar or a vector of indices, and positive sizes")
    return np.array(np.unravel_index(indices, shape), indices.dtype)
