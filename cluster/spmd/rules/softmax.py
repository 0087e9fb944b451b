"""Softmax and cross-entropy. Over sharded classes, only a maximum and a sum per row travel."""

from cluster.core.dtypes import is_half
from cluster.spmd.blockwise import FLOAT32
from cluster.spmd.rules.table import RuleResult, dims, rule
from cluster.spmd.sharded_op import ShardedOp
from cluster.spmd.shards import Shards


def _classes_are_split(logits: Shards) -> bool:
    return bool(logits.shape) and logits.layout.parts[-1] > 1 and logits.shape[-1] > 0


def _widened(op: ShardedOp, x: Shards) -> Shards:
    return op.cast(x, FLOAT32) if is_half(x.dtype) else x


def _normalize(op: ShardedOp, logits: Shards) -> tuple[Shards, Shards, Shards]:
    """The logits less their maximum, the exponentials of those, and each row's sum of them."""
    x = _widened(op, logits)
    shifted = op.apply("Sub", x, op.apply("Max", x, -1, keep_dims=True))
    powers = op.apply("Exp", shifted)
    return shifted, powers, op.apply("Sum", powers, -1, keep_dims=True)


@rule("Softmax LogSoftmax")
def softmax(op: ShardedOp) -> RuleResult:
    [logits] = op.inputs
    if not _classes_are_split(logits):
        labels = dims(logits, whole=[len(logits.shape) - 1])
        return op.blockwise([labels], [labels])
    shifted, powers, total = _normalize(op, logits)
    if op.name == "Softmax":
        return [op.cast(op.apply("RealDiv", powers, total), logits.dtype)]
    return [op.cast(op.apply("Sub", shifted, op.apply("Log", total)), logits.dtype)]


@rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(op: ShardedOp) -> RuleResult:
    logits, labels = op.inputs
    sparse = op.name.startswith("Sparse")
    if len(logits.shape) != 2 or labels.shape != logits.shape[: 1 if sparse else 2]:
        return None
    if not _classes_are_split(logits):
        rows = ("row", None)
        return op.blockwise([rows, rows[: len(labels.shape)]], [("row",), rows])
    shifted, powers, total = _normalize(op, logits)
    surprise = op.apply("Sub", op.apply("Log", total), shifted)
    if sparse:
        loss = op.apply("GatherV2", surprise, labels, 1, batch_dims=1)
        one, zero = powers.dtype.type(1), powers.dtype.type(0)
        with op.device.wanting(powers.shape, powers.layout.sharding):
            targets = op.apply("OneHot", labels, logits.shape[1], one, zero)
    else:
        targets = _widened(op, labels)
        loss = op.apply("Sum", op.apply("Mul", targets, surprise), 1)
    backprop = op.apply("Sub", op.apply("RealDiv", powers, total), targets)
    return [op.cast(loss, logits.dtype), op.cast(backprop, logits.dtype)]
