"""Ops that find a value's place in sorted order, or the value at a place."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import require_below, require_scalar
from cluster.eager.kernels.nn_inputs import require_rank
from cluster.eager.kernels.numerics import widen
from cluster.eager.table import Namespace, add_kernels, kernel


def _bisect(is_upper: bool, xp: Namespace, rows: Array, values: Array, *, out_type: Any) -> Any:
    """Binary search of all rows at once. It probes as C++ does, so NaNs give the same places."""
    require_rank(2, sorted_inputs=rows, values=values)
    if len(rows) != len(values):
        raise InvalidArgumentError(f"cannot search {len(rows)} rows for {len(values)} rows' values")
    width = rows.shape[1]
    first, count = xp.zeros(values.shape, int), xp.full(values.shape, width, int)
    for _ in range(width.bit_length()):
        half = count // 2
        probes = xp.take_along_axis(rows, xp.minimum(first + half, width - 1), axis=1)
        is_after = (count > 0) & (~(values < probes) if is_upper else probes < values)
        first = xp.where(is_after, first + half + 1, first)
        count = xp.where(is_after, count - half - 1, half)
    return first.astype(out_type)


add_kernels({"LowerBound": partial(_bisect, False), "UpperBound": partial(_bisect, True)})


@kernel("Bucketize")
def bucketize(xp: Namespace, x: Array, *, boundaries: tuple[float, ...]) -> Any:
    if any(after < before for before, after in pairwise(boundaries)):
        raise InvalidArgumentError(f"the boundaries must be sorted, unlike {list(boundaries)}")
    keys = x if x.dtype == np.float64 else x.astype(np.float32)  # integers too, as in TensorFlow
    edges = xp.asarray(boundaries, keys.dtype)
    return xp.asarray(xp.searchsorted(edges, keys, side="right"), np.int32)


@kernel("BoostedTreesBucketize")
def bucketize_features(xp: Namespace, features: list[Array], boundaries: list[Array]) -> Any:
    """Each boundary closes its bucket, and the last bucket also takes all larger values."""
    buckets = []
    for values, edges in zip(features, boundaries, strict=True):
        require_rank(1, float_values=values, bucket_boundaries=edges)
        places = _bisect(False, xp, edges[None], values[None], out_type=np.int32)[0]
        buckets.append(xp.minimum(places, max(len(edges) - 1, 0)))
    return buckets


@kernel("NthElement")
def nth_element(xp: Namespace, x: Array, n: Array, *, reverse: bool) -> Any:
    require_scalar(n, "n")
    if not x.ndim:
        raise InvalidArgumentError("the input must have at least one dimension")
    require_below(xp, n, "n", x.shape[-1])
    place = x.shape[-1] - 1 - n if reverse else n
    ordered = np.partition(widen(x), place) if xp is np else xp.sort(widen(x))
    return ordered[..., place].astype(x.dtype)
