"""Comparisons, logic and selection."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.numerics import require_same_shape
from cluster.eager.table import Namespace, Ufunc, add_kernels, kernel

_MASK_FROM = 2048  # elements

add_kernels(
    {
        "Greater": Ufunc("greater"),
        "GreaterEqual": Ufunc("greater_equal"),
        "Less": Ufunc("less"),
        "LessEqual": Ufunc("less_equal"),
        "LogicalAnd": Ufunc("logical_and"),
        "LogicalOr": Ufunc("logical_or"),
    }
)


def _can_broadcast(x: Array, y: Array) -> bool:
    pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    return all(a == b or 1 in (a, b) for a, b in pairs)


@kernel("Equal")
def equal(xp: Namespace, x: Array, y: Array, *, incompatible_shape_error: bool) -> Any:
    return xp.equal(x, y) if incompatible_shape_error or _can_broadcast(x, y) else xp.asarray(False)


@kernel("NotEqual")
def not_equal(xp: Namespace, x: Array, y: Array, *, incompatible_shape_error: bool) -> Any:
    return xp.logical_not(equal(xp, x, y, incompatible_shape_error=incompatible_shape_error))


@kernel("SelectV2")
def select_broadcasting(xp: Namespace, condition: Array, x: Array, y: Array) -> Any:
    if xp is not np or x.size < _MASK_FROM or x.dtype != np.float32:
        return xp.where(condition, x, y)
    if not all(each.shape == x.shape and each.flags.c_contiguous for each in (condition, x, y)):
        return np.where(condition, x, y)
    # np.where branches on each element, which is ten times as slow on a mask such as PReLU's.
    bits = x.view(np.uint32) ^ y.view(np.uint32)
    bits *= condition
    bits ^= y.view(np.uint32)
    return bits.view(np.float32)


@kernel("Select")
def select(xp: Namespace, condition: Array, x: Array, y: Array) -> Any:
    require_same_shape(x, y)
    if condition.shape not in ((), x.shape, x.shape[:1]):
        raise InvalidArgumentError(
            f"the condition must be a scalar, have shape {x.shape}, or have one entry for each row"
        )
    aligned = condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim))
    return select_broadcasting(xp, aligned, x, y)


@kernel("NoOp")
def no_op(xp: Namespace) -> None:
    return None


@kernel("Assert", host_only=True)
def assert_true(xp: Namespace, condition: Array, data: list[Any], *, summarize: int) -> None:
    if condition.ndim:
        raise InvalidArgumentError(
            f"the condition must be a scalar, not of shape {condition.shape}"
        )
    if not condition:
        shown = " ".join(f"[{_summary(np.asarray(each), summarize)}]" for each in data)
        raise InvalidArgumentError(f"assertion failed: {shown}")


def _summary(array: Array, limit: int) -> str:
    items = array.flat[: limit if limit >= 0 else None]
    words = (x.decode(errors="backslashreplace") if type(x) is bytes else str(x) for x in items)
    return " ".join(words) + ("..." if len(items) < array.size else "")
