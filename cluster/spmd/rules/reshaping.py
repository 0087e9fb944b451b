"""Ops that rearrange dimensions, or only ask about them."""

import math
from collections.abc import Callable, Iterator

from cluster.core import boxes
from cluster.core.dtypes import Shape
from cluster.layout.moves import Cuts, Ranges, even_ranges
from cluster.spmd.rules.table import RuleResult, dims, rule
from cluster.spmd.sharded_op import ShardedOp
from cluster.spmd.shards import Shards


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Runs of old and of new dimensions that hold the same elements. Sizes of 1 are in none."""
    olds = (dim for dim, size in enumerate(old) if size != 1)
    news = (dim for dim, size in enumerate(new) if size != 1)
    for first in olds:
        before, after = [first], [next(news)]
        while gap := math.prod(old[dim] for dim in before) - math.prod(new[dim] for dim in after):
            if gap < 0:
                before.append(next(olds))
            else:
                after.append(next(news))
        yield before, after


def _flat_ranges(shape: Shape, group: list[int], parts: int) -> Ranges:
    inner = math.prod(shape[dim] for dim in group[1:])
    return tuple((a * inner, b * inner) for a, b in even_ranges(shape[group[0]], parts))


def reshaping(op: ShardedOp, x: Shards, shape: Shape) -> Callable[[Shards], Shards]:
    """The plan for tensors like `x`, whose blocks are not read.

    A run of dimensions stays split along its first. Where blocks end elsewhere, edges move.
    """
    device, name = op.device, op.name
    if 0 in shape:
        return lambda x: device.whole(device.gather(x).reshape(shape))
    groups = list(_groups(x.shape, shape))
    old: list[str | None] = [None] * len(x.shape)
    new: list[str | None] = [None] * len(shape)
    for before, after in groups:
        axes = [axis for dim in before if (axis := x.layout.sharding[dim]) is not None]
        if axes:
            old[before[0]] = new[after[0]] = axes[0]
        if any(op.device.mesh.axes[axis] > 1 for axis in axes[1:]):
            op.device.note_gather(op.name, "merges two sharded dimensions", x)

    arranged, layout = op.layout(tuple(old)), op.layout(tuple(new))
    flat = op.layout(tuple(old[before[0]] for before, _ in groups))
    splits = list(zip(groups, flat.parts, strict=True))
    held = Cuts(flat, tuple(_flat_ranges(x.shape, group, n) for (group, _), n in splits))
    asked = Cuts(flat, tuple(_flat_ranges(shape, group, n) for (_, group), n in splits))
    size, edges_move = tuple(ranges[-1][1] for ranges in held.ranges), held != asked
    merges, unmerges = [], []
    for block in arranged.blocks_on(device.devices):
        at = tuple(block[before[0]] for before, _ in groups)
        parts = {after[0]: part for (_, after), part in zip(groups, at, strict=True)}
        made = tuple(parts.get(dim, 0) for dim in range(len(shape)))
        merges.append((block, at, boxes.shape_of(held.box(at))))
        unmerges.append((at, made, boxes.shape_of(layout.box(shape, made))))

    def reshaped(x: Shards) -> Shards:
        blocks = device.collectives.relayout(x, arranged).blocks
        blocks = {to: blocks[at].reshape(sizes) for at, to, sizes in merges}
        if edges_move:
            blocks = device.collectives.fetch(
                Shards(flat, size, x.dtype, blocks), asked, name, held
            )
        blocks = {to: blocks[at].reshape(sizes) for at, to, sizes in unmerges}
        return Shards(layout, shape, x.dtype, blocks)

    return reshaped


@rule("Reshape ExpandDims Squeeze")
def reshape(op: ShardedOp) -> RuleResult:
    reshaped = reshaping(op, op.inputs[0], op.preview(0)[0].shape)
    return lambda inputs: [reshaped(inputs[0])]


@rule("Shape ShapeN Size Rank")
def measure(op: ShardedOp) -> RuleResult:
    return list(map(op.device.whole, op.preview(*range(len(op.inputs)))))


@rule("EnsureShape")
def ensure_shape(op: ShardedOp) -> RuleResult:
    op.preview(0)
    return op.inputs


@rule("Transpose")
def transpose(op: ShardedOp) -> RuleResult:
    labels = dims(op.inputs[0])
    order = tuple(op.axis(axis, len(labels)) for axis in op.integers(1, 1))
    return op.blockwise([labels], [order]) if tuple(sorted(order)) == labels else None


@rule("Pack")
def pack(op: ShardedOp) -> RuleResult:
    labels = dims(op.inputs[0])
    axis = op.axis(op.attrs["axis"], len(labels) + 1)
    return op.blockwise([labels] * len(op.inputs), [(*labels[:axis], None, *labels[axis:])])


@rule("Tile")
def tile(op: ShardedOp) -> RuleResult:
    repeated = [dim for dim, times in enumerate(op.integers(1, 1)) if times != 1]
    labels = dims(op.inputs[0], whole=repeated)
    return op.blockwise([labels], [labels])


@rule("MatrixBandPart")
def band_part(op: ShardedOp) -> RuleResult:
    rank = len(op.inputs[0].shape)
    labels = dims(op.inputs[0], whole=[rank - 2, rank - 1])
    return op.blockwise([labels], [labels])
