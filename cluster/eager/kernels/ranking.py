"""Ops that pick the k best-scoring items. Ties go to the first."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.kernels.numerics import widen
from cluster.eager.table import Namespace, kernel

_PARTITION_FROM = 128  # shorter rows sort faster than they partition


@kernel("TopKV2")
def top_k(xp: Namespace, x: Array, k: Array, *, index_type: np.dtype[Any]) -> tuple[Any, Any]:
    require_rank(0, k=k)
    if x.ndim == 0:
        raise InvalidArgumentError("the input must have at least one dimension")
    count, length = int(k), x.shape[-1]
    if not 0 <= count <= length:
        raise InvalidArgumentError(f"k must be from 0 to the row's length, {length}, not {count}")
    if length - 1 > np.iinfo(index_type).max:
        raise InvalidArgumentError(f"{index_type} cannot index {length} items: widen 'index_type'")
    keys = ~x if x.dtype.kind in "iu" else -widen(x)  # negating an integer can overflow
    indices = _first_sorted(xp, keys, count)
    return xp.take_along_axis(x, indices, axis=-1), indices.astype(index_type)


def _first_sorted(xp: Namespace, keys: Array, count: int) -> Any:
    """The first `count` indices of each row's stable sort."""
    if xp is np and keys.shape[-1] >= max(_PARTITION_FROM, 2 * count) and count > 0:
        bound = np.partition(keys, count - 1, axis=-1)[..., count - 1 : count]
        if (bound == bound).all():  # no NaN is needed to fill a row
            chosen, tied = keys < bound, keys == bound
            wanted = count - chosen.sum(axis=-1, keepdims=True)
            if np.count_nonzero(tied) > wanted.sum():
                tied &= tied.cumsum(axis=-1) <= wanted
            found = np.flatnonzero(chosen | tied).reshape((*bound.shape[:-1], count))
            order = np.argsort(np.take(keys, found), axis=-1, stable=True)
            return np.take_along_axis(found, order, axis=-1) % keys.shape[-1]
    return xp.argsort(keys, axis=-1, stable=True)[..., :count]


@kernel("InTopKV2")
def in_top_k(xp: Namespace, predictions: Array, targets: Array, k: Array) -> Any:
    """False for a target that is out of range, and for a row that is not all finite."""
    require_rank(2, predictions=predictions)
    require_rank(0, k=k)
    batch, classes = predictions.shape
    require_shape((batch,), targets=targets)
    if classes == 0:
        return xp.zeros(batch, bool)
    known = (targets >= 0) & (targets < classes)
    scores = xp.take_along_axis(predictions, xp.where(known, targets, 0)[:, None], axis=1)
    return known & xp.isfinite(predictions).all(axis=1) & ((predictions > scores).sum(axis=1) < k)


@kernel("InTopK")
def in_top_k_v1(xp: Namespace, predictions: Array, targets: Array, *, k: int) -> Any:
    return in_top_k(xp, predictions, targets, np.asarray(k))
