"""Max and average pooling, and their gradients."""

from collections.abc import Iterable
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels.nn_inputs import (
    channels_last,
    channels_last_order,
    in_format,
    narrow,
    require_rank,
    require_shape,
    sizes_in,
)
from cluster.eager.kernels.numerics import is_integer, widen
from cluster.eager.kernels.window_cells import sum_at, tap_cells, window_maxima
from cluster.eager.kernels.windows import Pads, Window, per_dimension, spatial_pads, window_over
from cluster.eager.table import Namespace, kernel


def _checked(ksize: Shape, strides: Shape, data_format: str) -> tuple[Shape, Shape]:
    """The window's size and strides, with channels last and without the batch."""
    ksize = per_dimension("ksize", ksize, data_format)
    strides = per_dimension("strides", strides, data_format)
    if (ksize[0], strides[0]) != (1, 1):
        raise UnimplementedError("cannot pool over the batch: set its 'ksize' and 'strides' to 1")
    return ksize[1:], strides[1:]


def _window(shape: Shape, ksize: Shape, strides: Shape, padding: str, pads: Pads = ()) -> Window:
    if ksize[-1] != 1:
        raise UnimplementedError("this op cannot pool over channels: set their 'ksize' to 1")
    if any(max(pad) >= size for pad, size in zip(pads, ksize, strict=False)):
        raise InvalidArgumentError(f"padding {pads} must be smaller than the window, {ksize[:-1]}")
    return window_over(shape[1:-1], ksize[:-1], strides[:-1], (1, 1), padding, pads)


def _pooled_shape(shape: Shape, window: Window) -> Shape:
    return (shape[0], *window.output, shape[-1])


def _lowest(dtype: np.dtype[Any]) -> Any:
    return dtype.type(np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf)


@kernel("AvgPool")
def avg_pool(
    xp: Namespace, x: Array, *, ksize: Shape, strides: Shape, padding: str, data_format: str
) -> Any:
    ksize, strides = _checked(ksize, strides, data_format)
    require_rank(4, value=x)
    x = channels_last(xp, x, data_format)
    window = _window(x.shape, ksize, strides, padding)
    total = window.fold(xp, xp.add, 0, widen(x))
    return in_format(xp, narrow(total / window.cell_counts(total.dtype), x.dtype), data_format)


@kernel("AvgPoolGrad")
def avg_pool_grad(
    xp: Namespace,
    sizes: Array,
    grad: Array,
    *,
    ksize: Shape,
    strides: Shape,
    padding: str,
    data_format: str,
) -> Any:
    ksize, strides = _checked(ksize, strides, data_format)
    require_rank(4, grad=grad)
    shape = channels_last_order(sizes_in("orig_input_shape", sizes, 4), data_format)
    grad = channels_last(xp, grad, data_format)
    window = _window(shape, ksize, strides, padding)
    require_shape(_pooled_shape(shape, window), grad=grad)
    if grad.size == 0:
        return in_format(xp, xp.zeros(shape, grad.dtype), data_format)
    share = widen(grad)
    share = share / window.cell_counts(share.dtype)
    total = window.scatter(xp, (share for _ in window.taps()), shape, share.dtype)
    return in_format(xp, narrow(total, grad.dtype), data_format)


@kernel("MaxPool")
def max_pool(
    xp: Namespace,
    x: Array,
    *,
    ksize: Shape,
    strides: Shape,
    padding: str,
    explicit_paddings: Shape = (),
    data_format: str,
) -> Any:
    require_rank(4, input=x)
    x = channels_last(xp, x, data_format)
    ksize, strides = _checked(ksize, strides, data_format)
    pads = spatial_pads(padding, explicit_paddings, data_format)
    if ksize[-1] > 1:
        return in_format(xp, _max_over_channels(xp, x, ksize, strides), data_format)
    window = _window(x.shape, ksize, strides, padding, pads)
    return in_format(xp, window_maxima(xp, x, window), data_format)


def _max_over_channels(xp: Namespace, x: Array, ksize: Shape, strides: Shape) -> Any:
    """As in TensorFlow, a NaN wins only as the first channel of its window."""
    channels, size = x.shape[-1], ksize[-1]
    if ksize[:-1] != (1, 1) or strides[-1] != size or channels % size:
        raise UnimplementedError(
            "a window over channels must be 1 high and 1 wide, equal their stride, "
            f"and divide their number, {channels}"
        )
    taps = (x[..., at::size] for at in range(size))
    return reduce(lambda best, tap: xp.where(tap > best, tap, best), taps)


