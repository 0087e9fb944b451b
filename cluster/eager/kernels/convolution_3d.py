"""The gradients of 3-D convolution. That of the input is the transposed convolution."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.correlation import filter_gradient, input_gradient
from cluster.eager.kernels.nn_inputs import (
    channels_last,
    channels_last_order,
    in_format,
    narrow,
    require_rank,
    require_shape,
    sizes_in,
)
from cluster.eager.kernels.numerics import widen
from cluster.eager.kernels.windows import Window, per_dimension, window_over
from cluster.eager.table import Namespace, kernel


def _window(
    shape: Shape, filter_shape: Shape, grad: Array, padding: str, data_format: str, **steps: Shape
) -> Window:
    """Checks the shapes, which have channels last. `steps` are the strides and the dilations."""
    strides, dilations = (per_dimension(*each, data_format) for each in steps.items())
    if (*strides[::4], *dilations[::4]) != (1, 1, 1, 1):
        raise InvalidArgumentError(
            "'strides' and 'dilations' must be 1 for the batch and the channels"
        )
    channels, (depth, outputs) = shape[4], filter_shape[3:]
    if depth == 0 or channels % depth or outputs % max(channels // depth, 1):
        raise InvalidArgumentError(
            f"a filter from {depth} channels to {outputs} does not split the input's {channels} "
            "channels into equal groups"
        )
    window = window_over(shape[1:4], filter_shape[:3], strides[1:4], dilations[1:4], padding, ())
    require_shape((shape[0], *window.output, outputs), out_backprop=grad)
    return window


@kernel("Conv3DBackpropInputV2")
def input_grad(
    xp: Namespace,
    sizes: Array,
    filters: Array,
    grad: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    data_format: str,
) -> Any:
    require_rank(5, filter=filters, out_backprop=grad)
    shape = channels_last_order(sizes_in("input_sizes", sizes, 5), data_format)
    grad = channels_last(xp, grad, data_format)
    window = _window(
        shape, filters.shape, grad, padding, data_format, strides=strides, dilations=dilations
    )
    if 0 in (grad.size, filters.size, *shape):
        result = xp.zeros(shape, grad.dtype)
    else:
        result = input_gradient(xp, shape, widen(filters), widen(grad), window)
    return in_format(xp, narrow(result, grad.dtype), data_format)


@kernel("Conv3DBackpropFilterV2")
def filter_grad(
    xp: Namespace,
    x: Array,
    sizes: Array,
    grad: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    data_format: str,
) -> Any:
    require_rank(5, input=x, out_backprop=grad)
    shape = sizes_in("filter_sizes", sizes, 5)
    x, grad = (channels_last(xp, each, data_format) for each in (x, grad))
    window = _window(
        x.shape, shape, grad, padding, data_format, strides=strides, dilations=dilations
    )
    if 0 in (x.size, grad.size, *shape):
        return xp.zeros(shape, x.dtype)
    return narrow(filter_gradient(xp, widen(x), shape, widen(grad), window), x.dtype)


@kernel("Conv3DBackpropInput")
def input_grad_v1(
    xp: Namespace, x: Array, *rest: Array, strides: Shape, dilations: Shape, padding: str
) -> Any:
    attrs: dict[str, Any] = {"strides": strides, "dilations": dilations, "padding": padding}
    return input_grad(xp, np.array(x.shape), *rest, **attrs, data_format="NDHWC")


@kernel("Conv3DBackpropFilter")
def filter_grad_v1(
    xp: Namespace, *inputs: Array, strides: Shape, dilations: Shape, padding: str
) -> Any:
    x, filters, grad = inputs
    attrs: dict[str, Any] = {"strides": strides, "dilations": dilations, "padding": padding}
    return filter_grad(xp, x, np.array(filters.shape), grad, **attrs, data_format="NDHWC")
