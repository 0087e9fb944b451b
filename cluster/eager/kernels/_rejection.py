"""Gamma, Poisson and binomial samples, by the methods that give TensorFlow's streams.

Each sample has counters of its own, so all the samples that are still pending take a step together.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.eager.kernels import philox
from cluster.eager.kernels.philox import COUNTERS_PER_SAMPLE, PhiloxStream
from cluster.eager.kernels.special_functions import special

_FLOAT64 = np.dtype(np.float64)
_SMALL_MEAN = 10  # below it, counting events one by one is faster than rejection
_COUNTERS_PER_INVERSION = 42


class _Draws:
    """A source of float64 draws for each sample. `counters` holds each one's next counter."""

    def __init__(
        self,
        stream: PhiloxStream,
        counters: Array,
        distribution: Callable[..., Array] = philox.uniform,
    ) -> None:
        self._stream, self._counters, self._distribution = stream, counters, distribution
        self._pairs = np.empty((len(counters), 2))
        self._left = np.zeros(len(counters), np.intp)

    def take(self, at: Array) -> Any:
        """A counter gives a pair of draws, and the second is used first."""
        empty = at[self._left[at] == 0]
        if empty.size:
            self._pairs[empty] = self._distribution(self._stream, self._counters[empty], _FLOAT64)
            self._counters[empty] += 1
            self._left[empty] = 2
        self._left[at] -= 1
        return self._pairs[at, self._left[at]]


def _counters(count: int, step: Any = COUNTERS_PER_SAMPLE) -> Any:
    return (np.arange(count) * step).astype(np.uint64)


def gamma(stream: PhiloxStream, alpha: Array) -> Array:
    """By Marsaglia and Tsang (2000)."""
    counters, samples = _counters(len(alpha)), np.empty(len(alpha))
    uniform, normal = _Draws(stream, counters), _Draws(stream, counters, philox.normal)
    exponential = np.flatnonzero(alpha == 1)
    samples[exponential] = -np.log1p(-uniform.take(exponential))
    shifted = alpha + np.where(alpha < 1, 2 / 3, -1 / 3)
    pending = alpha != 1
    while (at := np.flatnonzero(pending)).size:
        x = normal.take(at)
        root = 1 + 1 / 3 / np.sqrt(shifted[at]) * x
        usable = ~(root <= 0)  # a NaN goes on, to end as the sample
        at, x, v = at[usable], x[usable], root[usable] ** 3
        d, u = shifted[at], uniform.take(at)
        samples[at] = d * v
        squeezed = u < 1 - 0.0331 * (x * x) ** 2
        pending[at] = ~(squeezed | (np.log(u) < x * x / 2 + d * (1 - v + np.log(v))))
    small = np.flatnonzero(alpha < 1)
    samples[small] *= uniform.take(small) ** (1 / alpha[small])
    return samples


def poisson(stream: PhiloxStream, rate: Array, limit: float) -> Array:
    """By Knuth's product of uniforms, or Hörmann's PTRS (1993). No finite one exceeds `limit`."""
    uniform = _Draws(stream, _counters(len(rate)))
    samples, product = np.where(rate < _SMALL_MEAN, 0, rate), np.ones(len(rate))
    at = np.flatnonzero(rate < _SMALL_MEAN)
    while at.size:
        product[at] *= uniform.take(at)
        at = at[product[at] > np.exp(-rate[at])]
        samples[at] += 1
    at = np.flatnonzero((rate >= _SMALL_MEAN) & np.isfinite(rate))
    while at.size:
        mean, u, v = rate[at], uniform.take(at) - 0.5, uniform.take(at)
        b, margin = 0.931 + 2.53 * np.sqrt(mean), 0.5 - np.abs(u)
        a = 0.02483 * b - 0.059
        samples[at] = k = np.floor((2 * a / margin + b) * u + mean + 0.43)
        squeezed = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        possible = (k >= 0) & ((margin >= 0.013) | (v <= margin))
        height = np.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b))
        under = height <= k * np.log(mean) - mean - special(np).gammaln(k + 1)
        at = at[(k > limit) | ~(squeezed | possible & under)]
    return samples


def binomial(stream: PhiloxStream, counts: Array, probs: Array) -> Array:
    """By a sum of geometric waits, or Hörmann's BTRS (1993). Both count the rarer outcome."""
    rare = np.where(probs > 0.5, 1 - probs, probs)
    is_large = counts * rare >= _SMALL_MEAN  # in the inputs' own precision
    counts, rare = counts.astype(np.float64), rare.astype(np.float64)
    steps = np.where(is_large, COUNTERS_PER_SAMPLE, _COUNTERS_PER_INVERSION)
    uniform = _Draws(stream, _counters(len(counts), steps))
    is_random = (counts > 0) & (rare > 0)
    samples = np.where(np.isfinite(counts) & ~np.isnan(rare), 0, np.nan)
    at, waited = np.flatnonzero(is_random & ~is_large & (samples == 0)), np.zeros(len(counts))
    while at.size:
        waited[at] += np.ceil(np.log(uniform.take(at)) / np.log1p(-rare[at]))
        at = at[waited[at] <= counts[at]]
        samples[at] += 1
    at = np.flatnonzero(is_random & is_large & (samples == 0))
    while at.size:
        n, p, u, v = counts[at], rare[at], uniform.take(at) - 0.5, uniform.take(at)
        spread, mode, margin = np.sqrt(n * p * (1 - p)), np.floor((n + 1) * p), 0.5 - np.abs(u)
        b = 1.15 + 2.53 * spread
        a = 0.0248 * b + 0.01 * p - 0.0873
        samples[at] = k = np.floor((2 * a / margin + b) * u + n * p + 0.5)
        squeezed = (margin >= 0.07) & (v <= 0.92 - 4.2 / b)
        height = np.log(v * (2.83 + 5.1 / b) * spread / (a / margin**2 + b))
        log_beta = special(np).betaln
        ratio = log_beta(mode + 1, n - mode + 1) - log_beta(k + 1, n - k + 1)
        under = height <= ratio + (k - mode) * np.log(p / (1 - p))
        at = at[~(squeezed | (k >= 0) & (k <= n) & under)]
    samples = np.where(probs > 0.5, counts - samples, samples)
    return np.where((counts <= 0) | (probs <= 0), 0, samples)
