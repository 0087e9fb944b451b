"""Bounding boxes drawn on images."""

from itertools import cycle

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.table import Namespace, kernel

_DEFAULT_RGBA = {
    "yellow": (1, 1, 0, 1),
    "blue": (0, 0, 1, 1),
    "red": (1, 0, 0, 1),
    "lime": (0, 1, 0, 1),
    "purple": (0.5, 0, 0.5, 1),
    "olive": (0.5, 0.5, 0, 1),
    "maroon": (0.5, 0, 0, 1),
    "navy": (0, 0, 0.5, 1),
    "aqua": (0, 1, 1, 1),
    "fuchsia": (1, 0, 1, 1),
}


def _palette(colors: Array | None, depth: int) -> Array:
    if depth not in (1, 3, 4):
        raise InvalidArgumentError(f"the images must have 1, 3 or 4 channels, not {depth}")
    if colors is not None:
        require_rank(2, colors=colors)
        if colors.shape[1] < depth:
            raise InvalidArgumentError(
                f"'colors' has {colors.shape[1]} channels, but the images have {depth}"
            )
        if colors.size:
            return colors[:, :depth]
    return np.ones((1, 1)) if depth == 1 else np.array([*_DEFAULT_RGBA.values()])[:, :depth]


def _outline(image: Array, box: Array, color: Array) -> None:
    """Draws the sides that lie in the image. An inverted box has none."""
    height, width = image.shape[:2]
    corners = np.trunc(box * np.array([height - 1, width - 1] * 2, np.float32))
    if not (corners[:2] <= corners[2:]).all():
        return
    top, left, bottom, right = map(int, np.clip(corners, -1, [height, width] * 2))
    for row in (top, bottom):
        if 0 <= row < height:
            image[row, max(left, 0) : right + 1] = color
    for column in (left, right):
        if 0 <= column < width:
            image[max(top, 0) : bottom + 1, column] = color


@kernel("DrawBoundingBoxes", "DrawBoundingBoxesV2", host_only=True)
def draw_boxes(xp: Namespace, images: Array, boxes: Array, colors: Array | None = None) -> Array:
    require_rank(4, images=images)
    require_rank(3, boxes=boxes)
    require_shape((len(images), boxes.shape[1], 4), boxes=boxes)
    palette, canvas = _palette(colors, images.shape[3]), images.copy()
    for image, own_boxes in zip(canvas, boxes, strict=True):
        for box, color in zip(own_boxes, cycle(palette)):
            _outline(image, box, color)
    return canvas
