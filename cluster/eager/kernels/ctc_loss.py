"""The connectionist temporal classification (CTC) loss, of logits shaped (time, batch, classes)."""

from itertools import pairwise

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.kernels.softmax import log_softmax
from cluster.eager.table import Namespace, kernel


def _label_rows(indices: Array, values: Array, batch: int) -> list[Array]:
    """Each example's labels, from a sparse matrix."""
    require_rank(1, labels_values=values)
    require_shape((len(values), 2), labels_indices=indices)
    rows, columns = indices.T
    if (indices < 0).any() or (rows >= batch).any():
        raise InvalidArgumentError(
            f"'labels_indices' must not be negative, and its rows must be below {batch}"
        )
    if ((np.diff(rows) < 0) | (np.diff(rows) == 0) & (np.diff(columns) <= 0)).any():
        raise InvalidArgumentError("'labels_indices' must be in row-major order, with no repeats")
    return [values[start:stop] for start, stop in pairwise(rows.searchsorted(range(batch + 1)))]


def _target(labels: Array, blank: int, collapse: bool) -> Array:
    """The labels to emit. Those from `blank` up are padding, and may only come last."""
    if collapse:
        labels = labels[np.diff(labels, prepend=labels[:1] - 1) != 0]
    target: Array = labels[labels < blank]
    if (target < 0).any() or (labels[: len(target)] >= blank).any():
        raise InvalidArgumentError(
            f"labels must be from 0 to {blank - 1}, with larger ones only as padding at the end, "
            f"not {labels.tolist()}"
        )
    return target


def _arrivals(emissions: Array, states: Array, merge: bool) -> Array:
    """Shape (time, states): the log probability of reaching a state, before it emits."""
    is_label = np.arange(len(states)) % 2 == 1
    stay = np.where(is_label & (not merge), -np.inf, 0)
    skip = np.where(is_label[2:] & ((states[2:] != states[:-2]) | (not merge)), 0, -np.inf)
    arrivals = np.full(emissions.shape, -np.inf)
    arrivals[0, :2] = 0
    for before, emitted, now in zip(arrivals, emissions, arrivals[1:], strict=False):
        leaving = before + emitted
        np.add(leaving, stay, out=now)
        np.logaddexp(now[1:], leaving[:-1], out=now[1:])
        np.logaddexp(now[2:], leaving[:-2] + skip, out=now[2:])
    return arrivals


def _example_loss(logits: Array, target: Array, merge: bool) -> tuple[float, Array]:
    """The loss and its gradient, by the forward-backward algorithm."""
    scores = log_softmax(np, logits.astype(np.float64))
    states = np.full(2 * len(target) + 1, logits.shape[1] - 1)  # blanks around every label
    states[1::2] = target
    emissions = scores[:, states]
    backward = _arrivals(emissions[::-1, ::-1], states[::-1], merge)[::-1, ::-1]
    through = _arrivals(emissions, states, merge) + emissions + backward
    total, gradient = np.logaddexp.reduce(through[0]), np.exp(scores)
    if total != -np.inf:  # with no path at all, TensorFlow's gradient is the softmax
        np.subtract.at(gradient.T, states, np.exp(through - total).T)
    return -total, gradient


@kernel("CTCLoss", host_only=True)
def ctc_loss(
    xp: Namespace,
    logits: Array,
    indices: Array,
    values: Array,
    lengths: Array,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> tuple[Array, Array]:
    """The blank is the last class."""
    require_rank(3, inputs=logits)
    time, batch, classes = logits.shape
    require_shape((batch,), sequence_length=lengths)
    if 0 in (time, classes):
        raise InvalidArgumentError("the logits must have at least one time step and one class")
    if ((lengths < 0) | (lengths > time)).any():
        raise InvalidArgumentError(f"'sequence_length' must be from 0 to {time}, not {lengths}")
    loss, gradient = np.zeros(batch, logits.dtype), np.zeros_like(logits)
    for at, labels in enumerate(_label_rows(indices, values, batch)):
        target, length = _target(labels, classes - 1, preprocess_collapse_repeated), lengths[at]
        if len(labels) > length and not ignore_longer_outputs_than_inputs:
            raise InvalidArgumentError(
                f"example {at} has {len(labels)} labels but only {length} time steps: "
                "set 'ignore_longer_outputs_than_inputs' to give such examples a loss of 0"
            )
        if length >= max(len(labels), 1):
            example = logits[:length, at]
            loss[at], gradient[:length, at] = _example_loss(example, target, ctc_merge_repeated)
    return loss, gradient


@kernel("CTCLossV2", host_only=True)
def ctc_loss_v2(
    xp: Namespace,
    logits: Array,
    indices: Array,
    values: Array,
    lengths: Array,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> tuple[Array, Array]:
    """The blank is the first class, as in cuDNN."""
    require_rank(3, inputs=logits)
    if ((values < 1) | (values >= logits.shape[2])).any():
        raise InvalidArgumentError(
            f"labels must be from 1 to {logits.shape[2] - 1}, since class 0 is the blank"
        )
    loss, gradient = ctc_loss(
        xp,
        np.roll(logits, -1, axis=2),
        indices,
        values - 1,
        lengths,
        preprocess_collapse_repeated=preprocess_collapse_repeated,
        ctc_merge_repeated=ctc_merge_repeated,
        ignore_longer_outputs_than_inputs=ignore_longer_outputs_than_inputs,
    )
    return loss, np.roll(gradient, 1, axis=2)
