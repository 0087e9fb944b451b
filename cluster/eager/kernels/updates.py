"""Updates to variables, as pure functions from their old values and the op's inputs to new values.

Each returns a tuple with a value for each variable, so any kind of variable can use it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.numerics import (
    combine_rows,
    divide_toward_zero,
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


def scatter(
    combine: np.ufunc | None, xp: Namespace, var: Array, indices: Array, updates: Array
) -> Values:
    """Needs NumPy. Without `combine`, the last update of a row replaces it."""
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
    ids = indices.reshape(-1)
    if combine is None:
        result[ids] = rows
    elif combine is np.divide and is_integer(var):
        if not updates.all():
            raise InvalidArgumentError("an integer cannot be divided by zero")
        for at, row in zip(ids.tolist(), rows, strict=True):
            result[at] = divide_toward_zero(np, result[at], row)
    else:
        combine_rows(combine, result, ids, rows)
    return (result,)


# By the name of the op on a ref variable.
SCATTERS: dict[str, Callable[..., Values]] = {
    "ScatterAdd": partial(scatter, np.add),
    "ScatterDiv": partial(scatter, np.divide),
    "ScatterMax": partial(scatter, np.maximum),
    "ScatterMin": partial(scatter, np.minimum),
    "ScatterMul": partial(scatter, np.multiply),
    "ScatterSub": partial(scatter, np.subtract),
    "ScatterUpdate": partial(scatter, None),
}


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


def keras_momentum(xp: Namespace, *inputs: Array, use_nesterov: bool) -> Values:
    var, accum, lr, grad, momentum = inputs
    _require_floats(var)
    require_scalars(lr=lr, momentum=momentum)
    require_same_shape(var, accum, grad)
    accum = accum * momentum - grad * lr
    return var + (accum * momentum - grad * lr if use_nesterov else accum), accum


def adagrad(xp: Namespace, *inputs: Array, update_slots: bool) -> Values:
    """Takes the inputs of ApplyAdagrad, or those of ApplyAdagradV2, which add an epsilon."""
    var, accum, lr, *extra, grad = inputs
    epsilon = extra[0] if extra else xp.zeros_like(lr)
    _require_floats(var)
    require_scalars(lr=lr, epsilon=epsilon)
    require_same_shape(var, accum, grad)
    if update_slots:
        accum = accum + grad * grad
    return var - grad * lr / (xp.sqrt(accum) + epsilon), accum


def rms_prop(xp: Namespace, *inputs: Array) -> Values:
    var, ms, mom, lr, rho, momentum, epsilon, grad = inputs
    _require_floats(var)
    require_scalars(lr=lr, rho=rho, momentum=momentum, epsilon=epsilon)
    require_same_shape(var, ms, mom, grad)
    ms = ms + (grad * grad - ms) * (1 - rho)
    mom = mom * momentum + grad * lr / xp.sqrt(ms + epsilon)
    return var - mom, ms, mom


def adadelta(xp: Namespace, *inputs: Array) -> Values:
    var, accum, accum_update, lr, rho, epsilon, grad = inputs
    _require_floats(var)
    require_scalars(lr=lr, rho=rho, epsilon=epsilon)
    require_same_shape(var, accum, accum_update, grad)
    accum = accum * rho + grad * grad * (1 - rho)
    step = xp.sqrt(accum_update + epsilon) / xp.sqrt(accum + epsilon) * grad
    return var - step * lr, accum, accum_update * rho + step * step * (1 - rho)
