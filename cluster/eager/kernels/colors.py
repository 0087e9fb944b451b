"""Colour spaces, and adjustments of hue, saturation and contrast."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import narrow, require_rank
from cluster.eager.kernels.numerics import in_float32
from cluster.eager.table import Namespace, kernel


def _require_least_rank(images: Array, rank: int) -> None:
    if images.ndim < rank:
        raise InvalidArgumentError(f"'images' must have rank {rank} or more, not {images.ndim}")


def _channels(images: Array, least_rank: int) -> tuple[Array, Array, Array]:
    _require_least_rank(images, least_rank)
    if images.shape[-1] != 3:
        raise InvalidArgumentError(f"'images' must have 3 channels, not {images.shape[-1]}")
    return images[..., 0], images[..., 1], images[..., 2]


def _ratio(xp: Namespace, x: Any, y: Any) -> Any:
    """`x / y`, or 0 unless y is positive. It never divides by 0, which would spoil a derivative."""
    return xp.where(y > 0, x / xp.where(y > 0, y, 1), 0)


def _hue_chroma_value(xp: Namespace, r: Array, g: Array, b: Array) -> tuple[Any, Any, Any]:
    """The hue is in sixths of a turn, from 0 to 6."""
    value = xp.maximum(xp.maximum(r, g), b)
    chroma = value - xp.minimum(xp.minimum(r, g), b)
    lead = xp.where(r == value, g - b, xp.where(g == value, b - r + 2 * chroma, r - g + 4 * chroma))
    hue = _ratio(xp, lead, chroma)
    return xp.where(hue < 0, hue + 6, hue), chroma, value


def _rgb(xp: Namespace, hue: Any, chroma: Any, value: Any) -> Any:
    ramps = abs(hue - 3) - 1, 2 - abs(hue - 2), 2 - abs(hue - 4)
    return xp.stack([value - chroma * (1 - xp.clip(ramp, 0, 1)) for ramp in ramps], axis=-1)


@kernel("RGBToHSV")
@in_float32
def rgb_to_hsv(xp: Namespace, images: Array) -> Any:
    hue, chroma, value = _hue_chroma_value(xp, *_channels(images, 1))
    return xp.stack([hue / 6, _ratio(xp, chroma, value), value], axis=-1)


@kernel("HSVToRGB")
@in_float32
def hsv_to_rgb(xp: Namespace, images: Array) -> Any:
    hue, saturation, value = _channels(images, 1)
    return _rgb(xp, hue * 6, saturation * value, value)


@kernel("AdjustHue")
@in_float32
def adjust_hue(xp: Namespace, images: Array, delta: Array) -> Any:
    require_rank(0, delta=delta)
    hue, chroma, value = _hue_chroma_value(xp, *_channels(images, 3))
    return _rgb(xp, (hue + 6 * delta) % 6, chroma, value)


@kernel("AdjustSaturation")
@in_float32
def adjust_saturation(xp: Namespace, images: Array, scale: Array) -> Any:
    require_rank(0, scale=scale)
    hue, chroma, value = _hue_chroma_value(xp, *_channels(images, 3))
    return _rgb(xp, hue, xp.clip(_ratio(xp, chroma, value) * scale, 0, 1) * value, value)


@kernel("AdjustContrastv2")
@in_float32
def adjust_contrast(xp: Namespace, images: Array, factor: Array) -> Any:
    _require_least_rank(images, 3)
    require_rank(0, contrast_factor=factor)
    # One axis at a time: NumPy adds pixels one by one, so its error grows with their number.
    total = images.sum(axis=-3, keepdims=True).sum(axis=-2, keepdims=True)
    mean = total / (images.shape[-3] * images.shape[-2])
    return (images - mean) * factor + mean


@kernel("AdjustContrast")
def adjust_contrast_v1(xp: Namespace, images: Array, factor: Array, low: Array, high: Array) -> Any:
    require_rank(0, min_value=low, max_value=high)
    adjusted = adjust_contrast(xp, narrow(images, np.dtype(np.float32)), factor)
    return xp.maximum(xp.minimum(adjusted, high), low)
