"""Updates to variables, as pure functions from their old values and the op's inputs to new values.

Each returns a tuple with a value for each variable, so any kind of variable can use it.
"""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.numerics import (
    combine_rows,
    is_integer,
    require_same_shape,
    require_scalars,
    widen,
)
from cluster.eager.table import Namespace

Values = tuple[Any, ...]


def add(xp: Namespace, var: Array, delta: Array) -> Values:
    require_same_shape(var, delta)
    return (xp.add(var, delta),)


def subtract(xp: Namespace, var: Array, delta: Array) -> Values:
    require_same_shape(var, delta)
    return (xp.subtract(var, delta),)


def check_indices(indices: Array, size: int) -> None:
    if indices.size and (indices.min() < 0 or indices.max() >= size):
        bad = indices[(indices < 0) | (indices >= size)][0]
        raise InvalidArgumentError(f"index {bad} is not in [0, {size})")


def scatter_add(xp: Namespace, var: Array, indices: Array, updates: Array) -> Values:
    """Needs NumPy."""
    if var.ndim == 0:
        raise InvalidArgumentError("a scalar variable has no rows to update")
    shape = indices.shape + var.shape[1:]
    if updates.shape not in ((), shape):
        raise InvalidArgumentError(
            f"the updates must be a scalar or have shape {shape}, not {updates.shape}"
        )
    check_indices(indices, len(var))
    result = var.copy()
    rows = np.broadcast_to(updates, shape).reshape(indices.size, *var.shape[1:])
    combine_rows(np.add, result, indices.reshape(-1), rows)
    return (result,)


def _require_floats(var: Array) -> None:
    if is_integer(var):
        raise InvalidArgumentError(f"an optimizer cannot train {var.dtype}: use a float variable")


def gradient_descent(xp: Namespace, var: Array, alpha: Array, delta: Array) -> Values:
    _require_floats(var)
    require_scalars(alpha=alpha)
    require_same_shape(var, delta)
    return (var - delta * alpha,)


def momentum(
    xp: Namespace,
    var: Array,
    accum: Array,
    lr: Array,
    grad: Array,
    momentum: Array,
    *,
    use_nesterov: bool,
) -> Values:
    _require_floats(var)
    require_scalars(lr=lr, momentum=momentum)
    require_same_shape(var, accum, grad)
    accum = accum * momentum + grad
    return var - (grad * lr + accum * momentum * lr if use_nesterov else accum * lr), accum


def adam(xp: Namespace, *inputs: Array, use_nesterov: bool) -> Values:
    """Takes ApplyAdam's inputs in order."""
    var, m, v, beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad = map(widen, inputs)
    _require_floats(var)
    require_scalars(beta1_power=beta1_power, beta2_power=beta2_power, lr=lr)
    require_scalars(beta1=beta1, beta2=beta2, epsilon=epsilon)
    require_same_shape(var, m, v, grad)
    alpha = lr * xp.sqrt(1 - beta2_power) / (1 - beta1_power)
    m = m + (grad - m) * (1 - beta1)
    v = v + (grad * grad - v) * (1 - beta2)
    direction = grad * (1 - beta1) + beta1 * m if use_nesterov else m
    var = var - direction * alpha / (xp.sqrt(v) + epsilon)
    return tuple(each.astype(inputs[0].dtype, copy=False) for each in (var, m, v))
