"""Arithmetic on several tensors, element by element, with broadcasting."""

from functools import reduce
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import Error, InternalError, InvalidArgumentError
from cluster.eager.kernels import variants
from cluster.eager.kernels.numerics import (
    divide_toward_zero,
    in_float32,
    is_integer,
    require_same_shape,
    widen,
    zero_where_zero,
)
from cluster.eager.table import Namespace, Ufunc, add_kernels, kernel


def _check_divisor(
    xp: Namespace, x: Array, y: Array, error: type[Error] = InvalidArgumentError
) -> None:
    if xp is np and is_integer(y) and x.size and not y.all():
        np.broadcast_shapes(x.shape, y.shape)  # a mismatch of shapes is reported first
        raise error("integer division by zero")


@kernel("Div", "RealDiv")
def divide(xp: Namespace, x: Array, y: Array) -> Any:
    if not is_integer(x):
        return xp.divide(x, y)
    _check_divisor(xp, x, y)
    return divide_toward_zero(xp, x, y)


def _real_quotient(xp: Namespace, x: Array, y: Array) -> Any:
    if x.dtype.kind == "c":
        raise InvalidArgumentError("a complex quotient cannot be rounded: use RealDiv")
    return xp.divide(x, y)


@kernel("TruncateDiv")
def truncate_divide(xp: Namespace, x: Array, y: Array) -> Any:
    _check_divisor(xp, x, y, InternalError)  # TensorFlow's class, for the Truncate ops alone
    return divide_toward_zero(xp, x, y) if is_integer(x) else xp.trunc(_real_quotient(xp, x, y))


@kernel("FloorDiv")
def floor_divide(xp: Namespace, x: Array, y: Array) -> Any:
    _check_divisor(xp, x, y)
    # Unlike NumPy, TensorFlow floors the rounded quotient: 1 // 0.1 is 10.
    return xp.floor_divide(x, y) if is_integer(x) else xp.floor(_real_quotient(xp, x, y))


@kernel("TruncateMod")
def truncate_mod(xp: Namespace, x: Array, y: Array) -> Any:
    _check_divisor(xp, x, y, InternalError)
    return xp.fmod(x, y)


@kernel("Mod")
def mod(xp: Namespace, x: Array, y: Array) -> Any:
    _check_divisor(xp, x, y)
    return xp.fmod(x, y)


@kernel("FloorMod")
@in_float32
def floor_mod(xp: Namespace, x: Array, y: Array) -> Any:
    if is_integer(x):
        _check_divisor(xp, x, y)
        return xp.remainder(x, y)
    rest = xp.fmod(x, y)  # a zero keeps the sign of x, where NumPy's remainder takes that of y
    return xp.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@kernel("Pow")
@in_float32
def power(xp: Namespace, x: Array, y: Array) -> Any:
    if xp is np:
        if is_integer(y) and x.size and (y < 0).any():
            raise InvalidArgumentError("integers cannot be raised to negative powers")
        if y.ndim == 0 and y == 2:
            return np.square(x)
        if y.ndim == 0 and y == 3 and x.dtype == np.float32:  # as in GELU
            cube = np.square(x, dtype=np.float64)
            cube *= x
            return cube.astype(np.float32)
    return xp.power(x, y)


def _places(xp: Namespace, y: Array) -> Any:
    """TensorFlow clamps a shift to the width of the dtype."""
    return xp.clip(y, 0, 8 * y.dtype.itemsize - 1)


add_kernels(
    {
        "BitwiseAnd": Ufunc("bitwise_and"),
        "BitwiseOr": Ufunc("bitwise_or"),
        "BitwiseXor": Ufunc("bitwise_xor"),
        "LeftShift": lambda xp, x, y: xp.left_shift(x, _places(xp, y)),
        "RightShift": lambda xp, x, y: xp.right_shift(x, _places(xp, y)),
        "NextAfter": Ufunc("nextafter"),
        "Xlog1py": in_float32(lambda xp, x, y: zero_where_zero(xp, x, x * xp.log1p(y))),
        "Xdivy": in_float32(lambda xp, x, y: zero_where_zero(xp, x, x / y)),
        "Xlogy": in_float32(lambda xp, x, y: zero_where_zero(xp, x, x * xp.log(y))),
    }
)


@kernel("SquaredDifference")
def squared_difference(xp: Namespace, x: Array, y: Array) -> Any:
    difference = xp.subtract(x, y)
    return xp.multiply(difference, xp.conj(difference) if x.dtype.kind == "c" else difference)


@kernel("ApproximateEqual")
def approximate_equal(xp: Namespace, x: Array, y: Array, *, tolerance: float) -> Any:
    require_same_shape(x, y)
    return xp.abs(x - y) <= np.array(tolerance).astype(x.real.dtype)


@kernel("AddN")
def add_n(xp: Namespace, inputs: list[Array]) -> Any:
    if isinstance(inputs[0], variants.Variant):
        return reduce(variants.add, inputs)
    require_same_shape(*inputs)
    return reduce(xp.add, map(widen, inputs)).astype(inputs[0].dtype, copy=False)


@kernel("ClipByValue")
def clip_by_value(xp: Namespace, x: Array, low: Array, high: Array) -> Any:
    for bound in (low, high):
        if bound.ndim and bound.shape != x.shape:
            raise InvalidArgumentError(f"each bound must be a scalar or have shape {x.shape}")
    if not is_integer(x):  # a NaN bound is no bound
        low, high = xp.fmax(low, x.dtype.type(-np.inf)), xp.fmin(high, x.dtype.type(np.inf))
    return xp.maximum(xp.minimum(x, high), low)


add_kernels(
    {
        "Add": Ufunc("add"),
        "AddV2": Ufunc("add"),
        "Sub": Ufunc("subtract"),
        "Mul": Ufunc("multiply"),
        "Maximum": Ufunc("maximum"),
        "Minimum": Ufunc("minimum"),
        "Atan2": in_float32(lambda xp, y, x: xp.arctan2(y, x)),
        "DivNoNan": lambda xp, x, y: zero_where_zero(xp, y, xp.divide(x, y)),
        "MulNoNan": lambda xp, x, y: zero_where_zero(xp, y, xp.multiply(x, y)),
    }
)
