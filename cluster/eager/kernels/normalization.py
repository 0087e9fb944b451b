"""Ops with one number to a channel: bias, batch normalization and local response normalization."""

from math import prod
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import (
    channels_last,
    in_format,
    narrow,
    require_rank,
    require_shape,
)
from cluster.eager.kernels.numerics import widen
from cluster.eager.table import Namespace, kernel

_SUM_RUN = 256
_TILE_FROM = 1 << 14  # elements


def _channel_sums(x: Array) -> Any:
    """Sums in short runs: NumPy adds rows one by one, so its error grows with their number."""
    rows = x.reshape(prod(x.shape[:-1]), x.shape[-1])
    if len(rows) <= _SUM_RUN or rows.size == 0:
        return rows.sum(axis=0, dtype=x.dtype)
    whole = len(rows) - len(rows) % _SUM_RUN
    runs = rows[:whole].reshape(_SUM_RUN, -1, x.shape[-1]).sum(axis=0, dtype=x.dtype)
    return _channel_sums(runs) + rows[whole:].sum(axis=0, dtype=x.dtype)


def _with_channels(xp: Namespace, x: Array, data_format: str) -> Any:
    if x.ndim < 2:
        raise InvalidArgumentError("the input must have at least two dimensions")
    return channels_last(xp, x, data_format)


@kernel("BiasAdd")
def bias_add(xp: Namespace, value: Array, bias: Array, *, data_format: str) -> Any:
    if xp is np and data_format == "NHWC" and value.ndim > 1 and bias.shape == value.shape[-1:]:
        if value.size >= _TILE_FROM and value.ndim > 2:  # or NumPy starts a loop for each pixel
            bias = bias[None].repeat(value.shape[-2], 0)
        return np.add(value, bias)
    value = _with_channels(xp, value, data_format)
    require_shape(value.shape[-1:], bias=bias)
    return in_format(xp, xp.add(value, bias), data_format)


@kernel("BiasAddGrad")
def bias_add_grad(xp: Namespace, grad: Array, *, data_format: str) -> Any:
    return narrow(_channel_sums(widen(_with_channels(xp, grad, data_format))), grad.dtype)


def _images(xp: Namespace, x: Array, data_format: str) -> Any:
    if x.ndim not in (4, 5):
        raise InvalidArgumentError(f"'x' must have rank 4 or 5, not shape {x.shape}")
    return widen(channels_last(xp, x, data_format))


@kernel("FusedBatchNorm", "FusedBatchNormV2")
def batch_norm(
    xp: Namespace,
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> tuple[Any, ...]:
    """Gives y, the running mean and variance, and the mean and variance that y was made with."""
    data, factor, dtype = _images(xp, x, data_format), exponential_avg_factor, scale.dtype
    require_shape(data.shape[-1:], scale=scale, offset=offset)
    require_rank(1, mean=mean, variance=variance)
    if not is_training or factor != 1:
        require_shape(data.shape[-1:], mean=mean, variance=variance)
    scale, offset, mean, variance = map(widen, (scale, offset, mean, variance))
    if is_training:
        count = prod(data.shape[:-1])
        used_mean = _channel_sums(data) / count
        y = data - used_mean
        used_variance = _channel_sums(y * y) / count
        y *= scale / xp.sqrt(used_variance + epsilon)
        y += offset
        unbiased = used_variance * (count / max(count - 1, 1))
        mean = used_mean if factor == 1 else (1 - factor) * mean + factor * used_mean
        variance = unbiased if factor == 1 else (1 - factor) * variance + factor * unbiased
    else:
        used_mean, used_variance = mean, variance
        gain = scale / xp.sqrt(variance + epsilon)
        y = data * gain
        y += offset - mean * gain
    statistics = (narrow(each, dtype) for each in (mean, variance, used_mean, used_variance))
    return in_format(xp, narrow(y, x.dtype), data_format), *statistics


@kernel("FusedBatchNormV3")
def batch_norm_v3(
    xp: Namespace,
    *inputs: Array,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> tuple[Any, ...]:
    outputs = batch_norm(
        xp,
        *inputs,
        epsilon=epsilon,
        exponential_avg_factor=exponential_avg_factor,
        data_format=data_format,
        is_training=is_training,
    )
    return *outputs, xp.zeros((), outputs[-1].dtype)


@kernel("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm_grad(
    xp: Namespace,
    grad: Array,
    x: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    *unused: Array,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> tuple[Any, ...]:
    require_shape(x.shape, y_backprop=grad)
    data, grad = _images(xp, x, data_format), _images(xp, grad, data_format)
    require_shape(data.shape[-1:], scale=scale, reserve_space_1=mean, reserve_space_2=variance)
    nothing, count = xp.zeros((0,), scale.dtype), prod(data.shape[:-1])
    if count == 0:
        return x, xp.zeros_like(scale), xp.zeros_like(scale), nothing, nothing
    centered, inverse_deviation = data - mean, 1 / xp.sqrt(variance + epsilon)
    offset_grad = _channel_sums(grad)
    scale_grad = _channel_sums(grad * centered) * inverse_deviation
    if is_training:  # the batch's statistics depend on x too
        centered *= -scale_grad * inverse_deviation / count
        centered -= offset_grad / count
        centered += grad
        grad = centered
    x_grad = narrow(grad * (scale * inverse_deviation), x.dtype)
    return in_format(xp, x_grad, data_format), scale_grad, offset_grad, nothing, nothing


def _neighbour_sums(xp: Namespace, x: Array, depth_radius: int) -> Any:
    """For each channel, the sum of those within the radius."""
    if depth_radius < 0:
        raise InvalidArgumentError(f"'depth_radius' cannot be negative: it is {depth_radius}")
    channels = x.shape[-1]
    radius = min(depth_radius, channels)
    padded = xp.pad(x, [(0, 0)] * 3 + [(radius, radius)])
    return sum(padded[..., start : start + channels] for start in range(2 * radius + 1))


@kernel("LRN")
def local_response_norm(
    xp: Namespace, x: Array, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Any:
    require_rank(4, input=x)
    data = widen(x)
    norm = bias + alpha * _neighbour_sums(xp, data * data, depth_radius)
    return narrow(data * norm ** np.float32(-beta), x.dtype)


@kernel("LRNGrad")
def local_response_norm_grad(
    xp: Namespace, *inputs: Array, depth_radius: int, bias: float, alpha: float, beta: float
) -> Any:
    grad, x, y = map(widen, inputs)
    require_rank(4, input_image=x)
    require_shape(x.shape, input_grads=grad, output_image=y)
    norm = bias + alpha * _neighbour_sums(xp, x * x, depth_radius)
    through_norm = 2 * alpha * beta * x * _neighbour_sums(xp, grad * y / norm, depth_radius)
    return narrow(grad * norm ** np.float32(-beta) - through_norm, inputs[0].dtype)


@kernel("BatchNormWithGlobalNormalization")
def batch_norm_global(
    xp: Namespace,
    x: Array,
    mean: Array,
    variance: Array,
    beta: Array,
    gamma: Array,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Any:
    require_rank(4, t=x)
    require_shape(x.shape[3:], m=mean, v=variance, beta=beta, gamma=gamma)
    scale = 1 / xp.sqrt(widen(variance) + variance_epsilon)
    if scale_after_normalization:
        scale = scale * widen(gamma)
    return narrow((widen(x) - widen(mean)) * scale + widen(beta), x.dtype)
