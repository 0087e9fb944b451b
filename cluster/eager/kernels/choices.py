"""Random choices: of classes, orders, crops, and the candidates of a sampled softmax."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.eager.kernels import philox, seeding
from cluster.eager.kernels._indexing import read_int, read_shape
from cluster.eager.kernels.philox import PhiloxStream
from cluster.eager.kernels.random import counters_for, sample_whole
from cluster.eager.resources import ResourceManager
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel

_COUNTERS_PER_CANDIDATE = 512


def _sample_count(logits: Array, num_samples: Array) -> int:
    count = read_int(num_samples, "num_samples")
    if logits.ndim != 2 or not logits.shape[1] or count < 0:
        raise InvalidArgumentError(
            f"cannot draw {count} samples: 'logits' must be a matrix with one or more classes, "
            "and 'num_samples' cannot be negative"
        )
    return count


def _multinomial(stream: PhiloxStream, logits: Array, count: int, dtype: Any) -> Array:
    """A logit that is not finite is never drawn. A row of them gives the number of classes."""
    logits = logits.astype(np.float64)
    finite = np.isfinite(logits)
    largest = logits.max(1, keepdims=True, where=finite, initial=-np.inf)
    totals = np.where(finite, np.exp(logits - largest), 0).cumsum(1)
    draws = sample_whole(philox.uniform, stream, (len(logits), count), np.float64) * totals[:, -1:]
    classes = np.empty(draws.shape, dtype)
    for at, row in enumerate(totals):
        classes[at] = row.searchsorted(draws[at], "right")
    return classes


@kernel("Multinomial", host_only=True)
def multinomial(
    xp: Namespace,
    logits: Array,
    num_samples: Array,
    *,
    output_dtype: Any,
    seed: int,
    seed2: int,
    resource_manager: ResourceManager,
) -> Array:
    count, name = _sample_count(logits, num_samples), f"Multinomial {logits.dtype} {output_dtype}"
    reserved = counters_for((len(logits), -(-count // 4) * 8))
    stream = seeding.reserve(resource_manager, name, (seed, seed2), reserved)
    return _multinomial(stream, logits, count, output_dtype)


@kernel("StatelessMultinomial", host_only=True)
def stateless_multinomial(
    xp: Namespace, logits: Array, num_samples: Array, seed: Array, *, output_dtype: Any
) -> Array:
    count = _sample_count(logits, num_samples)
    return _multinomial(seeding.from_seed(seed), logits, count, output_dtype)


def _swap_count(value: Array) -> int:
    return len(value) - 1 if value.size > 1 else 0


def _shuffle(stream: PhiloxStream, value: Array) -> Array:
    """Fisher-Yates, over the first axis."""
    if not (swaps := _swap_count(value)):
        return value
    places, order = np.arange(swaps), list(range(len(value)))
    for at, other in enumerate(
        (places + stream.first_words(swaps) % (len(value) - places)).tolist()
    ):
        order[at], order[other] = order[other], order[at]
    return value[order]


@kernel("RandomShuffle", host_only=True)
def random_shuffle(
    xp: Namespace, value: Array, *, seed: int, seed2: int, resource_manager: ResourceManager
) -> Array:
    name, reserved = f"RandomShuffle {value.dtype}", -(-_swap_count(value) // 4)
    return _shuffle(seeding.reserve(resource_manager, name, (seed, seed2), reserved), value)


@kernel("StatelessShuffle", host_only=True)
def stateless_shuffle(xp: Namespace, value: Array, key: Array, counter: Array, alg: Array) -> Array:
    return _shuffle(seeding.from_key(key, counter, alg), value)


@kernel("RandomCrop", host_only=True)
def random_crop(
    xp: Namespace,
    image: Array,
    size: Array,
    *,
    seed: int,
    seed2: int,
    resource_manager: ResourceManager,
) -> Array:
    height, width = read_shape(size, "size", 2)
    if image.ndim != 3:
        raise InvalidArgumentError(f"'image' must have rank 3, not {image.ndim}")
    spare = image.shape[1] - width, image.shape[0] - height
    if min(spare) < 0:
        raise FailedPreconditionError(
            f"cannot crop {height} by {width} from an image of shape {image.shape}: pad it first"
        )
    stream = seeding.reserve(resource_manager, f"RandomCrop {image.dtype}", (seed, seed2), 1)
    words = iter(stream.first_words(2).tolist())
    left, top = (next(words) % (room + 1) if room else 0 for room in spare)
    return image[top : top + height, left : left + width]


def _uniform_classes(stream: PhiloxStream, count: int, limit: int) -> Any:
    bits = sample_whole(philox.uniform_full_int, stream, (count,), np.uint64)
    return (bits[bits >= (1 << 64) % limit] % limit).astype(np.int64)  # with no modulo bias


def _log_uniform_classes(stream: PhiloxStream, count: int, limit: int) -> Any:
    draws = sample_whole(philox.uniform, stream, (count,), np.float64)
    return (np.exp(draws * math.log1p(limit)).astype(np.int64) - 1) % limit


def _require_true_classes(true_classes: Array, num_true: int) -> None:
    if true_classes.shape[1:] != (num_true,):
        raise InvalidArgumentError(f"'true_classes' must be a matrix with {num_true} columns")


def _candidate_sampler(
    draw: Callable[[PhiloxStream, int, int], Array], probability: Callable[[Array, int], Array]
) -> Kernel:
    def sample(
        xp: Namespace,
        true_classes: Array,
        *,
        num_true: int,
        num_sampled: int,
        unique: bool,
        range_max: int,
        seed: int,
        seed2: int,
        resource_manager: ResourceManager,
    ) -> tuple[Array, ...]:
        _require_true_classes(true_classes, num_true)
        if ((true_classes < 0) | (true_classes >= range_max)).any():
            raise InvalidArgumentError(f"each true class must be in [0, {range_max})")
        if unique and num_sampled > range_max:
            raise InvalidArgumentError(f"{range_max} classes have no {num_sampled} unique ones")
        name = f"{draw.__name__} {num_true} {num_sampled} {unique} {range_max}"
        reserved = num_sampled * _COUNTERS_PER_CANDIDATE
        stream = seeding.reserve(resource_manager, name, (seed, seed2), reserved)
        count, kept = num_sampled, np.arange(0)
        while len(kept) < num_sampled:
            count *= 2
            drawn = draw(stream, count, range_max)
            kept = (
                np.sort(np.unique(drawn, return_index=True)[1]) if unique else np.arange(len(drawn))
            )
        sampled, tries = drawn[kept[:num_sampled]], int(kept[num_sampled - 1]) + 1

        def expected_count(classes: Array) -> Any:
            p = probability(classes, range_max).astype(np.float32)
            return p * tries if tries == num_sampled else -np.expm1(tries * np.log1p(-p))

        return sampled, expected_count(true_classes), expected_count(sampled)

    return sample


add_kernels(
    {
        "UniformCandidateSampler": _candidate_sampler(
            _uniform_classes, lambda classes, limit: np.full(classes.shape, 1 / limit)
        ),
        "LogUniformCandidateSampler": _candidate_sampler(
            _log_uniform_classes,
            lambda classes, limit: np.log1p(1 / (classes + 1)) / math.log1p(limit),
        ),
    },
    host_only=True,
)


@kernel("AllCandidateSampler", host_only=True)
def all_candidates(
    xp: Namespace, true_classes: Array, *, num_true: int, num_sampled: int
) -> tuple[Array, ...]:
    _require_true_classes(true_classes, num_true)
    counts = (np.ones(shape, np.float32) for shape in (true_classes.shape, num_sampled))
    return np.arange(num_sampled, dtype=np.int64), *counts


@kernel("ComputeAccidentalHits", host_only=True)
def accidental_hits(
    xp: Namespace, true_classes: Array, sampled: Array, *, num_true: int
) -> tuple[Array, ...]:
    """The row of each true class that was sampled, its last place in the sample, and a weight."""
    _require_true_classes(true_classes, num_true)
    if sampled.ndim != 1:
        raise InvalidArgumentError("'sampled_candidates' must be a vector")
    rows, columns = np.nonzero(np.isin(true_classes, sampled))
    order = np.argsort(sampled, kind="stable")
    places = order[sampled[order].searchsorted(true_classes[rows, columns], "right") - 1]
    return rows.astype(np.int32), places, np.full(len(rows), np.finfo(np.float32).min, np.float32)
