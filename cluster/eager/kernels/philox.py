"""Philox 4x32-10 (Salmon et al., 2011), and TensorFlow's ways of turning its bits into samples.

A counter gives 128 bits, which make one group of samples: four, or two of a 64-bit dtype.
Each distribution maps a vector of group numbers to an array with a row for each group.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.eager.kernels.numerics import finfo

COUNTERS_PER_SAMPLE = 256  # what a call reserves, so that rejection never reuses a counter

_WORD = (1 << 32) - 1
_LONG = (1 << 64) - 1
_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_STEPS = np.arange(10, dtype=np.uint64)[:, None] * np.array([0x9E3779B9, 0xBB67AE85], np.uint64)
_SCRAMBLING_KEY = 0x02461E29_3EC8F720


@dataclass(frozen=True, slots=True)
class PhiloxStream:
    """The 64-bit key, and the high and low halves of the first counter."""

    key: int
    high: int
    low: int = 0

    @classmethod
    def scrambled(cls, first: int, second: int) -> "PhiloxStream":
        """The stream of a stateless op's seed."""
        words = cls(_SCRAMBLING_KEY, second, first).words(np.zeros(1, np.uint64))[0].tolist()
        return cls(words[0] | words[1] << 32, words[2] | words[3] << 32)

    def skip(self, count: int) -> "PhiloxStream":
        """The stream that starts `count` counters later."""
        carry, low = divmod((self.low & _LONG) + count, 1 << 64)
        return PhiloxStream(self.key, (self.high + carry) & _LONG, low)

    def first_words(self, count: int) -> Array:
        return self.words(np.arange(-(-count // 4), dtype=np.uint64)).reshape(-1)[:count]

    def words(self, offsets: Array) -> Array:
        """Four uint32 for each of these uint64 offsets from the first counter."""
        low = offsets + np.uint64(self.low & _LONG)
        even, odd = np.empty((2, 2, len(low)), np.uint64)  # words 0 and 2; words 1 and 3
        high: Any = np.uint64(self.high & _LONG)
        if self.low >> 63:  # no offset is large enough to carry from a lower start
            high = high + (low < offsets)
        even[0], even[1] = low & _WORD, high & _WORD
        odd[0], odd[1] = low >> 32, high >> 32
        key = np.array([self.key & _WORD, self.key >> 32 & _WORD], np.uint64)
        for round_key in (key + _KEY_STEPS)[:, :, None]:
            product = (even * _MULTIPLIERS)[::-1]
            np.right_shift(product, 32, out=even)
            even ^= odd
            even ^= round_key
            even &= _WORD
            odd = product  # only its low 32 bits count
        words = np.empty((len(low), 4), np.uint32)
        words[:, 0], words[:, 1], words[:, 2], words[:, 3] = even[0], odd[0], even[1], odd[1]
        return words


def group_size(dtype: np.dtype[Any]) -> int:
    return 2 if dtype.itemsize == 8 else 4


def _join(high: Array, low: Array) -> Array:
    return np.asarray(high.astype(np.uint64) << 32 | low)


def uniform(stream: PhiloxStream, groups: Array, dtype: np.dtype[Any]) -> Array:
    """In [0, 1), on a grid as fine as the dtype's mantissa."""
    words, bits = stream.words(groups), int(finfo(dtype).nmant)
    if dtype == np.float64:
        return (_join(words[:, ::2], words[:, 1::2]) & (1 << bits) - 1) * 2.0**-bits
    mantissas = (words & (1 << bits) - 1).view(np.int32)
    return (mantissas.astype(np.float32) * 2.0**-bits).astype(dtype, copy=False)


def uniform_full_int(stream: PhiloxStream, groups: Array, dtype: np.dtype[Any]) -> Array:
    words = stream.words(groups)
    return (_join(words[:, 1::2], words[:, ::2]) if dtype.itemsize == 8 else words).view(dtype)


def uniform_int(
    stream: PhiloxStream, groups: Array, dtype: np.dtype[Any], low: Array, high: Array
) -> Array:
    words = uniform_full_int(stream, groups, np.dtype(f"u{dtype.itemsize}"))
    return np.asarray((words % (int(high) - int(low))).view(dtype) + dtype.type(low))


def normal(stream: PhiloxStream, groups: Array, dtype: np.dtype[Any]) -> Array:
    """By the Box-Muller transform. Gives float32 for a narrower dtype."""
    samples = uniform(stream, groups, dtype if dtype == np.float64 else np.dtype(np.float32))
    pairs = samples.reshape(-1, 2)
    radius = np.sqrt(-2 * np.log(np.maximum(pairs[:, 0], 1e-7)))
    angle = (pairs[:, 1].astype(np.float64) * (2 * np.pi)).astype(samples.dtype)
    pairs[:, 0], pairs[:, 1] = np.sin(angle) * radius, np.cos(angle) * radius
    return pairs.reshape(samples.shape)


def truncated_normal(stream: PhiloxStream, groups: Array, dtype: np.dtype[Any]) -> Array:
    """Each group takes the first normal samples inside (-2, 2) from counters of its own."""
    size = group_size(dtype)
    counters = groups * np.uint64(size * COUNTERS_PER_SAMPLE // 4)
    samples = normal(stream, counters, dtype)
    pending = np.flatnonzero((np.abs(samples) >= 2).view(f"u{size}"))  # a row's flags as one int
    attempt = 0
    while pending.size:
        attempt += 1
        more = normal(stream, counters[pending] + np.uint64(attempt), dtype)
        candidates = np.concatenate([samples[pending], more], axis=1)
        order = np.argsort(np.abs(candidates) >= 2, axis=1, kind="stable")[:, :size]
        samples[pending] = best = np.take_along_axis(candidates, order, axis=1)
        pending = pending[np.abs(best[:, -1]) >= 2]
    return samples
