"""Sparse tensors and sets, as embedding look-ups and feature columns use them."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import (
    read_int,
    read_ints,
    read_shape,
    require_below,
    require_scalar,
)
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.kernels.numerics import widen
from cluster.eager.kernels.segments import segment_mean, segment_sum
from cluster.eager.table import Namespace, kernel


def _picked(data: Array, indices: Array) -> Any:
    require_rank(1, indices=indices)
    require_below(np, indices, "indices", len(data) if data.ndim else 0)
    return data[indices]


@kernel("SparseSegmentSum", host_only=True)
def sparse_segment_sum(xp: Namespace, data: Array, indices: Array, ids: Array) -> Any:
    return segment_sum(np, _picked(data, indices), ids)


@kernel("SparseSegmentMean", host_only=True)
def sparse_segment_mean(xp: Namespace, data: Array, indices: Array, ids: Array) -> Any:
    return segment_mean(np, _picked(data, indices), ids)


@kernel("SparseSegmentSqrtN", host_only=True)
def sparse_segment_sqrt_n(xp: Namespace, data: Array, indices: Array, ids: Array) -> Any:
    totals = segment_sum(np, widen(_picked(data, indices)), ids)
    roots = np.sqrt(np.maximum(np.bincount(ids), 1)).astype(totals.dtype)
    return (totals.T / roots).T.astype(data.dtype)


@kernel("SparseToDense", host_only=True)
def sparse_to_dense(
    xp: Namespace,
    indices: Array,
    sizes: Array,
    values: Array,
    default: Array,
    *,
    validate_indices: bool,
) -> Array:
    shape = read_shape(sizes, "output_shape")
    require_scalar(default, "default_value")
    places = indices.reshape(-1, 1) if indices.ndim < 2 else indices
    if places.shape[1:] != (len(shape),) or values.shape not in ((), places.shape[:1]):
        raise InvalidArgumentError(f"the indices and values do not suit the shape {shape}")
    require_below(np, places, "indices", shape)
    result = np.broadcast_to(default, shape).copy()
    flat = places @ (np.array(result.strides, np.int64) // result.itemsize)
    if validate_indices and (flat[1:] <= flat[:-1]).any():
        raise InvalidArgumentError("the indices must be in row-major order, without repeats")
    result.reshape(-1)[flat] = values
    return result


@kernel("ListDiff", host_only=True)
def list_diff(xp: Namespace, x: Array, y: Array, *, out_idx: np.dtype[Any]) -> tuple[Array, Array]:
    require_rank(1, x=x, y=y)
    removed = set(y.tolist())
    kept = np.array([at for at, each in enumerate(x.tolist()) if each not in removed], out_idx)
    return x[kept], kept


@kernel("Bincount", host_only=True)
def bincount(xp: Namespace, values: Array, size: Array, weights: Array) -> Array:
    counts = np.zeros(read_int(size, "size"), weights.dtype)
    if (values < 0).any() or (weights.size and weights.shape != values.shape):
        raise InvalidArgumentError("no value can be negative, and weights must match the values")
    counted = values < len(counts)
    np.add.at(counts, values[counted], weights[counted] if weights.size else 1)
    return counts


@kernel("SparseReshape", host_only=True)
def sparse_reshape(xp: Namespace, indices: Array, old: Array, new: Array) -> tuple[Array, Array]:
    require_rank(2, input_indices=indices)
    before, wanted = read_shape(old, "input_shape", indices.shape[1]), read_ints(new, "new_shape")
    after = np.broadcast_to(np.False_, before).reshape(wanted).shape  # a view: nothing is allocated
    places = np.unravel_index(np.ravel_multi_index(tuple(indices.T), before), after)
    return np.stack(places, 1).astype(np.int64), np.array(after, np.int64)


@kernel("SparseFillEmptyRows", host_only=True)
def fill_empty_rows(
    xp: Namespace, indices: Array, values: Array, sizes: Array, default: Array
) -> tuple[Array, ...]:
    require_rank(1, values=values)
    require_scalar(default, "default_value")
    shape = read_shape(sizes, "dense_shape")
    require_shape((len(values), len(shape)), indices=indices)
    require_below(np, indices[:, 0], "indices", shape[0])
    is_empty = np.bincount(indices[:, 0], minlength=shape[0]) == 0
    added = np.zeros((is_empty.sum(), len(shape)), np.int64)
    added[:, 0] = np.flatnonzero(is_empty)
    places = np.concatenate([indices, added])
    filled = np.concatenate([values, np.broadcast_to(default, len(added))])
    order = np.argsort(places[:, 0], kind="stable")
    return places[order], filled[order], is_empty, np.argsort(order)[: len(values)].astype(np.int64)
