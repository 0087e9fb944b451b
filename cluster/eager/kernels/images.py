"""Resizing and cropping. Coordinates are float32, to pick the same pixels as TensorFlow."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import narrow, require_rank, require_shape, sizes_in
from cluster.eager.table import Namespace, kernel

_FLOAT = np.dtype(np.float32)


def _new_size(images: Array, name: str, size: Array) -> Shape:
    require_rank(4, images=images)
    new_size = sizes_in(name, size, 2)
    if 0 in new_size or 0 in images.shape[1:3]:
        raise InvalidArgumentError(
            f"cannot resize {images.shape[1:3]} to {new_size}: heights and widths must be positive"
        )
    return new_size


def _sources(images: Array, size: Array, align_corners: bool, half_pixel: bool) -> list[Array]:
    """Where each new row and column lies, measured from the old image's edge."""
    if align_corners and half_pixel:
        raise InvalidArgumentError("set only one of 'align_corners' and 'half_pixel_centers'")
    new_size = _new_size(images, "size", size)
    if images.shape[3] == 0:
        raise InvalidArgumentError("the images must have at least one channel")
    sources = []
    for old, new in zip(images.shape[1:3], new_size, strict=True):
        ends = int(align_corners and new > 1)
        scale = np.float32(old - ends) / np.float32(new - ends)
        sources.append((np.arange(new, dtype=_FLOAT) + (0.5 if half_pixel else 0)) * scale)
    return sources


def _round_half_up(xp: Namespace, x: Array) -> Any:
    floor = xp.floor(x)
    return floor + (x - floor >= 0.5)


def _pixel(xp: Namespace, position: Array, length: int) -> Any:
    return xp.minimum(xp.maximum(position.astype(np.int32), 0), length - 1)


def _per_channel(xp: Namespace, fraction: Array, images: Array) -> Any:
    """Spelled out for NumPy, which would else start a loop for each pixel."""
    return fraction[..., None].repeat(images.shape[-1], -1) if xp is np else fraction[..., None]


def _blend(low: Array, high: Array, fraction: Array) -> Any:
    result = high - low
    result *= fraction
    result += low
    return result


@kernel("ResizeNearestNeighbor")
def resize_nearest(
    xp: Namespace, images: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool
) -> Any:
    for axis, source in enumerate(_sources(images, size, align_corners, half_pixel_centers), 1):
        position = _round_half_up(np, source) if align_corners else source
        images = xp.take(images, _pixel(np, position, images.shape[axis]), axis=axis)
    return images


@kernel("ResizeBilinear")
def resize_bilinear(
    xp: Namespace, images: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool
) -> Any:
    rows, columns = _sources(images, size, align_corners, half_pixel_centers)
    images = narrow(images, _FLOAT)
    if images.shape[1:3] == (len(rows), len(columns)):
        return images
    for axis, source in ((2, columns), (1, rows)):
        position = source - 0.5 if half_pixel_centers else source
        low, high = (
            xp.take(images, _pixel(np, edge(position), images.shape[axis]), axis=axis)
            for edge in (np.floor, np.ceil)
        )
        fraction = position - np.floor(position)
        fraction = _per_channel(xp, fraction, low) if axis == 2 else fraction[:, None, None]
        images = _blend(low, high, fraction)
    return images


def _cubic_taps(position: Array, length: int, half_pixel: bool) -> tuple[Array, Array]:
    """Four pixels and weights for each position. TensorFlow tabulates 1,024 fractions."""
    start, a = np.floor(position), -0.5 if half_pixel else -0.75
    offsets = np.arange(-1, 3)[:, None]
    x = np.abs(np.rint((position - start) * 1024) / 1024 - offsets)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    pixels, weights = start + offsets, np.where(x <= 1, near, far).astype(_FLOAT)
    if half_pixel:
        weights *= (pixels >= 0) & (pixels < length)
        weights *= 1 / weights.sum(0)
    return _pixel(np, pixels, length), weights


@kernel("ResizeBicubic")
def resize_bicubic(
    xp: Namespace, images: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool
) -> Any:
    sources = _sources(images, size, align_corners, half_pixel_centers)
    images = narrow(images, _FLOAT)
    for axis, source in enumerate(sources, 1):
        position = source - 0.5 if half_pixel_centers else source
        images = sum(  # type: ignore[assignment]
            xp.take(images, pixels, axis=axis) * weights.reshape(-1, *(1,) * (3 - axis))
            for pixels, weights in zip(
                *_cubic_taps(position, images.shape[axis], half_pixel_centers), strict=True
            )
        )
    return images


