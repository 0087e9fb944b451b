"""Arithmetic and reductions on sparse tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_ints, require_scalar, resolve_axis
from cluster.eager.kernels._sparse import group_indices, row_major_order, sparse_shape
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.kernels.numerics import combine_rows, divide_toward_zero, is_integer, widen
from cluster.eager.table import Namespace, add_kernels, kernel


def _aligned(*parts: Array) -> tuple[Array, Array, Array, Array]:
    """Merges two sparse tensors: the indices, each one's values or zeros, and where both have one.

    As in TensorFlow, tensors that are out of order are merged as they come.
    """
    a_indices, a_values, _, b_indices, b_values, _ = parts
    shape, other = sparse_shape(*parts[:3]), sparse_shape(*parts[3:])
    if shape != other or not shape:
        raise InvalidArgumentError(f"the shapes {shape} and {other} must be equal, and not scalar")
    left, right = a_indices.tolist(), b_indices.tolist()
    sources, i, j = [], 0, 0
    while i < len(left) or j < len(right):
        takes_left = j == len(right) or (i < len(left) and left[i] <= right[j])
        takes_right = not takes_left or (j < len(right) and left[i] == right[j])
        sources.append((i if takes_left else -1, j if takes_right else -1))
        i, j = i + takes_left, j + takes_right
    from_a, from_b = np.array(sources, np.int64).reshape(-1, 2).T
    indices = np.concatenate([a_indices, b_indices])[np.where(from_a < 0, i + from_b, from_a)]
    zero = np.zeros(1, a_values.dtype)
    a, b = np.concatenate([a_values, zero])[from_a], np.concatenate([b_values, zero])[from_b]
    return indices, a, b, (from_a >= 0) & (from_b >= 0)


@kernel("SparseAdd", host_only=True)
def add(xp: Namespace, *inputs: Array) -> tuple[Array, ...]:
    *parts, threshold = inputs
    require_scalar(threshold, "thresh")
    indices, a, b, in_both = _aligned(*parts)
    totals = a + b
    magnitudes = np.abs(totals.astype(np.int64) if is_integer(totals) else totals)
    kept = ~in_both | (magnitudes >= threshold)
    return indices[kept], totals[kept], parts[2]


def _extreme(combine: np.ufunc, xp: Namespace, *parts: Array) -> tuple[Array, Array]:
    indices, a, b, _ = _aligned(*parts)
    return indices, combine(a, b)


@kernel("SparseTensorDenseAdd", host_only=True)
def add_to_dense(xp: Namespace, indices: Array, values: Array, sizes: Array, dense: Array) -> Array:
    require_shape(sparse_shape(indices, values, sizes), b=dense)
    if not dense.ndim:
        raise InvalidArgumentError("a sparse tensor cannot be a scalar")
    result = dense.copy()
    np.add.at(result, tuple(indices.T), values)
    return result


@kernel("SparseTensorDenseMatMul", host_only=True)
def matmul(
    xp: Namespace,
    indices: Array,
    values: Array,
    sizes: Array,
    dense: Array,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> Array:
    require_rank(2, b=dense)
    require_shape((2,), a_shape=sizes)
    step = -1 if adjoint_a else 1
    height, depth = sparse_shape(indices, values, sizes)[::step]
    rows, columns = indices.T[::step]
    a = widen(values).conj() if adjoint_a else widen(values)
    b = widen(dense).conj().T if adjoint_b else widen(dense)
    if depth != len(b):
        raise InvalidArgumentError(f"cannot multiply {depth} columns by {len(b)} rows")
    result = np.zeros((height, b.shape[1]), b.dtype)
    combine_rows(np.add, result, rows, a[:, None] * b[columns])
    return result.astype(dense.dtype, copy=False)


def _divide(x: Array, y: Array) -> Any:
    if is_integer(x) and not y.all():
        raise InvalidArgumentError("an integer cannot be divided by zero")
    return divide_toward_zero(np, x, y) if is_integer(x) else x / y


def _with_dense(
    combine: Callable[[Array, Array], Any],
    xp: Namespace,
    indices: Array,
    values: Array,
    sizes: Array,
    dense: Array,
) -> Any:
    shape = sparse_shape(indices, values, sizes)
    pairs = zip(dense.shape[::-1], shape[::-1], strict=False)
    if not shape or dense.ndim > len(shape) or any(size not in (1, n) for size, n in pairs):
        raise InvalidArgumentError(f"cannot broadcast {dense.shape} to the sparse shape {shape}")
    places = indices[:, len(shape) - dense.ndim :] * (np.array(dense.shape) != 1)
    return combine(values, np.asarray(dense[tuple(places.T)]))


def _to_sparse(
    combine: np.ufunc,
    xp: Namespace,
    indices: Array,
    values: Array,
    sizes: Array,
    axes: Array,
    *,
    keep_dims: bool,
) -> tuple[Array, Array, Array]:
    """Reduces the values that are present: an implicit zero takes no part."""
    rank = len(sparse_shape(indices, values, sizes))
    is_kept = np.ones(rank, bool)
    is_kept[[resolve_axis(axis, rank) for axis in read_ints(axes, "axes", or_scalar=True)]] = False
    places, groups = group_indices(indices * is_kept if keep_dims else indices[:, is_kept])
    order = np.argsort(groups, kind="stable")
    starts, terms = np.searchsorted(groups[order], np.arange(len(places))), widen(values[order])
    reduced = combine.reduceat(terms, starts, dtype=terms.dtype).astype(values.dtype, copy=False)
    return places, reduced, np.where(is_kept, sizes, 1) if keep_dims else sizes[is_kept]


def _to_dense(combine: np.ufunc, xp: Namespace, *inputs: Array, keep_dims: bool) -> Array:
    places, reduced, sizes = _to_sparse(combine, np, *inputs, keep_dims=keep_dims)
    result = np.zeros(sizes, reduced.dtype)
    result.reshape(-1)[places @ (np.array(result.strides, np.int64) // result.itemsize)] = reduced
    return result


add_kernels(
    {
        "SparseSparseMaximum": partial(_extreme, np.maximum),
        "SparseSparseMinimum": partial(_extreme, np.minimum),
        "SparseDenseCwiseAdd": partial(_with_dense, np.add),
        "SparseDenseCwiseMul": partial(_with_dense, np.multiply),
        "SparseDenseCwiseDiv": partial(_with_dense, _divide),
        "SparseReduceSum": partial(_to_dense, np.add),
        "SparseReduceMax": partial(_to_dense, np.maximum),
        "SparseReduceSumSparse": partial(_to_sparse, np.add),
        "SparseReduceMaxSparse": partial(_to_sparse, np.maximum),
    },
    host_only=True,
)


@kernel("SparseSoftmax", host_only=True)
def softmax(xp: Namespace, indices: Array, values: Array, sizes: Array) -> Any:
    """As in TensorFlow, the result is in row-major order, whatever the order of the input."""
    if len(shape := sparse_shape(indices, values, sizes)) < 2:
        raise InvalidArgumentError(f"the tensor must have rank 2 or more, not shape {shape}")
    order = row_major_order(indices)
    logits, (places, rows) = widen(values[order]), group_indices(indices[order, :-1])
    starts = np.searchsorted(rows, np.arange(len(places)))
    powers = np.exp(logits - np.maximum.reduceat(logits, starts)[rows])
    return (powers / np.add.reduceat(powers, starts)[rows]).astype(values.dtype, copy=False)
