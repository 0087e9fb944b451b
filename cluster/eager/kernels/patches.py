"""The patches of images and volumes, each flattened into the channels."""

from math import prod
from typing import Any

from cluster.core.dtypes import Array, Shape
from cluster.eager.kernels.nn_inputs import require_rank
from cluster.eager.kernels.window_cells import spatial_only
from cluster.eager.kernels.windows import Window, window_over
from cluster.eager.table import Namespace, kernel


def _patches(xp: Namespace, x: Array, window: Window) -> Any:
    shape = (len(x), *window.output, prod(window.size) * x.shape[-1])
    if 0 in shape:
        return xp.zeros(shape, x.dtype)
    return window.patches(xp, window.pad(xp, x)).copy().reshape(shape)


@kernel("ExtractImagePatches")
def image_patches(
    xp: Namespace, x: Array, *, ksizes: Shape, strides: Shape, rates: Shape, padding: str
) -> Any:
    size = spatial_only("ksizes", ksizes, "NHWC")
    strides, rates = spatial_only("strides", strides, "NHWC"), spatial_only("rates", rates, "NHWC")
    require_rank(4, images=x)
    return _patches(xp, x, window_over(x.shape[1:3], size, strides, rates, padding, ()))


@kernel("ExtractVolumePatches")
def volume_patches(xp: Namespace, x: Array, *, ksizes: Shape, strides: Shape, padding: str) -> Any:
    size = spatial_only("ksizes", ksizes, "NDHWC")
    strides = spatial_only("strides", strides, "NDHWC")
    require_rank(5, input=x)
    if padding == "SAME":  # here TensorFlow centres the patches when they end short of the edge
        geometry = zip(x.shape[1:4], size, strides, strict=True)
        spare = (max((length - 1) % stride + 1 - side, 0) for length, side, stride in geometry)
        x = x[(slice(None), *(slice(cells // 2, None) for cells in spare))]
    return _patches(xp, x, window_over(x.shape[1:4], size, strides, (1, 1, 1), padding, ()))
