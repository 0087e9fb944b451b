"""Non-max suppression: the best-scoring boxes that overlap little. Ties go to the first."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import narrow, require_rank, require_shape
from cluster.eager.kernels.numerics import widen
from cluster.eager.table import Namespace, kernel

_Overlaps: TypeAlias = Callable[[int, Array], Any]  # of a chosen box with others, all by index
_FEW_BOXES = 64  # all their pairs cost less than a few rows, one at a time


def _intersection_over_union(corners: Array) -> _Overlaps:
    low = np.minimum(corners[:, :2], corners[:, 2:])
    high = np.maximum(corners[:, :2], corners[:, 2:])
    table = np.column_stack([low, high, (high - low).prod(axis=1)])

    def overlaps(chosen: Any, waiting: Array) -> Any:
        box, others = table[chosen], table[waiting]
        sides = np.minimum(box[..., 2:4], others[:, 2:4]) - np.maximum(box[..., :2], others[:, :2])
        sides = np.maximum(sides, 0)
        shared = sides[..., 0] * sides[..., 1]
        is_flat = (box[..., 4] <= 0) | (others[:, 4] <= 0)
        return np.where(is_flat, 0, shared / (box[..., 4] + others[:, 4] - shared))

    if not 0 < len(table) <= _FEW_BOXES:
        return overlaps
    every = np.arange(len(table))
    pairs = overlaps(every[:, None], every)
    return lambda chosen, waiting: pairs[chosen][waiting]


def _choose(
    overlaps: _Overlaps, scores: Array, limit: Array, most: Array, floor: Array, sigma: Any = 0
) -> tuple[Array, Array]:
    """The chosen boxes' indices and scores. With a positive `sigma`, overlap lowers a score."""
    if limit < 0 or not sigma >= 0:
        raise InvalidArgumentError("'max_output_size' and 'soft_nms_sigma' cannot be negative")
    most, floor = narrow(most, scores.dtype), narrow(floor, scores.dtype)
    waiting, scores = np.flatnonzero(scores > floor), scores.copy()
    chosen: list[int] = []
    while waiting.size and len(chosen) < limit:
        best = int(scores[waiting].argmax())
        chosen.append(waiting[best])
        waiting = waiting[waiting != chosen[-1]]
        overlap = narrow(overlaps(chosen[-1], waiting), scores.dtype)
        if sigma > 0:
            scores[waiting] *= np.exp(-0.5 / sigma * overlap * overlap)
            waiting = waiting[scores[waiting] > floor]
        else:
            waiting = waiting[~(overlap > most)]
    indices = np.array(chosen, np.int32)
    return indices, scores[indices]


def _check_thresholds(iou: Array, floor: Array) -> None:
    require_rank(0, iou_threshold=iou, score_threshold=floor)
    if not 0 <= iou <= 1:
        raise InvalidArgumentError(f"'iou_threshold' must be from 0 to 1, not {iou}")


def _suppress(
    boxes: Array, scores: Array, limit: Array, iou: Array, floor: Array, sigma: Array
) -> tuple[Array, Array]:
    require_rank(1, scores=scores)
    require_shape((len(scores), 4), boxes=boxes)
    require_rank(0, max_output_size=limit, soft_nms_sigma=sigma)
    _check_thresholds(iou, floor)
    return _choose(_intersection_over_union(widen(boxes)), scores, limit, iou, floor, sigma)


@kernel("NonMaxSuppression", host_only=True)
def suppress_v1(
    xp: Namespace, boxes: Array, scores: Array, limit: Array, *, iou_threshold: float
) -> Array:
    return suppress_v2(xp, boxes, scores, limit, np.asarray(iou_threshold))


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
    if not pad_to_max_output_size:
        return indices, scores, np.int32(len(indices))
    missing = int(inputs[2]) - len(indices)
    return np.pad(indices, (0, missing)), np.pad(scores, (0, missing)), np.int32(len(indices))


@kernel("NonMaxSuppressionWithOverlaps", host_only=True)
def suppress_by_overlaps(
    xp: Namespace, overlaps: Array, scores: Array, limit: Array, most: Array, floor: Array
) -> Array:
    require_rank(1, scores=scores)
    require_shape((len(scores), len(scores)), overlaps=overlaps)
    require_rank(0, max_output_size=limit, overlap_threshold=most, score_threshold=floor)
    return _choose(lambda chosen, waiting: overlaps[waiting, chosen], scores, limit, most, floor)[0]


def _detections(
    boxes: Array, scores: Array, limit: Array, iou: Array, floor: Array
) -> tuple[Array, Array]:
    """The box and the class of all that one image keeps, best first."""
    measures = [_intersection_over_union(each) for each in boxes.swapaxes(0, 1)]
    kept = [
        (box, label)
        for label, column in enumerate(scores.T)
        for box in _choose(measures[label % len(measures)], column, limit, iou, floor)[0].tolist()
    ]
    indices, labels = np.array(kept, np.intp).reshape(-1, 2).T
    order = np.argsort(-scores[indices, labels], stable=True)
    return indices[order], labels[order]


@kernel("CombinedNonMaxSuppression", host_only=True)
def suppress_combined(
    xp: Namespace, *inputs: Array, pad_per_class: bool, clip_boxes: bool
) -> tuple[Array, Array, Array, Array]:
    """Suppresses within each class of each image, and keeps the best of all classes."""
    boxes, scores, class_limit, total_limit, iou, floor = inputs
    require_rank(3, scores=scores)
    require_rank(0, max_output_size_per_class=class_limit, max_total_size=total_limit)
    _check_thresholds(iou, floor)
    batch, count, classes = scores.shape
    if boxes.shape != (batch, count, 1, 4):
        require_shape((batch, count, classes, 4), boxes=boxes)
    if class_limit <= 0 or total_limit <= 0:
        raise InvalidArgumentError(
            "'max_output_size_per_class' and 'max_total_size' must be positive, "
            f"not {class_limit} and {total_limit}"
        )
    size = min(int(total_limit), int(class_limit) * classes) if pad_per_class else int(total_limit)
    corners, valid = np.zeros((batch, size, 4), np.float32), np.zeros(batch, np.int32)
    best, kinds = np.zeros((2, batch, size), np.float32)
    for at in range(batch):
        found = _detections(boxes[at], scores[at], class_limit, iou, floor)
        indices, labels = (each[:size] for each in found)
        valid[at] = end = len(indices)
        corners[at, :end] = boxes[at, indices, labels if boxes.shape[2] > 1 else 0]
        best[at, :end], kinds[at, :end] = scores[at, indices, labels], labels
    return corners.clip(0, 1) if clip_boxes else corners, best, kinds, valid
