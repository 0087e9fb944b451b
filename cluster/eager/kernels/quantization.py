"""Fake quantization: floats rounded to the grid that an integer model would use.

TensorFlow's ops count steps differently, some by dividing and some by multiplying, and so round a
few values differently. Each is followed here. None is traced: XLA may reorder the arithmetic, which
moves a value by a whole step, and the derivative of rounding is not these ops' gradient.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import require_shape
from cluster.eager.kernels.numerics import in_float32, require_scalars
from cluster.eager.table import Namespace, kernel


class _Grid:
    """The levels from `low` to `high`, moved a little so that zero is one of them."""

    def __init__(self, low: Any, high: Any, num_bits: int, narrow_range: bool) -> None:
        if not 2 <= num_bits <= 16:
            raise InvalidArgumentError(f"num_bits must be from 2 to 16, not {num_bits}")
        first, last = np.float32(narrow_range), np.float32(2**num_bits - 1)
        self.step, self.per_unit = (high - low) / (last - first), (last - first) / (high - low)
        zero = np.clip(first - low / self.step, first, last).astype(np.float64)
        zero = np.floor(zero + 0.5).astype(np.float32)
        self.start, self.stop = (first - zero) * self.step, (last - zero) * self.step
        self.is_unset = (low == 0) & (high == 0)  # as a range's variables are before training

    def round(self, x: Array, *, by_dividing: bool = False) -> Any:
        shifted = np.maximum(np.minimum(x, self.stop), self.start) - self.start
        steps = shifted / self.step if by_dividing else shifted * self.per_unit
        rounded = np.floor(steps - np.floor(-self.start * self.per_unit + 0.5) + 0.5) * self.step
        return np.where(self.is_unset, 0, rounded) if self.is_unset.any() else rounded

    def gradients(self, grad: Array, x: Array) -> tuple[Any, Any, Any]:
        """Straight through inside the range. Outside, the gradient goes to the nearer end."""
        require_shape(x.shape, gradients=grad)
        inside = self.is_unset | (x >= self.start) & (x <= self.stop)
        axes = tuple(range(x.ndim - self.step.ndim))
        below, above = (
            np.where(self.is_unset, 0, (grad * outside).sum(axes, np.float64)).astype(grad.dtype)
            for outside in (x < self.start, x > self.stop)
        )
        return grad * inside, below, above


def _fixed_grid(low: float, high: float, num_bits: int, narrow_range: bool) -> _Grid:
    if not low < high:
        raise InvalidArgumentError(f"min, {low}, must be below max, {high}")
    return _Grid(np.float32(low), np.float32(high), num_bits, narrow_range)


def _require_channel_ranges(x: Array, low: Array, high: Array) -> None:
    if x.ndim == 0:
        raise InvalidArgumentError("the input must have at least one dimension")
    require_shape(x.shape[-1:], min=low, max=high)


@kernel("FakeQuantWithMinMaxArgs", host_only=True)
def fake_quant_args(
    xp: Namespace, x: Array, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Any:
    return _fixed_grid(min, max, num_bits, narrow_range).round(x)


@kernel("FakeQuantWithMinMaxArgsGradient", host_only=True)
def fake_quant_args_grad(
    xp: Namespace, *inputs: Array, min: float, max: float, num_bits: int, narrow_range: bool
) -> Any:
    return _fixed_grid(min, max, num_bits, narrow_range).gradients(*inputs)[0]


@kernel("FakeQuantWithMinMaxVars", host_only=True)
def fake_quant_vars(
    xp: Namespace, x: Array, low: Array, high: Array, *, num_bits: int, narrow_range: bool
) -> Any:
    require_scalars(min=low, max=high)
    return _Grid(low, high, num_bits, narrow_range).round(x, by_dividing=True)


@kernel("FakeQuantWithMinMaxVarsGradient", host_only=True)
def fake_quant_vars_grad(xp: Namespace, *inputs: Array, num_bits: int, narrow_range: bool) -> Any:
    grad, x, low, high = inputs
    require_scalars(min=low, max=high)
    return _Grid(low, high, num_bits, narrow_range).gradients(grad, x)


@kernel("FakeQuantWithMinMaxVarsPerChannel", host_only=True)
def fake_quant_channels(
    xp: Namespace, x: Array, low: Array, high: Array, *, num_bits: int, narrow_range: bool
) -> Any:
    _require_channel_ranges(x, low, high)
    return _Grid(low, high, num_bits, narrow_range).round(x)


@kernel("FakeQuantWithMinMaxVarsPerChannelGradient", host_only=True)
def fake_quant_channels_grad(
    xp: Namespace, *inputs: Array, num_bits: int, narrow_range: bool
) -> Any:
    grad, x, low, high = inputs
    _require_channel_ranges(x, low, high)
    return _Grid(low, high, num_bits, narrow_range).gradients(grad, x)


_ROUND_MODES: dict[str, Callable[[Array], Any]] = {
    "HALF_TO_EVEN": np.rint,
    "HALF_UP": lambda x: np.floor(x + 0.5),
}


def _other_axes(x: Array, axis: int) -> tuple[int, ...]:
    """The axes that share a range: all but `axis`, where -1 stands for none."""
    if not -1 <= axis < x.ndim:
        raise InvalidArgumentError(
            f"'axis' must be -1, for one range, or a dimension below {x.ndim}, not {axis}"
        )
    return tuple(each for each in range(x.ndim) if each != axis)


def _given_range(x: Array, low: Array, high: Array, axis: int) -> tuple[Array, Array]:
    axes = _other_axes(x, axis)
    require_shape(() if axis == -1 else (x.shape[axis],), input_min=low, input_max=high)
    return np.expand_dims(low, axes), np.expand_dims(high, axes)


def _integer_range(num_bits: int, signed: bool, narrow_range: bool) -> tuple[int, int]:
    if not 0 < num_bits < 63 - signed:
        raise InvalidArgumentError(f"num_bits must be from 1 to {62 - signed}, not {num_bits}")
    if num_bits == 1 and signed and narrow_range:
        raise InvalidArgumentError("one signed bit with 'narrow_range' holds only 0: use more bits")
    count = 1 << (num_bits - signed)
    return (narrow_range - count if signed else 0), count - 1


@kernel("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4", host_only=True)
@in_float32
def quantize_and_dequantize(
    xp: Namespace,
    x: Array,
    low: Array,
    high: Array,
    *,
    signed_input: bool,
    num_bits: int,
    range_given: bool,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Any:
    """Scales without an offset, by the most that keeps both ends of the range in the integers."""
    first, last = _integer_range(num_bits, signed_input, narrow_range)
    if range_given:
        low, high = _given_range(x, low, high, axis)
        if not (low <= high).all():
            raise InvalidArgumentError(f"input_min, {low.ravel()}, exceeds max, {high.ravel()}")
    else:
        low = np.fmin.reduce(x, _other_axes(x, axis), keepdims=True, initial=np.inf)
        high = np.fmax.reduce(x, _other_axes(x, axis), keepdims=True, initial=-np.inf)
    low_scale, high_scale = (
        np.where(level * end > 0, level / end, np.finfo(x.dtype).max)
        for level, end in ((first, low), (last, high))
    )
    low_binds = low_scale < high_scale
    step = np.where(low_binds, low / first, high / last)
    if range_given:
        start = np.where(low_binds, low, first * step)
        stop = np.where(low_binds, last * step, high)
        x = np.maximum(np.minimum(x, stop), start)
    return _ROUND_MODES[round_mode](x * np.where(low_binds, low_scale, high_scale)) * step


@kernel("QuantizeAndDequantizeV3", host_only=True)
def quantize_and_dequantize_v3(
    xp: Namespace,
    *inputs: Array,
    signed_input: bool,
    range_given: bool,
    narrow_range: bool,
    axis: int,
) -> Any:
    require_scalars(num_bits=inputs[3])
    return quantize_and_dequantize(
        xp,
        *inputs[:3],
        signed_input=signed_input,
        num_bits=int(inputs[3]),
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )


@kernel("QuantizeAndDequantize", host_only=True)
def quantize_and_dequantize_v1(
    xp: Namespace,
    x: Array,
    *,
    signed_input: bool,
    num_bits: int,
    range_given: bool,
    input_min: float,
    input_max: float,
) -> Any:
    low, high = np.array(input_min, x.dtype), np.array(input_max, x.dtype)
    return quantize_and_dequantize(
        xp, x, low, high, signed_input=signed_input, num_bits=num_bits, range_given=range_given
    )


@kernel("QuantizeAndDequantizeV4Grad", host_only=True)
def quantize_and_dequantize_grad(
    xp: Namespace, grad: Array, x: Array, low: Array, high: Array, *, axis: int
) -> tuple[Any, Any, Any]:
    require_shape(x.shape, gradients=grad)
    start, stop = _given_range(x, low, high, axis)
    inside = (x >= start) & (x <= stop)
    return grad * inside.astype(grad.dtype), np.zeros_like(low), np.zeros_like(high)
