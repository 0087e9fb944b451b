"""Convolutions and their gradients: attributes, shapes and dtypes. correlation.py does the sums."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import Error, InvalidArgumentError, UnimplementedError
from cluster.eager.kernels.correlation import correlate, filter_gradient, input_gradient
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
from cluster.eager.kernels.windows import Pads, Window, per_dimension, spatial_pads, window_over
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel


@dataclass(frozen=True, slots=True)
class _Convolution:
    """`strides`, `dilations` and `pads` are those of the spatial dimensions."""

    strides: Shape
    dilations: Shape
    padding: str
    pads: Pads
    data_format: str
    depthwise: bool = False

    def forward(self, xp: Namespace, x: Array, filters: Array) -> Any:
        require_rank(len(self.data_format), input=x, filter=filters)
        x = channels_last(xp, x, self.data_format)
        window, grouped, shape = self._plan(x.shape, filters.shape)
        if x.size == 0 or filters.size == 0 or 0 in shape:
            result = xp.zeros(shape, x.dtype)
        else:
            result = correlate(xp, widen(x), widen(filters).reshape(grouped), window)
        return in_format(xp, narrow(result, x.dtype), self.data_format)

    def backward_input(self, xp: Namespace, sizes: Array, filters: Array, grad: Array) -> Any:
        require_rank(4, filter=filters, out_backprop=grad)
        grad = channels_last(xp, grad, self.data_format)
        if sizes.shape == (2,) and not self.depthwise:
            shape = (grad.shape[0], *sizes_in("input_sizes", sizes, 2), filters.shape[2])
        else:
            shape = channels_last_order(sizes_in("input_sizes", sizes, 4), self.data_format)
        window, grouped, output_shape = self._plan(shape, filters.shape)
        require_shape(output_shape, out_backprop=grad)
        if grad.size == 0 or filters.size == 0 or 0 in shape:
            result = xp.zeros(shape, grad.dtype)
        else:
            result = input_gradient(xp, shape, widen(filters).reshape(grouped), widen(grad), window)
        return in_format(xp, narrow(result, grad.dtype), self.data_format)

    def backward_filter(self, xp: Namespace, x: Array, sizes: Array, grad: Array) -> Any:
        require_rank(4, input=x, out_backprop=grad)
        x, grad = (channels_last(xp, each, self.data_format) for each in (x, grad))
        shape = sizes_in("filter_sizes", sizes, 4)
        window, grouped, output_shape = self._plan(x.shape, shape)
        require_shape(output_shape, out_backprop=grad)
        if x.size == 0 or grad.size == 0 or 0 in shape:
            return xp.zeros(shape, x.dtype)
        result = filter_gradient(xp, widen(x), grouped, widen(grad), window)
        return narrow(result.reshape(shape), x.dtype)

    def _plan(self, input_shape: Shape, filter_shape: Shape) -> tuple[Window, Shape, Shape]:
        """The window, the filter's shape as that of a grouped convolution, and the output's."""
        channels, (*size, depth, outputs) = input_shape[-1], filter_shape
        if self.depthwise:
            if depth != channels:
                raise InvalidArgumentError(
                    f"the input has {channels} channels, but the filter is for {depth}"
                )
            depth, outputs = 1, depth * outputs
        elif depth == 0 or channels % depth:
            raise InvalidArgumentError(
                f"the input's {channels} channels must be a multiple of the filter's {depth}"
            )
        elif channels and outputs % (channels // depth):
            raise InvalidArgumentError(
                f"the filter's {outputs} outputs must be a multiple of "
                f"the {channels // depth} groups"
            )
        window = window_over(
            input_shape[1:-1], tuple(size), self.strides, self.dilations, self.padding, self.pads
        )
        return window, (*size, depth, outputs), (input_shape[0], *window.output, outputs)


def _spatial(name: str, values: Shape, data_format: str, refusal: type[Error]) -> Shape:
    batch, *space, channels = per_dimension(name, values, data_format)
    if (batch, channels) != (1, 1):
        raise refusal(f"{name!r} must be 1 for the batch and the channels, not {list(values)}")
    return tuple(space)


def _kernel_2d(
    method: Callable[..., Any],
    *,
    refusal: type[Error] = InvalidArgumentError,
    depthwise: bool = False,
) -> Kernel:
    @lru_cache(maxsize=256)
    def checked(
        strides: Shape, dilations: Shape, padding: str, explicit_paddings: Shape, data_format: str
    ) -> _Convolution:
        return _Convolution(
            _spatial("strides", strides, data_format, refusal),
            _spatial("dilations", dilations, data_format, refusal),
            padding,
            spatial_pads(padding, explicit_paddings, data_format),
            data_format,
            depthwise,
        )

    def run(
        xp: Namespace,
        *inputs: Array,
        strides: Shape,
        dilations: Shape,
        padding: str,
        explicit_paddings: Shape,
        data_format: str,
    ) -> Any:
        convolution = checked(strides, dilations, padding, explicit_paddings, data_format)
        return method(convolution, xp, *inputs)

    return run


# TensorFlow's kernels differ in the error for a stride over the batch or the channels.
add_kernels(
    {
        "Conv2D": _kernel_2d(_Convolution.forward, refusal=UnimplementedError),
        "Conv2DBackpropInput": _kernel_2d(_Convolution.backward_input, refusal=UnimplementedError),
        "Conv2DBackpropFilter": _kernel_2d(_Convolution.backward_filter),
        "DepthwiseConv2dNative": _kernel_2d(_Convolution.forward, depthwise=True),
        "DepthwiseConv2dNativeBackpropInput": _kernel_2d(
            _Convolution.backward_input, depthwise=True
        ),
        "DepthwiseConv2dNativeBackpropFilter": _kernel_2d(
            _Convolution.backward_filter, depthwise=True
        ),
    }
)


@kernel("Conv3D")
def conv_3d(
    xp: Namespace,
    x: Array,
    filters: Array,
    *,
    strides: Shape,
    dilations: Shape,
    padding: str,
    data_format: str,
) -> Any:
    strides = _spatial("strides", strides, data_format, InvalidArgumentError)
    dilations = _spatial("dilations", dilations, data_format, InvalidArgumentError)
    return _Convolution(strides, dilations, padding, (), data_format).forward(xp, x, filters)
