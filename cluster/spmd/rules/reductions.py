"""Reductions, scans and argmax."""

import math

import numpy as np

from cluster.core.dtypes import Array, is_half
from cluster.layout import Block
from cluster.spmd.blockwise import FLOAT32
from cluster.spmd.rules.table import RuleResult, dims, rule
from cluster.spmd.sharded_op import ShardedOp
from cluster.spmd.shards import Shards


def _axes(op: ShardedOp) -> list[int]:
    rank = len(op.inputs[0].shape)
    return [op.axis(int(axis), rank) for axis in np.ravel(op.constant(1))]


def _reduce(op: ShardedOp, how: str) -> RuleResult:
    labels, axes = dims(op.inputs[0]), _axes(op)
    kept = dims(op.inputs[0], whole=axes)
    if not op.attrs["keep_dims"]:
        kept = tuple(label for label in kept if label is not None)
    return op.blockwise([labels], [kept], reduce=how)


@rule("Sum Prod Max Min All Any")
def reduction(op: ShardedOp) -> RuleResult:
    """An empty block gives the kernel's identity, which changes nothing."""
    return _reduce(op, op.name.lower())


@rule("Mean")
def mean(op: ShardedOp) -> RuleResult:
    """Blocks may be uneven, so a mean of their means would be wrong."""
    x, axes = op.inputs[0], _axes(op)
    if all(x.layout.parts[axis] == 1 for axis in axes):
        return _reduce(op, "sum")
    if not (count := math.prod(x.shape[axis] for axis in axes)):
        return None
    wide = {"i": np.dtype(np.int64), "u": np.dtype(np.uint64)}.get(x.dtype.kind, x.dtype)
    wide = FLOAT32 if is_half(x.dtype) else wide
    total = op.apply("Sum", op.cast(x, wide), op.inputs[1], keep_dims=op.attrs["keep_dims"])
    divide = "TruncateDiv" if x.dtype.kind in "iu" else "RealDiv"
    return [op.cast(op.apply(divide, total, count), x.dtype)]


@rule("L2Loss")
def l2_loss(op: ShardedOp) -> RuleResult:
    return op.blockwise([dims(op.inputs[0])], [()])


@rule("Cumsum Cumprod")
def scan(op: ShardedOp) -> RuleResult:
    labels = dims(op.inputs[0], whole=_axes(op))
    return op.blockwise([labels], [labels])


@rule("ArgMax ArgMin")
def arg_extreme(op: ShardedOp) -> RuleResult:
    """Each block names its winner, and the kernel picks among those, by the same rule for ties."""
    x = op.inputs[0]
    axis = op.axis(op.integers(1, 0), len(x.shape))
    parts, size = x.layout.parts[axis], x.shape[axis]
    if parts == 1:
        labels = dims(x, whole=[axis])
        return op.blockwise([labels], [labels[:axis] + labels[axis + 1 :]])
    if size == 0:
        return None
    which, index_type = op.read(1), op.attrs["output_type"]
    values: dict[Block, Array] = {}
    places: dict[Block, Array] = {}
    for block, array in x.blocks.items():
        if not array.shape[axis]:  # a stand-in, which is dropped below
            array = np.zeros((*array.shape[:axis], 1, *array.shape[axis + 1 :]), x.dtype)
        winner = np.expand_dims(op.kernel([array, which])[0], axis).astype(np.int64)
        values[block] = np.take_along_axis(array, winner, axis)
        places[block] = winner + x.box(block)[axis][0]
    shape = (*x.shape[:axis], parts, *x.shape[axis + 1 :])
    others = tuple(None if dim == axis else each for dim, each in enumerate(x.layout.sharding))
    finalists = op.relayout(Shards(x.layout, shape, x.dtype, values), others)
    indices = op.relayout(Shards(x.layout, shape, np.dtype(np.int64), places), others)
    filled = range(-(-size // -(-size // parts)))
    blocks = {}
    for block, array in finalists.blocks.items():
        winner = np.expand_dims(op.kernel([array.take(filled, axis), which])[0], axis)
        chosen = np.take_along_axis(indices.blocks[block], winner.astype(np.int64), axis)
        blocks[block[:axis] + block[axis + 1 :]] = chosen.squeeze(axis).astype(index_type)
    layout = op.layout(others[:axis] + others[axis + 1 :])
    return [Shards(layout, shape[:axis] + shape[axis + 1 :], index_type, blocks)]
