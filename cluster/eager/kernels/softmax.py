"""Softmax and the cross-entropy losses, over the last dimension."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import narrow, require_rank, require_shape
from cluster.eager.kernels.numerics import widen
from cluster.eager.table import Namespace, kernel


def _shifted(logits: Array) -> Any:
    """Logits whose largest is 0, so that their exponentials cannot overflow."""
    if logits.ndim == 0:
        raise InvalidArgumentError("the logits must have at least one dimension")
    logits = widen(logits)
    return logits - logits.max(axis=-1, keepdims=True, initial=-np.inf)


@kernel("Softmax")
def softmax(xp: Namespace, logits: Array) -> Any:
    if xp is np and logits.ndim > 1 and logits.shape[-1] == 2:  # NumPy reduces short rows slowly
        wide = widen(logits)
        weights = np.exp(wide - np.maximum(wide[..., :1], wide[..., 1:]))
        weights /= weights[..., :1] + weights[..., 1:]
        return narrow(weights, logits.dtype)
    weights = xp.exp(_shifted(logits))
    weights /= weights.sum(axis=-1, keepdims=True)
    return narrow(weights, logits.dtype)


@kernel("LogSoftmax")
def log_softmax(xp: Namespace, logits: Array) -> Any:
    shifted = _shifted(logits)
    shifted -= xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))
    return narrow(shifted, logits.dtype)


def _surprise_and_probability(xp: Namespace, logits: Array) -> tuple[Any, Any]:
    shifted = _shifted(logits)
    weights = xp.exp(shifted)
    total = weights.sum(axis=-1, keepdims=True)
    return xp.log(total) - shifted, weights / total


@kernel("SoftmaxCrossEntropyWithLogits")
def cross_entropy(xp: Namespace, features: Array, labels: Array) -> tuple[Any, Any]:
    dtype = features.dtype
    if features.shape != labels.shape:
        features, labels = xp.broadcast_arrays(features, labels)
    require_rank(2, features=features)
    surprise, probability = _surprise_and_probability(xp, features)
    labels = widen(labels)
    return narrow((labels * surprise).sum(axis=1), dtype), narrow(probability - labels, dtype)


@kernel("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(xp: Namespace, features: Array, labels: Array) -> tuple[Any, Any]:
    require_rank(2, features=features)
    batch, classes = features.shape
    require_shape((batch,), labels=labels)
    if classes == 0:
        raise InvalidArgumentError("the logits must have at least one class")
    unknown = (labels < 0) | (labels >= classes)
    if xp is np and unknown.any():
        raise InvalidArgumentError(f"label {labels[unknown][0]} is not in [0, {classes})")
    surprise, probability = _surprise_and_probability(xp, features)
    loss = surprise[xp.arange(batch), labels]
    gradient = probability - (labels[:, None] == xp.arange(classes))
    if xp is not np:  # a traced kernel cannot raise, and a bad label must not look like a good one
        loss = xp.where(unknown, np.nan, loss)
        gradient = xp.where(unknown[:, None], np.nan, gradient)
    return narrow(loss, features.dtype), narrow(gradient, features.dtype)
