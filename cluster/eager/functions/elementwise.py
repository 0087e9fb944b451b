"""Functions of each element, with NumPy's broadcasting."""

from typing import Any

from cluster.core.dtypes import as_dtype
from cluster.eager.functions.arguments import (
    Operand,
    floats,
    is_float,
    is_integer,
    run,
    tensor,
    tensors,
)
from cluster.eager.tensor import Tensor


def add(x: Operand, y: Operand) -> Tensor:
    return run("AddV2", x, y)


def subtract(x: Operand, y: Operand) -> Tensor:
    return run("Sub", x, y)


def multiply(x: Operand, y: Operand) -> Tensor:
    return run("Mul", x, y)


def mod(x: Operand, y: Operand) -> Tensor:
    return run("FloorMod", x, y)


def maximum(x: Operand, y: Operand) -> Tensor:
    return run("Maximum", x, y)


def minimum(x: Operand, y: Operand) -> Tensor:
    return run("Minimum", x, y)


def equal(x: Operand, y: Operand) -> Tensor:
    return run("Equal", x, y)


def not_equal(x: Operand, y: Operand) -> Tensor:
    return run("NotEqual", x, y)


def less(x: Operand, y: Operand) -> Tensor:
    return run("Less", x, y)


def less_equal(x: Operand, y: Operand) -> Tensor:
    return run("LessEqual", x, y)


def greater(x: Operand, y: Operand) -> Tensor:
    return run("Greater", x, y)


def greater_equal(x: Operand, y: Operand) -> Tensor:
    return run("GreaterEqual", x, y)


def logical_and(x: Operand, y: Operand) -> Tensor:
    return run("LogicalAnd", x, y)


def logical_or(x: Operand, y: Operand) -> Tensor:
    return run("LogicalOr", x, y)


def logical_not(x: Tensor) -> Tensor:
    return run("LogicalNot", x)


def negative(x: Tensor) -> Tensor:
    return run("Neg", x)


def abs(x: Tensor) -> Tensor:
    return run("Abs", x)


def sign(x: Tensor) -> Tensor:
    return run("Sign", x)


def square(x: Tensor) -> Tensor:
    return run("Square", x)


def sqrt(x: Tensor) -> Tensor:
    return run("Sqrt", x)


def rsqrt(x: Tensor) -> Tensor:
    return run("Rsqrt", x)


def exp(x: Tensor) -> Tensor:
    return run("Exp", x)


def expm1(x: Tensor) -> Tensor:
    return run("Expm1", x)


def log(x: Tensor) -> Tensor:
    return run("Log", x)


def log1p(x: Tensor) -> Tensor:
    return run("Log1p", x)


def sin(x: Tensor) -> Tensor:
    return run("Sin", x)


def cos(x: Tensor) -> Tensor:
    return run("Cos", x)


def tanh(x: Tensor) -> Tensor:
    return run("Tanh", x)


def erf(x: Tensor) -> Tensor:
    return run("Erf", x)


def stop_gradient(x: Tensor) -> Tensor:
    return run("StopGradient", x)


def zeros_like(x: Tensor) -> Tensor:
    return run("ZerosLike", x)


def ones_like(x: Tensor) -> Tensor:
    return run("OnesLike", x)


def logical_xor(x: Operand, y: Operand) -> Tensor:
    return logical_and(logical_or(x, y), not_equal(x, y))


def divide(x: Operand, y: Operand) -> Tensor:
    floats("divide", y if type(y) is Tensor else x)
    return run("RealDiv", x, y)


def floor_divide(x: Operand, y: Operand) -> Tensor:
    x, y = tensors(x, y)
    rough = run("FloorDiv", x, y)
    if not is_float(rough.dtype):
        return rough
    # FloorDiv rounds the quotient first: for 1 // 0.1 it gives 10, which disagrees with mod.
    exact = round((x - mod(x, y)) / y)
    return where(isfinite(exact), exact, rough)


def power(x: Operand, y: Operand) -> Tensor:
    if type(y) in (int, float) and y == 2:
        return run("Square", x)
    return run("Pow", x, y)


def reciprocal(x: Tensor) -> Tensor:
    return run("Reciprocal", floats("reciprocal", x))


def floor(x: Tensor) -> Tensor:
    return x if is_integer(tensor(x).dtype) else run("Floor", x)


def ceil(x: Tensor) -> Tensor:
    return x if is_integer(tensor(x).dtype) else run("Ceil", x)


def round(x: Tensor) -> Tensor:
    """Halves go to the even neighbour."""
    return x if is_integer(tensor(x).dtype) else run("Round", x)


def isnan(x: Tensor) -> Tensor:
    return not_equal(x, x) if is_integer(tensor(x).dtype) else run("IsNan", x)


def isinf(x: Tensor) -> Tensor:
    return not_equal(x, x) if is_integer(tensor(x).dtype) else run("IsInf", x)


def isfinite(x: Tensor) -> Tensor:
    return equal(x, x) if is_integer(tensor(x).dtype) else run("IsFinite", x)


def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = tensor(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    return run("SelectV2", condition, x, y)


def astype(x: Tensor, dtype: Any) -> Tensor:
    wanted = as_dtype(dtype)
    return x if tensor(x).dtype == wanted else run("Cast", x, DstT=wanted)
