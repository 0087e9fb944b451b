"""Greyscale dilation, the largest sum of a pixel and a weight in each window, and its gradients."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.kernels.window_cells import lowest_finite, spatial_only, sum_at, tap_cells
from cluster.eager.kernels.windows import Window, window_over
from cluster.eager.table import Namespace, kernel


def _plan(
    x: Array, filters: Array, strides: Shape, rates: Shape, padding: str
) -> tuple[Window, Shape]:
    """The window, and the output's shape."""
    strides, rates = spatial_only("strides", strides, "NHWC"), spatial_only("rates", rates, "NHWC")
    require_rank(4, input=x)
    require_rank(3, filter=filters)
    require_shape((*filters.shape[:2], x.shape[3]), filter=filters)
    if 0 in filters.shape[:2]:
        raise InvalidArgumentError(f"the filter must be at least 1 by 1, not {filters.shape[:2]}")
    window = window_over(x.shape[1:3], filters.shape[:2], strides, rates, padding, ())
    return window, (len(x), *window.output, x.shape[3])


def _sums(xp: Namespace, x: Array, filters: Array, window: Window) -> Iterator[Any]:
    """For each tap, its pixels plus its weight. Padding gives a value that never wins."""
    padded, weights = window.pad(xp, x), filters.reshape(-1, filters.shape[2])
    for tap, cells, weight in zip(window.taps(), tap_cells(window), weights, strict=True):
        yield xp.where(cells >= 0, padded[tap] + weight, lowest_finite(x))


def _winners(
    xp: Namespace, x: Array, filters: Array, window: Window, labels: Any, default: Any
) -> Any:
    """The label of each window's first largest tap, or `default` if all are lowest or NaN."""
    best, winners = lowest_finite(x), default
    for label, total in zip(labels, _sums(xp, x, filters, window), strict=True):
        wins = total > best
        best, winners = xp.where(wins, total, best), xp.where(wins, label, winners)
    return winners


@kernel("Dilation2D")
def dilation(
    xp: Namespace, x: Array, filters: Array, *, strides: Shape, rates: Shape, padding: str
) -> Any:
    window, shape = _plan(x, filters, strides, rates, padding)
    best = xp.full(shape, lowest_finite(x))
    if best.size:
        for total in _sums(xp, x, filters, window):
            best = xp.where(total > best, total, best)
    return best


@kernel("Dilation2DBackpropInput")
def dilation_input_grad(
    xp: Namespace, *inputs: Array, strides: Shape, rates: Shape, padding: str
) -> Any:
    x, filters, grad = inputs
    window, shape = _plan(x, filters, strides, rates, padding)
    require_shape(shape, out_backprop=grad)
    if 0 in (x.size, grad.size):
        return xp.zeros_like(x)
    batch, height, width, channels = x.shape
    top, left = (
        np.maximum(np.arange(count) * stride - before, 0)
        for count, stride, (before, _) in zip(shape[1:3], window.strides, window.pads, strict=True)
    )
    corners = (top[:, None] * width + left)[None, :, :, None]
    cells = _winners(xp, x, filters, window, tap_cells(window), corners)
    cells += np.arange(batch).reshape(-1, 1, 1, 1) * height * width
    return sum_at(xp, x.shape, cells * channels + np.arange(channels), grad)


@kernel("Dilation2DBackpropFilter")
def dilation_filter_grad(
    xp: Namespace, *inputs: Array, strides: Shape, rates: Shape, padding: str
) -> Any:
    x, filters, grad = inputs
    window, shape = _plan(x, filters, strides, rates, padding)
    require_shape(shape, out_backprop=grad)
    if 0 in (x.size, grad.size):
        return xp.zeros_like(filters)
    taps, channels = _winners(xp, x, filters, window, range(prod(window.size)), 0), x.shape[3]
    return sum_at(xp, filters.shape, taps * channels + np.arange(channels), grad)
