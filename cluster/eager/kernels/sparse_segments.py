"""Sums and means of chosen rows, as embedding look-ups use them, and their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from cluster.core.dtypes import Array
from cluster.eager.kernels._indexing import read_int, require_below
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.kernels.numerics import widen
from cluster.eager.kernels.segments import (
    segment_mean,
    segment_sum,
    unsorted_segment_sum,
    with_segments,
)
from cluster.eager.table import Kernel, Namespace, add_kernels

Divisor: TypeAlias = Callable[[Array], Any]  # of a segment's sum, from its number of rows


def _segment_sqrt_n(xp: Namespace, rows: Array, ids: Array) -> Any:
    totals = segment_sum(np, widen(rows), ids)
    roots = np.sqrt(np.maximum(np.bincount(ids), 1)).astype(totals.dtype)
    return (totals.T / roots).T.astype(rows.dtype)


def _reduce(
    reduction: Kernel,
    xp: Namespace,
    data: Array,
    indices: Array,
    ids: Array,
    num_segments: Array | None = None,
) -> Any:
    require_rank(1, indices=indices)
    require_below(np, indices, "indices", len(data) if data.ndim else 0)
    result = reduction(np, data[indices], ids)
    return result if num_segments is None else with_segments(result, num_segments, 0)


def _shares(divisor: Divisor, grad: Array, indices: Array, ids: Array, rows: Array) -> Array:
    """What each of `indices` gets of its segment's gradient."""
    require_rank(1, indices=indices)
    require_shape(indices.shape, segment_ids=ids)
    require_below(np, indices, "indices", read_int(rows, "output_dim0"))
    require_below(np, ids, "segment_ids", len(grad) if grad.ndim else 0)
    picked = widen(grad[ids])
    scales = (1 / divisor(np.bincount(ids)[ids])).astype(picked.dtype)
    shares: Array = (picked.T * scales).T
    return shares


def _dense_grad(
    divisor: Divisor, xp: Namespace, grad: Array, indices: Array, ids: Array, rows: Array
) -> Any:
    shares = _shares(divisor, grad, indices, ids, rows)
    return unsorted_segment_sum(np, shares, indices, rows).astype(grad.dtype, copy=False)


def _sparse_grad(
    divisor: Divisor, xp: Namespace, grad: Array, indices: Array, ids: Array, rows: Array
) -> tuple[Array, Array]:
    shares = _shares(divisor, grad, indices, ids, rows)
    used, places = np.unique(indices, return_inverse=True)
    totals = unsorted_segment_sum(np, shares, places, np.asarray(len(used)))
    return totals.astype(grad.dtype, copy=False), used


_FAMILIES: dict[str, tuple[Kernel, Divisor]] = {
    "SparseSegmentSum": (segment_sum, np.ones_like),
    "SparseSegmentMean": (segment_mean, np.asarray),
    "SparseSegmentSqrtN": (_segment_sqrt_n, np.sqrt),
}
for _name, (_reduction, _divisor) in _FAMILIES.items():
    add_kernels(
        {
            _name: partial(_reduce, _reduction),
            f"{_name}WithNumSegments": partial(_reduce, _reduction),
            f"{_name}Grad": partial(_dense_grad, _divisor),
            f"{_name}GradV2": partial(_sparse_grad, _divisor),
        },
        host_only=True,
    )
