"""`ScaleAndTranslate`: resizing through a filter, which widens to antialias when it shrinks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import narrow, require_rank, require_shape, sizes_in
from cluster.eager.table import Namespace, kernel

_FLOAT = np.dtype(np.float32)
_LEAST_TOTAL = 1000 * np.finfo(np.float32).tiny  # weights that sum to less give a zero


def _lanczos(radius: int, x: Array) -> Any:
    return np.where(x > radius, 0, np.sinc(x) * np.sinc(x / radius))


def _cubic(b: float, c: float, x: Array) -> Any:
    """The Mitchell-Netravali family."""
    near = [12 - 9 * b - 6 * c, 12 * b + 6 * c - 18, 0, 6 - 2 * b]
    far = [-b - 6 * c, 6 * b + 30 * c, -12 * b - 48 * c, 8 * b + 24 * c]
    return np.select([x < 1, x < 2], [np.polyval(near, x), np.polyval(far, x)]) / 6


# Each filter's radius, and its weight at a distance.
_FILTERS: dict[str, tuple[float, Callable[[Array], Any]]] = {
    "lanczos1": (1, partial(_lanczos, 1)),
    "lanczos3": (3, partial(_lanczos, 3)),
    "lanczos5": (5, partial(_lanczos, 5)),
    "gaussian": (1.5, lambda x: np.where(x < 1.5, np.exp(-2 * x * x), 0)),
    "box": (1, lambda x: np.heaviside(0.5 - x, 0.5)),
    "triangle": (1, lambda x: np.maximum(1 - x, 0)),
    "keyscubic": (2, partial(_cubic, 0, 1 / 2)),
    "mitchellcubic": (2, partial(_cubic, 1 / 3, 1 / 3)),
}


def _taps(
    old: int, new: int, scale: Any, shift: Any, name: str, antialias: bool
) -> tuple[Array, Array]:
    """Pixels and weights, shaped (taps, new). Positions are float32, to match TensorFlow's."""
    radius, weight_at = _FILTERS[name]
    step = 1 / scale
    width = max(step, np.float32(1)) if antialias else np.float32(1)
    centres = (np.arange(new, dtype=_FLOAT) + 0.5) * step - step * shift
    inside = (centres >= 0) & (centres <= old)
    first = np.clip(np.ceil(centres - radius * width - 0.5), 0, old - 1)
    last = np.clip(np.floor(centres + radius * width - 0.5), 0, old - 1)
    count = int(min(2 * np.ceil(radius * width) + 1, old))
    pixels = np.where(inside, first, 0) + np.arange(count, dtype=_FLOAT)[:, None]
    weights = weight_at(abs((pixels + 0.5 - centres) * (1 / width)))
    weights = np.where(inside & (pixels <= last), weights, 0)
    total = weights.sum(axis=0)
    weights = np.where(abs(total) >= _LEAST_TOTAL, weights / total, 0)
    return np.minimum(pixels, old - 1).astype(np.int32), weights.astype(_FLOAT)


@kernel("ScaleAndTranslate")
def scale_and_translate(
    xp: Namespace,
    images: Array,
    size: Array,
    scale: Array,
    translation: Array,
    *,
    kernel_type: str,
    antialias: bool,
) -> Any:
    if (name := kernel_type.lower()) not in _FILTERS:
        raise InvalidArgumentError(
            f"'kernel_type' cannot be {kernel_type!r}: use one of {', '.join(_FILTERS)}"
        )
    require_rank(4, images=images)
    require_shape((2,), scale=scale, translation=translation)
    new_size, scale, translation = sizes_in("size", size, 2), *map(np.asarray, (scale, translation))
    if 0 in (*new_size, *images.shape[1:]):
        raise InvalidArgumentError(
            f"cannot resize {images.shape[1:]} to {new_size}: all sizes must be positive"
        )
    if not (scale > 0).all():
        raise InvalidArgumentError(f"'scale' must be positive, not {scale}")
    images = narrow(images, _FLOAT)
    for axis, geometry in enumerate(zip(new_size, scale, translation, strict=True), 1):
        taps = _taps(images.shape[axis], *geometry, name, antialias)
        images = sum(  # type: ignore[assignment]
            xp.take(images, pixels, axis=axis) * weights.reshape(-1, *(1,) * (3 - axis))
            for pixels, weights in zip(*taps, strict=True)
        )
    return images
