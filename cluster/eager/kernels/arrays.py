"""Ops that make values or pass them on."""

import math
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, DType, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels import variants
from cluster.eager.kernels._indexing import (
    read_int,
    read_ints,
    read_shape,
    require_rank,
    require_scalar,
    zeros,
)
from cluster.eager.table import Namespace, kernel


@kernel("Identity", "IdentityN", "PreventGradient", "Snapshot", "StopGradient")
def identity(xp: Namespace, value: Any) -> Any:
    return value


@kernel("Const")
def const(xp: Namespace, *, value: Array, dtype: DType) -> Any:
    if value.dtype != dtype:
        raise InvalidArgumentError(
            f"the value is {name_of(value.dtype)}, but attribute 'dtype' says {name_of(dtype)}"
        )
    return xp.asarray(value)


@kernel("ZerosLike")
def zeros_like(xp: Namespace, x: Array) -> Any:
    return variants.zeros_like(x) if xp is np else zeros(xp, x.shape, x.dtype)


@kernel("OnesLike")
def ones_like(xp: Namespace, x: Array) -> Any:
    return xp.ones(x.shape, x.dtype)


@kernel("Fill")
def fill(xp: Namespace, dims: Array, value: Array) -> Any:
    require_scalar(value, "value", or_vector=True)
    return xp.full(read_shape(dims, "dims", or_scalar=True), value.reshape(()), value.dtype)


@kernel("Range", host_only=True)
def range_(xp: Namespace, start: Array, limit: Array, delta: Array) -> Any:
    for name, value in (("start", start), ("limit", limit), ("delta", delta)):
        require_scalar(value, name, or_vector=True)
    start, limit, delta = start.reshape(()), limit.reshape(()), delta.reshape(())
    if delta == 0 or not (start <= limit if delta > 0 else start >= limit):
        raise InvalidArgumentError(f"steps of {delta} do not lead from {start} to {limit}")
    if start.dtype.kind in "iu":
        count = -((int(start) - int(limit)) // int(delta))
    else:
        steps = float(abs((limit - start) / delta))
        if not math.isfinite(steps):
            raise InvalidArgumentError(f"steps of {delta} from {start} to {limit} are too many")
        count = math.ceil(steps)
    return start + np.arange(count).astype(start.dtype, copy=False) * delta


@kernel("OneHot")
def one_hot(
    xp: Namespace, indices: Array, depth: Array, on_value: Array, off_value: Array, *, axis: int
) -> Any:
    if not -1 <= axis <= indices.ndim:
        raise InvalidArgumentError(f"axis {axis} must be -1 or in [0, {indices.ndim}]")
    require_scalar(on_value, "on_value")
    require_scalar(off_value, "off_value")
    classes = read_int(depth, "depth")
    if classes < 0:
        raise InvalidArgumentError(f"'depth' cannot be negative, but is {classes}")
    axis %= indices.ndim + 1
    labels = xp.arange(classes).reshape(classes, *[1] * (indices.ndim - axis))
    return xp.where(xp.expand_dims(indices, axis) == labels, on_value, off_value)


@kernel("Bitcast")
def bitcast(xp: Namespace, value: Array, *, type: np.dtype[Any]) -> Any:
    old, new = value.dtype.itemsize, type.itemsize
    if old == new:
        return value.view(type)
    if old > new:
        shape = (*value.shape, old // new)
    elif value.shape[-1:] == (new // old,):
        shape = value.shape[:-1]
    else:
        raise InvalidArgumentError(
            f"to read {value.dtype} as {type}, the last dimension must have size {new // old}"
        )
    return value.ravel().view(type).reshape(shape)


@kernel("CheckNumerics", host_only=True)
def check_numerics(xp: Namespace, tensor: Array, *, message: str) -> Any:
    if np.isfinite(tensor).all():
        return tensor
    found = [name for name, test in (("Inf", np.isinf), ("NaN", np.isnan)) if test(tensor).any()]
    raise InvalidArgumentError(f"{message} : Tensor had {' and '.join(found)} values")


@kernel("LinSpace", host_only=True)
def lin_space(xp: Namespace, start: Array, stop: Array, num: Array) -> Any:
    require_scalar(start, "start")
    require_scalar(stop, "stop")
    if (count := read_int(num, "num")) < 1:
        raise InvalidArgumentError(f"'num' must be positive, but is {count}")
    step = (stop - start) / start.dtype.type(count - 1)
    values = start + step * np.arange(count).astype(start.dtype)
    values[-1], values[0] = stop, start
    return values


@kernel("Roll", host_only=True)
def roll(xp: Namespace, x: Array, shift: Array, axis: Array) -> Any:
    if not x.ndim or shift.shape != axis.shape:
        raise InvalidArgumentError("a scalar cannot be rolled, and each shift needs one axis")
    shifts, axes = read_ints(shift, "shift", or_scalar=True), axis.reshape(-1).tolist()
    return np.roll(x, shifts, axes)


@kernel("MatrixDiag", host_only=True)
def matrix_diag(xp: Namespace, diagonal: Array) -> Any:
    require_rank(diagonal, "diagonal", 1)
    at = np.arange(diagonal.shape[-1])
    result = zeros(np, (*diagonal.shape, len(at)), diagonal.dtype)
    result[..., at, at] = diagonal
    return result