@kernel("ResizeArea")
def resize_area(xp: Namespace, images: Array, size: Array, *, align_corners: bool) -> Any:
    counts = [len(each) for each in _sources(images, size, align_corners, False)]
    images = narrow(images, _FLOAT)
    for axis, new in enumerate(counts, 1):
        old = images.shape[axis]
        ends = int(align_corners and min(old, new) > 1)
        scale = np.float32(old - ends) / np.float32(new - ends)
        edges = np.arange(new + 1, dtype=_FLOAT) * scale
        first, total = np.floor(edges[:-1]), xp.zeros((), _FLOAT)
        for offset in range(max(int((np.ceil(edges[1:]) - first).max()), 1)):
            at = first + offset
            covered = np.minimum(at + 1, edges[1:]) - np.maximum(at, edges[:-1])
            weights = covered.reshape(-1, *(1,) * (3 - axis))
            pixels = xp.take(images, _pixel(np, at, old), axis=axis)
            total = total + xp.where(weights > 0, pixels * weights, 0)  # keeps a nearby inf out
        images = total / scale
    return images


def _crop_sources(xp: Namespace, start: Array, stop: Array, old: int, new: int) -> Any:
    """Shape (boxes, new): where each box's samples lie along one dimension."""
    start, stop = start[:, None], stop[:, None]
    if new == 1:
        return 0.5 * (start + stop) * (old - 1)
    step = (stop - start) * (old - 1) / (new - 1)
    return start * (old - 1) + xp.arange(new, dtype=_FLOAT) * step


@kernel("CropAndResize")
def crop_and_resize(
    xp: Namespace,
    images: Array,
    boxes: Array,
    box_ind: Array,
    crop_size: Array,
    *,
    method: str,
    extrapolation_value: float,
) -> Any:
    new_height, new_width = _new_size(images, "crop_size", crop_size)
    batch, height, width, channels = images.shape
    if boxes.size == 0 and box_ind.size == 0:
        return xp.zeros((0, new_height, new_width, channels), _FLOAT)
    require_rank(1, box_ind=box_ind)
    require_shape((len(box_ind), 4), boxes=boxes)
    unknown = (box_ind < 0) | (box_ind >= batch)
    if xp is np and unknown.any():
        raise InvalidArgumentError(f"'box_ind' holds {box_ind[unknown][0]}, not in [0, {batch})")
    if xp is np and not np.isfinite(boxes).all():
        raise InvalidArgumentError("the corners of every box must be finite")
    y = _crop_sources(xp, boxes[:, 0], boxes[:, 2], height, new_height)[:, :, None]
    x = _crop_sources(xp, boxes[:, 1], boxes[:, 3], width, new_width)[:, None, :]

    def sample(row: Array, column: Array) -> Any:
        index = box_ind[:, None, None], _pixel(xp, row, height), _pixel(xp, column, width)
        if xp is np and images.flags.c_contiguous:  # one index is much faster than three
            at = (index[0].astype(np.intp) * height + index[1]) * width + index[2]
            return narrow(images.reshape(batch * height * width, channels).take(at, 0), _FLOAT)
        return narrow(xp.asarray(images)[index], _FLOAT)

    if method == "nearest":
        crops = sample(_round_half_up(xp, y), _round_half_up(xp, x))
    else:
        top, left, right = xp.floor(y), xp.floor(x), xp.ceil(x)
        upper, lower = (
            _blend(sample(row, left), sample(row, right), _per_channel(xp, x - left, images))
            for row in (top, xp.ceil(y))
        )
        crops = _blend(upper, lower, (y - top)[..., None])
    outside = (y < 0) | (y > height - 1) | (x < 0) | (x > width - 1)
    if xp is not np or outside.any():
        crops = xp.where(outside[..., None], np.float32(extrapolation_value), crops)
    # A traced kernel cannot raise, and a bad index must not look like a good one.
    return crops if xp is np else xp.where(unknown[:, None, None, None], np.nan, crops)
