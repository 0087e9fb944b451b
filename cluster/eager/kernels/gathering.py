"""Ops that read or write the elements that a tensor of indices names."""

import math
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import (
    along,
    assign,
    read_int,
    read_shape,
    require_below,
    require_rank,
    resolve_axis,
    zeros,
)
from cluster.eager.table import Namespace, kernel

_SCATTER_CHUNK = 1 << 16  # elements


@kernel("Gather")
def gather_rows(xp: Namespace, params: Array, indices: Array) -> Any:
    require_rank(params, "params", 1)
    return _gather(xp, params, indices, 0, 0)


@kernel("GatherV2")
def gather(xp: Namespace, params: Array, indices: Array, axis: Array, *, batch_dims: int) -> Any:
    position = resolve_axis(read_int(axis, "axis"), params.ndim)
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    if not 0 <= batch <= min(indices.ndim, position):
        raise InvalidArgumentError(
            f"batch_dims {batch_dims} can exceed neither the rank of 'indices' nor axis {position}"
        )
    if params.shape[:batch] != indices.shape[:batch]:
        raise InvalidArgumentError(f"'params' and 'indices' must agree in their first {batch} axes")
    return _gather(xp, params, indices, position, batch)


def _gather(xp: Namespace, params: Array, indices: Array, axis: int, batch: int) -> Any:
    before, size, after = params.shape[:axis], params.shape[axis], params.shape[axis + 1 :]
    shape = (*before, *indices.shape[batch:], *after)
    if 0 in shape:
        return zeros(xp, shape, params.dtype)
    require_below(xp, indices, "indices", size)
    if batch == 0:
        if xp is np and not params.flags.c_contiguous:  # np.take would copy all of it first
            return params[along(axis, indices)]
        return xp.take(params, indices, axis)
    batches = math.prod(before[:batch])
    blocks = params.reshape(batches, -1, size, math.prod(after))
    taken = blocks[xp.arange(batches)[:, None], :, indices.reshape(batches, -1)]
    return taken.swapaxes(1, 2).reshape(shape)


def _ignores_bad_indices(policy: str) -> bool:
    if policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise InvalidArgumentError(f"bad_indices_policy is {policy!r}: use ERROR or IGNORE")
    return policy == "IGNORE"


def _rows(xp: Namespace, indices: Array, shape: Shape, ignore_bad: bool) -> Any:
    """Each index as a row of `shape` with its indexed axes merged. An ignored index is -1."""
    sizes = shape[: indices.shape[-1]]
    if not ignore_bad:
        require_below(xp, indices, "indices", sizes)
    points = indices.reshape(math.prod(indices.shape[:-1]), len(sizes)).astype(int)
    rows = xp.zeros(len(points), int)
    for axis, size in enumerate(sizes):
        rows = rows * size + points[:, axis]
    if ignore_bad:
        return xp.where(((points >= 0) & (points < np.array(sizes, int))).all(1), rows, -1)
    return rows


def _indexed_shape(indices: Array, shape: Shape) -> Shape:
    if not shape or not indices.ndim or indices.shape[-1] > len(shape):
        raise InvalidArgumentError(
            f"indices of shape {indices.shape} cannot index shape {shape}: neither may be a "
            "scalar, and the last size of 'indices' is the number of axes indexed"
        )
    return (*indices.shape[:-1], *shape[indices.shape[-1] :])


@kernel("GatherNd")
def gather_nd(xp: Namespace, params: Array, indices: Array, *, bad_indices_policy: str) -> Any:
    ignore_bad = _ignores_bad_indices(bad_indices_policy)
    shape = _indexed_shape(indices, params.shape)
    if 0 in indices.shape[:-1]:
        return zeros(xp, shape, params.dtype)
    if params.size == 0:
        raise InvalidArgumentError("cannot gather from empty 'params'")
    rows = _rows(xp, indices, params.shape, ignore_bad)
    taken = params.reshape(math.prod(params.shape[: indices.shape[-1]]), -1)[rows]
    if ignore_bad:
        taken = xp.where(rows[:, None] < 0, zeros(xp, (), params.dtype), taken)
    return taken.reshape(shape)


@kernel("ScatterNd")
def scatter_nd(
    xp: Namespace, indices: Array, updates: Array, shape: Array, *, bad_indices_policy: str
) -> Any:
    scratch = zeros(xp, read_shape(shape, "shape"), updates.dtype)
    return _scatter(xp, scratch, indices, updates, bad_indices_policy, add=True)


@kernel("TensorScatterAdd")
def tensor_scatter_add(
    xp: Namespace, tensor: Array, indices: Array, updates: Array, *, bad_indices_policy: str
) -> Any:
    return _scatter(xp, tensor.copy(), indices, updates, bad_indices_policy, add=True)


@kernel("TensorScatterUpdate")
def tensor_scatter_update(
    xp: Namespace, tensor: Array, indices: Array, updates: Array, *, bad_indices_policy: str
) -> Any:
    return _scatter(xp, tensor.copy(), indices, updates, bad_indices_policy, add=False)


def _scatter(
    xp: Namespace, scratch: Array, indices: Array, updates: Array, policy: str, *, add: bool
) -> Any:
    """Updates apply in order: repeats of an index add up, or the last one stays."""
    ignore_bad = _ignores_bad_indices(policy)
    expected = _indexed_shape(indices, scratch.shape)
    if updates.shape != expected:
        raise InvalidArgumentError(f"'updates' must have shape {expected}, not {updates.shape}")
    if indices.shape == (0,) and len(scratch) == 0:
        return scratch
    require_rank(indices, "indices", 2)
    if indices.shape[-1] == 0:
        raise InvalidArgumentError("each index must name at least one axis")
    if scratch.size == 0:
        if indices.size or updates.size:
            raise InvalidArgumentError("cannot scatter into an empty tensor")
        return scratch
    rows = _rows(xp, indices, scratch.shape, ignore_bad)
    table: Any = scratch.reshape(math.prod(scratch.shape[: indices.shape[-1]]), -1)
    updates = updates.reshape(len(rows), table.shape[1])
    if xp is not np:
        table = _scatter_traced(xp, table, rows, updates, add)
    else:
        if ignore_bad:
            rows, updates = rows[rows >= 0], updates[rows >= 0]
        table = _add_rows(table, rows, updates) if add else assign(np, table, rows, updates)
    return table.reshape(scratch.shape)


def _add_rows(table: Array, rows: Array, updates: Array) -> Array:
    # np.add.at is fast only on vectors. Chunks keep the index of every element small.
    flat, width = table.reshape(-1), table.shape[1]
    columns, step = np.arange(width), max(1, _SCATTER_CHUNK // width)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        np.add.at(flat, (rows[part, None] * width + columns).ravel(), updates[part].ravel())
    return flat


def _scatter_traced(xp: Namespace, table: Any, rows: Any, updates: Any, add: bool) -> Any:
    rows = xp.where(rows < 0, len(table), rows)
    if add:
        return table.at[rows].add(updates, mode="drop")
    # XLA writes repeats in any order, so give them all the last one's value.
    last = xp.zeros(len(table) + 1, int).at[rows].max(xp.arange(len(rows)))
    return table.at[rows].set(xp.asarray(updates)[last[rows]], mode="drop")
