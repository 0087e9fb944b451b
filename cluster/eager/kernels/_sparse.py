"""What the sparse and ragged kernels share: reading their parts, and ordering their indices."""

from itertools import pairwise
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_shape, require_below
from cluster.eager.kernels.nn_inputs import require_rank, require_shape


def sparse_shape(indices: Array, values: Array, sizes: Array) -> Shape:
    """The dense shape of a sparse tensor, whose three parts must agree."""
    require_rank(1, values=values)
    shape = read_shape(sizes, "shape")
    require_shape((len(values), len(shape)), indices=indices)
    require_below(np, indices, "indices", shape)
    return shape


def row_major_order(indices: Array) -> Array:
    """The permutation that sorts the indices. Repeats keep their order."""
    return np.lexsort(indices.T[::-1]) if indices.size else np.arange(len(indices))


def group_indices(indices: Array) -> tuple[Array, Array]:
    """The distinct indices in row-major order, and the place of each index among them."""
    order = row_major_order(indices)
    ordered, is_first = indices[order], np.ones(len(indices), bool)
    is_first[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    groups = np.empty(len(indices), np.int64)
    groups[order] = is_first.cumsum() - 1
    return ordered[is_first], groups


def require_canonical(indices: Array) -> None:
    if not np.array_equal(group_indices(indices)[0], indices):
        raise InvalidArgumentError(
            "the indices must be in row-major order, without repeats: sort them with SparseReorder"
        )


def row_lengths(splits: Array, total: int) -> Array:
    """The lengths of the rows that `splits` cuts `total` items into."""
    require_rank(1, splits=splits)
    lengths = np.diff(splits)
    if not len(splits) or splits[0] != 0 or splits[-1] != total or (lengths < 0).any():
        raise InvalidArgumentError(f"the row splits must rise from 0 to {total}, unlike {splits}")
    return lengths


def row_splits(lengths: Any, dtype: Any) -> Array:
    splits = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if splits[-1] > np.iinfo(dtype).max:
        raise InvalidArgumentError(f"{splits[-1]:,} values need row splits of int64")
    return splits.astype(dtype)


def ragged_places(lengths: Array) -> tuple[Array, Array]:
    """The row and the column of each item in rows of these lengths."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return rows, np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]


def ragged_rows(values: Array, splits: Array) -> list[list[Any]]:
    require_rank(1, values=values)
    row_lengths(splits, len(values))
    items = values.tolist()
    return [items[start:stop] for start, stop in pairwise(splits.tolist())]
