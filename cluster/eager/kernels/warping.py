"""Projective transforms of images. Coordinates are float32, to pick TensorFlow's pixels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import narrow, require_rank, sizes_in
from cluster.eager.table import Namespace, kernel

_FLOAT = np.dtype(np.float32)


def _reflect(xp: Namespace, x: Any, length: int) -> Any:
    folded = xp.fmod(x, 2 * length)
    below = xp.where(folded < -length, folded + 2 * length, -folded - 1)
    above = xp.where(folded >= length, 2 * length - folded - 1, folded)
    return xp.clip(xp.where(x < 0, below, above), 0, length - 1)


def _wrap(xp: Namespace, x: Any, length: int) -> Any:
    """TensorFlow counts the turns in periods of `length - 1`, but moves by `length` for each."""
    turns = xp.trunc(x / max(length - 1, 1)) - (x < 0)
    return xp.clip(xp.where((x < 0) | (x > length - 1), x - length * turns, x), 0, length - 1)


# Where a coordinate outside the image reads.
_FILL_MODES: dict[str, Callable[[Namespace, Any, int], Any]] = {
    "CONSTANT": lambda xp, x, length: x,
    "NEAREST": lambda xp, x, length: xp.clip(x, 0, length - 1),
    "REFLECT": _reflect,
    "WRAP": _wrap,
}


def _nearest(xp: Namespace, read: Callable[[Any, Any], Any], y: Any, x: Any) -> Any:
    def away_from_zero(position: Any) -> Any:
        whole = xp.trunc(position)
        return whole + xp.sign(position) * (abs(position - whole) >= 0.5)

    return read(away_from_zero(y), away_from_zero(x))


def _bilinear(xp: Namespace, read: Callable[[Any, Any], Any], y: Any, x: Any) -> Any:
    def blend(position: Any, low: Any, first: Any, second: Any) -> Any:
        near, far = (low + 1 - position)[..., None], (position - low)[..., None]
        return near * narrow(first, _FLOAT) + far * narrow(second, _FLOAT)

    top, left = xp.floor(y), xp.floor(x)
    rows = (blend(x, left, read(row, left), read(row, left + 1)) for row in (top, top + 1))
    return blend(y, top, *rows)


_INTERPOLATIONS = {"NEAREST": _nearest, "BILINEAR": _bilinear}


@kernel("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    xp: Namespace,
    images: Array,
    transforms: Array,
    output_shape: Array,
    fill_value: Array | None = None,
    *,
    interpolation: str,
    fill_mode: str,
) -> Any:
    """A transform is a 3x3 matrix from output (x, y, 1) to input, without its last item, a 1."""
    if interpolation not in _INTERPOLATIONS or fill_mode not in _FILL_MODES:
        raise InvalidArgumentError(
            f"'interpolation' must be one of {', '.join(_INTERPOLATIONS)} and 'fill_mode' one of "
            f"{', '.join(_FILL_MODES)}, not {interpolation!r} and {fill_mode!r}"
        )
    require_rank(4, images=images)
    batch, height, width, channels = images.shape
    if transforms.shape not in ((1, 8), (batch, 8)):
        raise InvalidArgumentError(
            f"'transforms' must have shape (1, 8) or ({batch}, 8), not {transforms.shape}"
        )
    if 0 in (size := sizes_in("output_shape", output_shape, 2)):
        raise InvalidArgumentError(f"'output_shape' must be positive, not {size}")
    fill = xp.asarray(0 if fill_value is None else fill_value).astype(images.dtype)
    require_rank(0, fill_value=fill)
    if images.size == 0:
        return xp.full((batch, *size, channels), fill)

    def read(row: Any, column: Any) -> Any:
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        row, column = (xp.where(inside, each, 0).astype(np.int32) for each in (row, column))
        pixels = xp.asarray(images)[np.arange(batch)[:, None, None], row, column]
        return xp.where(inside[..., None], pixels, fill)

    rows, columns = xp.arange(size[0], dtype=_FLOAT)[:, None], xp.arange(size[1], dtype=_FLOAT)
    a0, a1, a2, b0, b1, b2, c0, c1 = transforms.T[:, :, None, None]
    depth, inward = c0 * columns + c1 * rows + 1, _FILL_MODES[fill_mode]
    x = inward(xp, (a0 * columns + a1 * rows + a2) / depth, width)
    y = inward(xp, (b0 * columns + b1 * rows + b2) / depth, height)
    result = narrow(_INTERPOLATIONS[interpolation](xp, read, y, x), images.dtype)
    return xp.where(depth[..., None] == 0, fill, result)
