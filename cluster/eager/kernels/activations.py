"""Rectifiers and their smooth relatives, with the ops that give their gradients."""

from typing import Any

from cluster.core.dtypes import Array
from cluster.eager.kernels.numerics import in_float32, require_same_shape
from cluster.eager.table import Namespace, add_kernels, kernel

_SELU_SCALE = 1.0507009873554805
_SELU_SCALE_ALPHA = 1.7580993408473768


@kernel("Relu")
def relu(xp: Namespace, x: Array) -> Any:
    return xp.maximum(x, x.dtype.type(0))


@kernel("LeakyRelu")
def leaky_relu(xp: Namespace, x: Array, *, alpha: float) -> Any:
    return xp.where(x > 0, x, x * x.dtype.type(alpha))


@kernel("Softplus")
@in_float32
def softplus(xp: Namespace, x: Array) -> Any:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


add_kernels(
    {
        "Relu6": lambda xp, x: xp.minimum(relu(xp, x), x.dtype.type(6)),
        "Elu": in_float32(lambda xp, x: xp.where(x < 0, xp.exp(x) - 1, x)),
        "Selu": in_float32(
            lambda xp, x: xp.where(x < 0, _SELU_SCALE_ALPHA * (xp.exp(x) - 1), _SELU_SCALE * x)
        ),
        "Softsign": in_float32(lambda xp, x: x / (xp.abs(x) + 1)),
    }
)


@kernel("ReluGrad")
def relu_grad(xp: Namespace, dy: Array, x: Array) -> Any:
    require_same_shape(dy, x)
    return xp.multiply(dy, (x > 0).astype(dy.dtype))  # a product, so a NaN in dy is never hidden


@kernel("Relu6Grad")
def relu6_grad(xp: Namespace, dy: Array, x: Array) -> Any:
    require_same_shape(dy, x)
    return xp.multiply(dy, ((x > 0) & (x < 6)).astype(dy.dtype))


@kernel("LeakyReluGrad")
def leaky_relu_grad(xp: Namespace, dy: Array, x: Array, *, alpha: float) -> Any:
    require_same_shape(dy, x)
    return xp.where(x > 0, dy, dy * dy.dtype.type(alpha))


@kernel("EluGrad")
@in_float32
def elu_grad(xp: Namespace, dy: Array, y: Array) -> Any:
    require_same_shape(dy, y)
    return xp.where(y < 0, (y + 1) * dy, dy)


@kernel("SoftplusGrad")
@in_float32
def softplus_grad(xp: Namespace, dy: Array, x: Array) -> Any:
    require_same_shape(dy, x)
    return dy / (xp.exp(-x) + 1)
