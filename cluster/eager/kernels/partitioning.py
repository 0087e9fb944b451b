"""Ops that select, group or reorder elements by value, so their shapes depend on the data."""

from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._indexing import require_below, require_rank, zeros
from cluster.eager.table import Namespace, kernel


@kernel("Where", host_only=True)
def where(xp: Namespace, condition: Array) -> Any:
    if condition.dtype == np.float16:
        raise UnimplementedError("as in TensorFlow, a CPU takes no float16: cast it to bool first")
    require_rank(condition, "condition", 1)
    return np.argwhere(condition).astype(np.int64, copy=False)


@kernel("Unique", host_only=True)
def unique(xp: Namespace, x: Array, *, out_idx: np.dtype[Any]) -> Any:
    if x.ndim != 1:
        raise InvalidArgumentError("the input must be a vector")
    # NumPy cannot sort the NaNs of ml_dtypes' floats.
    keys = x if x.dtype == STRING or np.issubdtype(x.dtype, np.number) else x.astype(np.float32)
    _, first, group = np.unique(keys, return_index=True, return_inverse=True, equal_nan=False)
    by_appearance = np.argsort(first)
    return x[first[by_appearance]], _inverse(by_appearance, out_idx)[group]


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


@kernel("DynamicStitch", host_only=True)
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