@kernel("MaxPoolGrad")
def max_pool_grad(
    xp: Namespace,
    x: Array,
    output: Array,
    grad: Array,
    *,
    ksize: Shape,
    strides: Shape,
    padding: str,
    explicit_paddings: Shape = (),
    data_format: str,
) -> Any:
    """Each window's gradient goes to the first of its largest cells."""
    ksize, strides = _checked(ksize, strides, data_format)
    pads = spatial_pads(padding, explicit_paddings, data_format)
    require_rank(4, orig_input=x, orig_output=output, grad=grad)
    x, output, grad = (channels_last(xp, each, data_format) for each in (x, output, grad))
    window = _window(x.shape, ksize, strides, padding, pads)
    require_shape(_pooled_shape(x.shape, window), orig_output=output, grad=grad)
    if grad.size == 0:
        return in_format(xp, xp.zeros(x.shape, x.dtype), data_format)
    _, winners = _winners(xp, widen(x), window, range(prod(window.size)))
    grad = widen(grad)
    zero = grad.dtype.type(0)
    pieces = (xp.where(winners == number, grad, zero) for number, _ in enumerate(window.taps()))
    total = window.scatter(xp, pieces, x.shape, grad.dtype)
    return in_format(xp, narrow(total, x.dtype), data_format)


def _winners(xp: Namespace, x: Array, window: Window, labels: Iterable[Any]) -> tuple[Any, Any]:
    """Each window's first largest cell, and its tap's label. A NaN wins only as the first cell."""
    padded = window.pad(xp, x, _lowest(x.dtype))
    is_input = window.pad(np, np.ones((1, *window.input, 1), bool), False)
    started = np.zeros((1, *window.output, 1), bool)
    best = xp.full(_pooled_shape(x.shape, window), _lowest(x.dtype))
    winners = xp.zeros(best.shape, np.int32)
    for label, tap in zip(labels, window.taps(), strict=True):
        wins = (padded[tap] > best) | (is_input[tap] & ~started)
        best, winners = xp.where(wins, padded[tap], best), xp.where(wins, label, winners)
        started = started | is_input[tap]
    return best, winners


def _window_attrs(ksize: Array, strides: Array) -> dict[str, Any]:
    return {"ksize": sizes_in("ksize", ksize, 4), "strides": sizes_in("strides", strides, 4)}


@kernel("MaxPoolV2")
def max_pool_v2(
    xp: Namespace, x: Array, ksize: Array, strides: Array, *, padding: str, data_format: str
) -> Any:
    attrs = _window_attrs(ksize, strides)
    return max_pool(xp, x, **attrs, padding=padding, data_format=data_format)


@kernel("MaxPoolGradV2")
def max_pool_grad_v2(xp: Namespace, *inputs: Array, padding: str, data_format: str) -> Any:
    attrs = _window_attrs(*inputs[3:])
    return max_pool_grad(xp, *inputs[:3], **attrs, padding=padding, data_format=data_format)


def _argmax_window(x: Array, ksize: Shape, strides: Shape, padding: str) -> Window:
    ksize, strides = _checked(ksize, strides, "NHWC")
    require_rank(4, input=x)
    return _window(x.shape, ksize, strides, padding)


def _image_starts(x: Array) -> Array:
    """The row-major position at which each image of the batch starts."""
    return np.arange(len(x)).reshape(-1, 1, 1, 1) * prod(x.shape[1:])


@kernel("MaxPoolWithArgmax")
def max_pool_with_argmax(
    xp: Namespace,
    x: Array,
    *,
    ksize: Shape,
    strides: Shape,
    padding: str,
    include_batch_in_index: bool,
    Targmax: np.dtype[Any],
) -> tuple[Any, Any]:
    """The cells that `MaxPoolGrad` picks, and their row-major positions."""
    window, channels = _argmax_window(x, ksize, strides, padding), x.shape[-1]
    if 0 in (shape := _pooled_shape(x.shape, window)):
        return xp.zeros(shape, x.dtype), xp.zeros(shape, Targmax)
    if prod(x.shape[not include_batch_in_index :]) - 1 > np.iinfo(Targmax).max:
        raise InvalidArgumentError(f"{Targmax} cannot index so many cells: widen 'Targmax'")
    best, cells = _winners(xp, widen(x), window, tap_cells(window))
    positions = cells * channels + np.arange(channels)
    if include_batch_in_index:
        positions += _image_starts(x)
    return narrow(best, x.dtype), narrow(positions, Targmax)


@kernel("MaxPoolGradWithArgmax")
def max_pool_grad_with_argmax(
    xp: Namespace,
    x: Array,
    grad: Array,
    argmax: Array,
    *,
    ksize: Shape,
    strides: Shape,
    padding: str,
    include_batch_in_index: bool,
) -> Any:
    window = _argmax_window(x, ksize, strides, padding)
    require_shape(_pooled_shape(x.shape, window), grad=grad, argmax=argmax)
    positions = argmax if include_batch_in_index else argmax + _image_starts(x)
    offsets = positions - _image_starts(x)
    stray = (offsets < 0) | (offsets >= prod(x.shape[1:]))
    if xp is np and stray.any():
        raise InvalidArgumentError(
            f"'argmax' holds {argmax[stray][0]}, which is outside its own image: "
            "'include_batch_in_index' must be as it was for the pooling"
        )
    total = sum_at(xp, x.shape, positions, grad)
    # A traced kernel cannot raise, and a bad index must not look like a good one.
    return total if xp is np or is_integer(x) else xp.where(stray.any(), np.nan, total)
