"""Ops that rearrange sparse tensors, or make them dense."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import (
    read_int,
    read_ints,
    read_shape,
    require_below,
    require_scalar,
    resolve_axis,
)
from cluster.eager.kernels._sparse import row_major_order, sparse_shape
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.table import Namespace, kernel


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


@kernel("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad", host_only=True)
def fill_empty_rows_grad(xp: Namespace, places: Array, grad: Array) -> tuple[Array, Any]:
    require_rank(1, reverse_index_map=places, grad_values=grad)
    require_below(np, places, "reverse_index_map", len(grad))
    return grad[places], np.delete(grad, places).sum(dtype=grad.dtype)


@kernel("SparseReorder", host_only=True)
def reorder(xp: Namespace, indices: Array, values: Array, sizes: Array) -> tuple[Array, Array]:
    sparse_shape(indices, values, sizes)
    order = row_major_order(indices)
    return indices[order], values[order]


@kernel("SparseConcat", host_only=True)
def concat(
    xp: Namespace, indices: list[Array], values: list[Array], sizes: list[Array], *, concat_dim: int
) -> tuple[Array, ...]:
    shapes = list(map(sparse_shape, indices, values, sizes))
    axis = resolve_axis(concat_dim, len(shapes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise InvalidArgumentError(f"the shapes {shapes} may differ only in axis {axis}")
    offset, moved = np.zeros_like(sizes[0]), []
    for places, shape in zip(indices, shapes, strict=True):
        moved.append(places + offset)
        offset[axis] += shape[axis]
    total = sizes[0].copy()
    total[axis] = offset[axis]
    return *reorder(np, np.concatenate(moved), np.concatenate(values), total), total


def _window(indices: Array, values: Array, start: Shape, size: Shape) -> tuple[Array, ...]:
    extent, moved = np.array(size, np.int64), indices - np.array(start, np.int64)
    inside = ((moved >= 0) & (moved < extent)).all(axis=1)
    return moved[inside], values[inside], extent


@kernel("SparseSlice", host_only=True)
def slice_(
    xp: Namespace, indices: Array, values: Array, sizes: Array, start: Array, size: Array
) -> tuple[Array, ...]:
    shape = sparse_shape(indices, values, sizes)
    first, wanted = read_shape(start, "start", len(shape)), read_shape(size, "size", len(shape))
    ends = zip(shape, first, wanted, strict=True)
    return _window(indices, values, first, tuple(max(min(n, end - at), 0) for end, at, n in ends))


@kernel("SparseSplit", host_only=True)
def split(
    xp: Namespace, split_dim: Array, indices: Array, values: Array, sizes: Array, *, num_split: int
) -> Any:
    shape = sparse_shape(indices, values, sizes)
    axis = resolve_axis(read_int(split_dim, "split_dim"), len(shape))
    if num_split > shape[axis]:
        raise InvalidArgumentError(f"cannot split a size of {shape[axis]} into {num_split} parts")
    width, longer = divmod(shape[axis], num_split)
    start, size, parts = [0] * len(shape), list(shape), []
    for part in range(num_split):
        size[axis] = width + (part < longer)
        parts.append(_window(indices, values, tuple(start), tuple(size)))
        start[axis] += size[axis]
    return tuple(zip(*parts, strict=True))
