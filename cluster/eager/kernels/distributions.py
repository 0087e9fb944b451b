"""Samplers with tensors of parameters: gamma, Poisson, binomial and truncated normal."""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape, name_of
from cluster.core.errors import InternalError, InvalidArgumentError
from cluster.eager.kernels import _rejection, philox, seeding
from cluster.eager.kernels.numerics import finfo
from cluster.eager.kernels.philox import PhiloxStream
from cluster.eager.kernels.random import counters_for, sample_shape
from cluster.eager.resources import ResourceManager
from cluster.eager.table import Namespace, kernel

_MOST_ATTEMPTS = 1000  # for each truncated normal sample
_SHARED_BATCH = 100  # samples in a batch, when all have the same parameters


def _batch_of(shape: Shape, *parameters: Array) -> Shape:
    batch = np.broadcast_shapes(*(each.shape for each in parameters))
    if len(batch) > len(shape) or shape[len(shape) - len(batch) :] != batch:
        raise InvalidArgumentError(f"the shape {shape} must end with the parameters' {batch}")
    return batch


def _in_layout(samples: Array, shape: Shape, batch: Shape, dtype: np.dtype[Any]) -> Array:
    """Samples are made parameter by parameter, but the parameters' axes come last."""
    if dtype.kind == "i" and not np.isfinite(samples).all():
        raise InvalidArgumentError(
            f"{name_of(dtype)} has no sample for a NaN or infinite parameter"
        )
    return samples.reshape(math.prod(batch), -1).T.astype(dtype, order="C").reshape(shape)


def _sample(
    method: Callable[..., Array], stream: PhiloxStream, shape: Shape, dtype: Any, *parameters: Array
) -> Array:
    batch = _batch_of(shape, *parameters)
    if 0 in shape:
        return np.empty(shape, dtype)
    count = math.prod(shape) // math.prod(batch)
    repeated = (np.broadcast_to(each, batch).repeat(count) for each in parameters)
    return _in_layout(method(stream, *repeated), shape, batch, dtype)


def _gamma(stream: PhiloxStream, shape: Shape, alpha: Array) -> Array:
    return _sample(_rejection.gamma, stream, shape, alpha.dtype, alpha.astype(np.float64))


@kernel("RandomGamma", host_only=True)
def random_gamma(
    xp: Namespace,
    shape: Array,
    alpha: Array,
    *,
    seed: int,
    seed2: int,
    resource_manager: ResourceManager,
) -> Array:
    sizes, name = sample_shape(shape) + alpha.shape, f"RandomGamma {alpha.dtype}"
    stream = seeding.reserve(resource_manager, name, (seed, seed2), counters_for(sizes))
    return _gamma(stream, sizes, alpha)


@kernel("StatelessRandomGammaV2", host_only=True)
def stateless_gamma(xp: Namespace, shape: Array, seed: Array, alpha: Array) -> Array:
    return _gamma(seeding.from_seed(seed), sample_shape(shape), alpha)


@kernel("StatelessRandomGammaV3", host_only=True)
def keyed_gamma(
    xp: Namespace, shape: Array, key: Array, counter: Array, alg: Array, alpha: Array
) -> Array:
    return _gamma(seeding.from_key(key, counter, alg), sample_shape(shape), alpha)


def _poisson(stream: PhiloxStream, shape: Shape, rate: Array, dtype: np.dtype[Any]) -> Array:
    rate = rate.astype(np.float64)
    limit = float(np.iinfo(dtype).max if dtype.kind == "i" else finfo(dtype).max)
    if (largest := rate.max(initial=0, where=np.isfinite(rate))) > limit:
        raise InvalidArgumentError(f"a rate of {largest} needs a wider dtype than {name_of(dtype)}")
    return _sample(partial(_rejection.poisson, limit=limit), stream, shape, dtype, rate)


@kernel("RandomPoisson", "RandomPoissonV2", host_only=True)
def random_poisson(
    xp: Namespace,
    shape: Array,
    rate: Array,
    *,
    dtype: Any,
    seed: int,
    seed2: int,
    resource_manager: ResourceManager,
) -> Array:
    sizes, name = sample_shape(shape) + rate.shape, f"RandomPoisson {rate.dtype} {dtype}"
    stream = seeding.reserve(resource_manager, name, (seed, seed2), counters_for(sizes))
    return _poisson(stream, sizes, rate, dtype)


@kernel("StatelessRandomPoisson", host_only=True)
def stateless_poisson(xp: Namespace, shape: Array, seed: Array, lam: Array, *, dtype: Any) -> Array:
    return _poisson(seeding.from_seed(seed), sample_shape(shape), lam, dtype)


@kernel("StatelessRandomBinomial", host_only=True)
def stateless_binomial(
    xp: Namespace, shape: Array, seed: Array, counts: Array, probs: Array, *, dtype: Any
) -> Array:
    stream = seeding.from_seed(seed)
    return _sample(_rejection.binomial, stream, sample_shape(shape), dtype, counts, probs)


