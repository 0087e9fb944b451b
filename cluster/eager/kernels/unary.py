"""Functions of one tensor, element by element, and the ops that give their gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.eager.kernels.elementwise import divide
from cluster.eager.kernels.numerics import (
    in_float32,
    is_integer,
    require_same_shape,
    zero_where_zero,
)
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel

_ONE = np.ones((), np.float32)  # converting a Python number costs NumPy more than a small sum
_IN_OWN_DTYPE = {
    "Abs": "abs",
    "Ceil": "ceil",
    "Floor": "floor",
    "Invert": "invert",
    "IsFinite": "isfinite",
    "IsInf": "isinf",
    "IsNan": "isnan",
    "LogicalNot": "logical_not",
    "Neg": "negative",
    "Rint": "rint",
    "Square": "square",
}
_WIDENED = {
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "Cos": "cos",
    "Cosh": "cosh",
    "Exp": "exp",
    "Expm1": "expm1",
    "Log": "log",
    "Log1p": "log1p",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}


def _named(function: str) -> Kernel:
    return lambda xp, x: getattr(xp, function)(x)


add_kernels({op: _named(function) for op, function in _IN_OWN_DTYPE.items()})
add_kernels({op: in_float32(_named(function)) for op, function in _WIDENED.items()})
add_kernels(
    {
        # NumPy would count the bits of a negative number's magnitude.
        "PopulationCount": lambda xp, x: xp.bitwise_count(x.astype(f"u{x.dtype.itemsize}")),
        "Round": lambda xp, x: x if is_integer(x) else xp.rint(x),
        "Rsqrt": in_float32(lambda xp, x: 1 / xp.sqrt(x)),
    }
)


@kernel("Inv", "Reciprocal")
@in_float32
def reciprocal(xp: Namespace, x: Array) -> Any:
    if is_integer(x):  # NumPy makes up a number for zero
        return divide(xp, xp.ones_like(x), x)
    return xp.reciprocal(x).astype(x.dtype, copy=False)


@kernel("Sigmoid")
@in_float32
def sigmoid(xp: Namespace, x: Array) -> Any:
    one = _ONE if xp is np else 1
    return one / (one + xp.exp(-x))


def _gradient(formula: Callable[[Array, Array], Array]) -> Kernel:
    """A kernel from a formula in the function's output and the gradient that came in."""

    @in_float32
    def gradient(xp: Namespace, y: Array, dy: Array) -> Any:
        require_same_shape(y, dy)
        return formula(y, dy)

    return gradient


def _gradient_with_pole(formula: Callable[[Array, Array], Array]) -> Kernel:
    """The same, but a zero gradient stays zero where the derivative is infinite."""
    plain = _gradient(formula)

    def gradient(xp: Namespace, y: Array, dy: Array) -> Any:
        return zero_where_zero(xp, dy, plain(xp, xp.conj(y) if y.dtype.kind == "c" else y, dy))

    return gradient


add_kernels(
    {
        "InvGrad": _gradient_with_pole(lambda y, dy: -y * y * dy),
        "ReciprocalGrad": _gradient_with_pole(lambda y, dy: -y * y * dy),
        "RsqrtGrad": _gradient_with_pole(lambda y, dy: -0.5 * (dy * y) * (y * y)),
        "SqrtGrad": _gradient_with_pole(lambda y, dy: 0.5 * dy / y),
        "SigmoidGrad": _gradient(lambda y, dy: dy * y * (1 - y)),
        "TanhGrad": _gradient(lambda y, dy: dy * (1 - y * y)),
    }
)
