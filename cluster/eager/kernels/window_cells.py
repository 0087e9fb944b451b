"""What the ops that pick cells from windows share: pooling, dilation and patches."""

from math import prod
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import UnimplementedError
from cluster.eager.kernels.numerics import finfo, is_integer, widen
from cluster.eager.kernels.windows import Window, per_dimension
from cluster.eager.table import Namespace


def spatial_only(name: str, values: Shape, data_format: str) -> Shape:
    """The spatial items of an attribute such as `strides`, whose others must be 1."""
    batch, *space, channels = per_dimension(name, values, data_format)
    if (batch, channels) != (1, 1):
        raise UnimplementedError(
            f"{name!r} must be 1 for the batch and the channels, not {list(values)}"
        )
    return tuple(space)


def lowest_finite(x: Array) -> Any:
    return x.dtype.type(np.iinfo(x.dtype).min if is_integer(x) else finfo(x.dtype).min)


def window_maxima(xp: Namespace, x: Array, window: Window) -> Any:
    """As in TensorFlow, NaN never wins, and no result is below the lowest finite number."""
    wide = widen(x)
    highest = window.fold(xp, xp.fmax, wide.dtype.type(lowest_finite(x)), wide)
    return highest.astype(x.dtype, copy=False)


def tap_cells(window: Window) -> list[Array]:
    """For each tap, shape (1, *output, 1): the row-major cell that it reads, or -1 for padding."""
    cells = window.pad(np, np.arange(prod(window.input)).reshape(1, *window.input, 1), -1)
    return [cells[tap] for tap in window.taps()]


def sum_at(xp: Namespace, shape: Shape, positions: Array, values: Array) -> Any:
    """An array of `shape` with each value added at its row-major position."""
    wide = widen(values).ravel()
    total = xp.zeros(prod(shape), wide.dtype)
    if xp is np:
        np.add.at(total, positions.ravel(), wide)
    else:
        total = total.at[positions.ravel()].add(wide)
    return total.reshape(shape).astype(values.dtype, copy=False)
