"""Max and average pooling of volumes."""

from typing import Any

from cluster.core.dtypes import Array, Shape
from cluster.eager.kernels.nn_inputs import channels_last, in_format, narrow, require_rank
from cluster.eager.kernels.numerics import widen
from cluster.eager.kernels.window_cells import spatial_only, window_maxima
from cluster.eager.kernels.windows import Window, window_over
from cluster.eager.table import Namespace, kernel


def _window(x: Array, ksize: Shape, strides: Shape, padding: str, data_format: str) -> Window:
    ksize = spatial_only("ksize", ksize, data_format)
    strides = spatial_only("strides", strides, data_format)
    return window_over(x.shape[1:-1], ksize, strides, (1, 1, 1), padding, ())


@kernel("MaxPool3D")
def max_pool_3d(
    xp: Namespace, x: Array, *, ksize: Shape, strides: Shape, padding: str, data_format: str
) -> Any:
    require_rank(5, input=x)
    x = channels_last(xp, x, data_format)
    window = _window(x, ksize, strides, padding, data_format)
    return in_format(xp, window_maxima(xp, x, window), data_format)


@kernel("AvgPool3D")
def avg_pool_3d(
    xp: Namespace, x: Array, *, ksize: Shape, strides: Shape, padding: str, data_format: str
) -> Any:
    require_rank(5, input=x)
    x = channels_last(xp, x, data_format)
    window = _window(x, ksize, strides, padding, data_format)
    total = window.fold(xp, xp.add, 0, widen(x))
    return in_format(xp, narrow(total / window.cell_counts(total.dtype), x.dtype), data_format)
