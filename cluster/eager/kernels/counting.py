"""Counts of values in bins."""

import math
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_int, read_ints
from cluster.eager.kernels._sparse import ragged_places, row_lengths, sparse_shape
from cluster.eager.table import Namespace, kernel


def _count(
    batch: Shape, rows: Any, values: Array, size: Array, weights: Array, is_binary: bool
) -> Array:
    """`size` bins for each row of `batch`. A value past the last bin is left out."""
    bins = read_int(size, "size")
    if bins < 0 or (values < 0).any() or (weights.size and weights.shape != values.shape):
        raise InvalidArgumentError(
            "neither the size nor a value can be negative, and weights must match the values"
        )
    counts, counted = np.zeros(math.prod(batch) * bins, weights.dtype), values < bins
    places = np.asarray(rows * bins + values)[counted]
    if is_binary:
        counts[places] = 1
    else:
        np.add.at(counts, places, weights[counted] if weights.size else 1)
    return counts.reshape(*batch, bins)


def _batch_of(shape: Shape) -> Shape:
    if len(shape) > 2:
        raise InvalidArgumentError(f"the input must have rank 2 or less, not shape {shape}")
    return shape[:-1]


@kernel("Bincount", host_only=True)
def bincount(xp: Namespace, values: Array, size: Array, weights: Array) -> Array:
    return _count((), 0, values, size, weights, False)


@kernel("DenseBincount", host_only=True)
def dense_bincount(
    xp: Namespace, values: Array, size: Array, weights: Array, *, binary_output: bool
) -> Array:
    batch = _batch_of(values.shape)
    rows = np.arange(len(values))[:, None] if batch else 0
    return _count(batch, rows, values, size, weights, binary_output)


@kernel("SparseBincount", host_only=True)
def sparse_bincount(
    xp: Namespace,
    indices: Array,
    values: Array,
    sizes: Array,
    size: Array,
    weights: Array,
    *,
    binary_output: bool,
) -> Array:
    batch = _batch_of(sparse_shape(indices, values, sizes))
    return _count(batch, indices[:, 0] if batch else 0, values, size, weights, binary_output)


@kernel("RaggedBincount", host_only=True)
def ragged_bincount(
    xp: Namespace, splits: Array, values: Array, size: Array, weights: Array, *, binary_output: bool
) -> Array:
    lengths = row_lengths(splits, values.size)
    rows = ragged_places(lengths)[0].reshape(values.shape)
    return _count(lengths.shape, rows, values, size, weights, binary_output)


@kernel("HistogramFixedWidth", host_only=True)
def histogram(xp: Namespace, values: Array, value_range: Array, nbins: Array, *, dtype: Any) -> Any:
    """A value outside the range counts in the nearest bin."""
    (low, high), count = read_ints(value_range, "value_range", 2), read_int(nbins, "nbins")
    if not (low < high and 0 < high - low < math.inf and count > 0):
        raise InvalidArgumentError(f"cannot cut the range from {low} to {high} into {count} bins")
    if count > 1 and np.isnan(values).any():
        raise InvalidArgumentError("a NaN belongs in no bin")
    offsets = np.fmax(values.reshape(-1), value_range[0]).astype(np.float64) - low
    bins = np.minimum(offsets / ((high - low) / count), count - 1).astype(np.intp)
    return np.bincount(bins, minlength=count).astype(dtype)