def _propose(stream: PhiloxStream, attempts: int, low: Any, high: Any) -> tuple[Array, Array, int]:
    """Standard normal candidates by Robert (1995), a row for each attempt; which of them are
    accepted; and the counters that an attempt takes."""
    dtype, groups = low.dtype, np.arange(attempts, dtype=np.uint64)
    if (low < -1.3 and high >= 0) or (high > 1.3 and low <= 0):
        z = philox.normal(stream, groups, dtype).astype(dtype)
        return z, (low <= z) & (z <= high), 1
    root = np.sqrt(low * low + 4)
    if high - low < 2 * np.exp(0.5 + low * (low - root) / 4) / (low + root):
        z = philox.uniform(stream, 2 * groups, dtype) * (high - low) + low
        density = np.exp(((0 if low < 0 else low * low) - z * z) / 2)
        return z, philox.uniform(stream, 2 * groups + 1, dtype) <= density, 2
    rate, draws = (low + root) / 2, philox.uniform(stream, groups, dtype)
    z = low - np.log(draws[:, ::2]) / rate
    distance = rate - z if low < rate else low - rate
    return z, (draws[:, 1::2] <= np.exp(-distance * distance / 2)) & (z < high), 1


def _fill_alike(
    stream: PhiloxStream, rows: Array, mean: Any, stddev: Any, low: Any, high: Any
) -> PhiloxStream:
    """Fills batches that share their parameters, and gives the rest of the stream."""
    if not (stddev > 0 and low < high and (np.isfinite(low) or np.isfinite(high))):
        raise InvalidArgumentError(
            f"the stddev {stddev} must be positive, and the bounds {low} and {high} in order, "
            "with at least one finite"
        )
    if low == -np.inf or high < mean:  # mirrored, so that a tail is always the upper one
        low, high, stddev = high, low, -stddev
    attempts = rows.size + 8
    while attempts < 4 * _MOST_ATTEMPTS * (rows.size + 8):
        z, accepted, step = _propose(
            stream, attempts, (low - mean) / stddev, (high - mean) / stddev
        )
        places, spent, width = np.flatnonzero(accepted), 0, z.shape[1]
        for row in rows:  # each batch starts on a new attempt
            taken = places[places.searchsorted(spent * width) :][: len(row)]
            if len(taken) < len(row):
                break
            row[:], spent = z.reshape(-1)[taken] * stddev + mean, int(taken[-1]) // width + 1
        else:
            return stream.skip(spent * step)
        attempts *= 4
    raise InternalError(f"no sample with mean {mean} fell between {low} and {high}")


def _truncated_normal(stream: PhiloxStream, batch: Shape, count: int, *parameters: Array) -> Array:
    """`count` samples for each member of the batch, which draw from the stream in turn."""
    rows, start = np.empty((math.prod(batch), count), parameters[0].dtype), 0
    columns = (np.broadcast_to(each, batch).reshape(-1) for each in parameters)
    for alike, members in groupby(zip(*columns, strict=True)):
        stop = start + sum(1 for _ in members)
        stream, start = _fill_alike(stream, rows[start:stop], *alike), stop
    return rows


@kernel("ParameterizedTruncatedNormal", host_only=True)
def parameterized_truncated_normal(
    xp: Namespace,
    shape: Array,
    *parameters: Array,
    dtype: Any,
    seed: int,
    seed2: int,
    resource_manager: ResourceManager,
) -> Array:
    sizes = sample_shape(shape)
    if not sizes or any(each.shape not in ((), (1,), sizes[:1]) for each in parameters):
        raise InvalidArgumentError(
            f"each parameter must be a scalar, or a vector along the first axis of {sizes}"
        )
    mean, stddev, low, high = parameters
    size, batches, count = math.prod(sizes), sizes[0], math.prod(sizes[1:])
    if mean.size == stddev.size == 1 and low.ndim == high.ndim == 0:
        batches, count = -(-size // _SHARED_BATCH), _SHARED_BATCH
    name, reserved = f"ParameterizedTruncatedNormal {dtype}", batches * (count + 3) * _MOST_ATTEMPTS
    stream = seeding.reserve(resource_manager, name, (seed, seed2), reserved // 2)
    if not size:
        return np.empty(sizes, dtype)
    rows = _truncated_normal(stream, (batches,), count, *parameters)
    return rows.reshape(-1)[:size].reshape(sizes)


@kernel("StatelessParameterizedTruncatedNormal", host_only=True)
def stateless_parameterized_truncated_normal(
    xp: Namespace, shape: Array, seed: Array, *parameters: Array, dtype: Any
) -> Array:
    sizes, stream = sample_shape(shape), seeding.from_seed(seed)
    batch = _batch_of(sizes, *parameters)
    if 0 in sizes:
        return np.empty(sizes, dtype)
    rows = _truncated_normal(stream, batch, math.prod(sizes) // math.prod(batch), *parameters)
    return _in_layout(rows, sizes, batch, dtype)
