"""CTC decoders: the likeliest labels for logits shaped (time, batch, classes)."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from math import inf
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.eager.kernels.nn_inputs import require_rank
from cluster.eager.kernels.softmax import log_softmax
from cluster.eager.table import Namespace, kernel

_Prefix: TypeAlias = tuple[int, ...]


class _Score(NamedTuple):
    """Log probabilities of a prefix's alignments: all, and those ending in a blank or a label."""

    total: float
    blank: float
    label: float


_Beam: TypeAlias = dict[_Prefix, _Score]


def _examples(logits: Array, lengths: Array) -> list[Array]:
    require_rank(3, inputs=logits)
    require_rank(1, sequence_length=lengths)
    time, batch, classes = logits.shape
    if 0 in (time, classes):
        raise InvalidArgumentError("the logits must have at least one time step and one class")
    if len(lengths) != batch or (lengths > time).any():
        raise FailedPreconditionError(
            f"'sequence_length' must be {batch} lengths of at most {time}, not {lengths}"
        )
    return [logits[: max(length, 0), at] for at, length in enumerate(lengths.tolist())]


def _sparse(rows: Sequence[Sequence[int]]) -> tuple[Array, Array, Array]:
    indices = [(at, column) for at, row in enumerate(rows) for column in range(len(row))]
    return (
        np.array(indices, np.int64).reshape(-1, 2),
        np.array([label for row in rows for label in row], np.int64),
        np.array([len(rows), max(map(len, rows), default=0)], np.int64),
    )


def _merged(labels: Sequence[int], merge: bool) -> Sequence[int]:
    return [label for label, _ in groupby(labels)] if merge else labels


@kernel("CTCGreedyDecoder", host_only=True)
def greedy_decoder(
    xp: Namespace, logits: Array, lengths: Array, *, merge_repeated: bool, blank_index: int
) -> tuple[Array, ...]:
    """Its "log probability" is, as in TensorFlow, minus the sum of the chosen logits."""
    examples, classes = _examples(logits, lengths), logits.shape[2]
    if not -classes <= blank_index < classes:
        raise InvalidArgumentError(f"'blank_index' is {blank_index}, with only {classes} classes")
    rows, costs = [], np.zeros((len(examples), 1), logits.dtype)
    for example, cost in zip(examples, costs, strict=True):
        # Nothing compares above a NaN, nor a NaN above anything, so only a first one wins.
        is_late_nan = np.isnan(example) & (np.arange(classes) > 0)
        best = np.where(is_late_nan, -inf, example).argmax(axis=1)
        cost -= example[np.arange(len(best)), best].sum()
        path = _merged(best.tolist(), merge_repeated)
        rows.append([label for label in path if label != blank_index % classes])
    return *_sparse(rows), costs


def _before(prefix: _Prefix, score: _Score, label: int) -> float:
    """The log probability of the alignments to which `label` adds a new label."""
    return score.blank if prefix and prefix[-1] == label else score.total


def _carried(beam: _Beam, step: Array) -> _Beam:
    """The same prefixes, one step later."""
    carried = {}
    for prefix, (total, _, label) in beam.items():
        if prefix:
            if (parent := beam.get(prefix[:-1])) is not None:
                label = np.logaddexp(label, _before(prefix[:-1], parent, prefix[-1]))
            label += step[prefix[-1]]
        blank = total + step[-1]
        carried[prefix] = _Score(np.logaddexp(blank, label), blank, label)
    return carried


def _advanced(beam: _Beam, step: Array, width: int) -> _Beam:
    """The next beam, pruned as TensorFlow's is.

    Prefixes are extended best first, and each extension evicts the worst at once. A prefix that
    was evicted before its parent's turn came to its label is not extended.
    """
    kept, children, pruned = _carried(beam, step), defaultdict(set), set()
    heap = sorted((score.total, prefix) for prefix, score in kept.items())
    for prefix in filter(None, beam):
        children[prefix[:-1]].add(prefix[-1])

    def floor() -> float:
        return heap[0][0] if len(heap) == width else -inf

    for prefix, score in _ranked(beam):
        if prefix in pruned or score.total <= floor():
            continue
        promising = np.flatnonzero(score.total + step[:-1] > floor()).tolist()
        for label in sorted(children[prefix].union(promising)):
            child, total = (*prefix, label), _before(prefix, score, label) + step[label]
            if child in kept:
                continue
            if total <= floor():
                pruned.add(child)
                continue
            if len(heap) == width:
                del kept[heapq.heappop(heap)[1]]
            heapq.heappush(heap, (total, child))
            kept[child] = _Score(total, -inf, total)
    return kept


def _ranked(beam: _Beam) -> list[tuple[_Prefix, _Score]]:
    return sorted(beam.items(), key=lambda item: -item[1].total)


@kernel("CTCBeamSearchDecoder", host_only=True)
def beam_search_decoder(
    xp: Namespace,
    logits: Array,
    lengths: Array,
    *,
    beam_width: int,
    top_paths: int,
    merge_repeated: bool,
) -> tuple[Any, ...]:
    """Prefix beam search. The blank is the last class."""
    examples = _examples(logits, lengths)
    paths: list[list[Sequence[int]]] = [[] for _ in range(top_paths)]
    totals = np.zeros((len(examples), top_paths), logits.dtype)
    for at, example in enumerate(examples):
        steps = log_softmax(np, example.astype(np.float64))
        if np.isnan(steps).any():
            raise InvalidArgumentError(
                f"example {at} has a step whose softmax is NaN, so its paths cannot be ranked"
            )
        beam: _Beam = {(): _Score(0, 0, -inf)}
        for step in steps:
            beam = _advanced(beam, step, beam_width)
        if len(beam) < top_paths:
            raise InvalidArgumentError(
                f"the beam of example {at} has {len(beam)} paths, not {top_paths}: "
                "lower 'top_paths', or raise 'beam_width'"
            )
        for rank, (prefix, score) in enumerate(_ranked(beam)[:top_paths]):
            paths[rank].append(_merged(prefix, merge_repeated))
            totals[at, rank] = score.total
    return *map(list, zip(*map(_sparse, paths), strict=True)), totals
