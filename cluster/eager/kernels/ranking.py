"""Ops that pick the best-scoring items: top k and non-max suppression. Ties go to the first."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import narrow, require_rank, require_shape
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


def _overlaps(box: Array, others: Array) -> Any:
    """Intersection over union, of boxes given as (low y, low x, high y, high x, area)."""
    sides = np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])
    shared = np.maximum(sides, 0).prod(axis=1)
    is_flat = (box[4] <= 0) | (others[:, 4] <= 0)
    return np.where(is_flat, 0, shared / (box[4] + others[:, 4] - shared))


def _suppress(
    boxes: Array, scores: Array, limit: Array, iou: Array, floor: Array, sigma: Array
) -> tuple[Array, Array]:
    """The chosen boxes' indices and scores. With a positive `sigma`, overlap lowers a score."""
    require_rank(1, scores=scores)
    require_shape((len(scores), 4), boxes=boxes)
    require_rank(
        0, max_output_size=limit, iou_threshold=iou, score_threshold=floor, soft_nms_sigma=sigma
    )
    if not 0 <= iou <= 1:
        raise InvalidArgumentError(f"'iou_threshold' must be from 0 to 1, not {iou}")
    if limit < 0 or not sigma >= 0:
        raise InvalidArgumentError("'max_output_size' and 'soft_nms_sigma' cannot be negative")
    corners, iou, floor = widen(boxes), narrow(iou, scores.dtype), narrow(floor, scores.dtype)
    low = np.minimum(corners[:, :2], corners[:, 2:])
    high = np.maximum(corners[:, :2], corners[:, 2:])
    table = np.column_stack([low, high, (high - low).prod(axis=1)])
    waiting, scores = np.flatnonzero(scores > floor), scores.copy()
    chosen: list[int] = []
    while waiting.size and len(chosen) < limit:
        best = int(scores[waiting].argmax())
        chosen.append(waiting[best])
        waiting = np.delete(waiting, best)
        overlap = narrow(_overlaps(table[chosen[-1]], table[waiting]), scores.dtype)
        if sigma > 0:
            scores[waiting] *= np.exp(-0.5 / sigma * overlap * overlap)
            waiting = waiting[scores[waiting] > floor]
        else:
            waiting = waiting[~(overlap > iou)]
    indices = np.array(chosen, np.int32)
    return indices, scores[indices]


@kernel("NonMaxSuppressionV2", host_only=True)
def suppress_v2(xp: Namespace, boxes: Array, scores: Array, limit: Array, iou: Array) -> Array:
    return suppress_v3(xp, boxes, scores, limit, iou, np.asarray(np.finfo(scores.dtype).min))


@kernel("NonMaxSuppressionV3", host_only=True)
def suppress_v3(xp: Namespace, *inputs: Array) -> Array:
    return suppress_v4(xp, *inputs, pad_to_max_output_size=False)[0]


@kernel("NonMaxSuppressionV4", host_only=True)
def suppress_v4(xp: Namespace, *inputs: Array, pad_to_max_output_size: bool) -> tuple[Array, Any]:
    indices, _, count = suppress_v5(
        xp, *inputs, np.zeros(()), pad_to_max_output_size=pad_to_max_output_size
    )
    return indices, count


@kernel("NonMaxSuppressionV5", host_only=True)
def suppress_v5(
    xp: Namespace, *inputs: Array, pad_to_max_output_size: bool
) -> tuple[Array, Array, Any]:
    indices, scores = _suppress(*inputs)
    missing = int(inputs[2]) - len(indices) if pad_to_max_output_size else 0
    return np.pad(indices, (0, missing)), np.pad(scores, (0, missing)), np.int32(len(indices))
