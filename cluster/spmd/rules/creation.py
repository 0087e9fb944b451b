"""Ops that make a tensor. Each device makes only its block of the layout that is wanted."""

import numpy as np

from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.eager.call import Runner
from cluster.eager.kernels.random import sample_box
from cluster.layout.labels import Where
from cluster.spmd.rules.elementwise import broadcast_labels
from cluster.spmd.rules.table import RuleResult, dims, rule
from cluster.spmd.sharded_op import ShardedOp


def _shape(op: ShardedOp, index: int) -> Shape | None:
    """None for what is not a shape, which the kernel then explains."""
    shape = op.constant(index)
    return tuple(shape) if len(op.inputs[index].shape) == 1 and min(shape, default=0) >= 0 else None


def _box(where: Where, rank: int) -> Box:
    return tuple(where[dim] for dim in range(-rank, 0))


def _sizes(shape: Shape) -> dict[object, int]:
    return {dim: shape[dim] for dim in range(-len(shape), 0)}


@rule("BroadcastTo Fill")
def broadcast_to(op: ShardedOp) -> RuleResult:
    data = 0 if op.name == "BroadcastTo" else 1
    x, shape = op.inputs[data], _shape(op, 1 - data)
    if shape is None or (op.name == "Fill" and x.shape):
        return None
    (labels, target), output = broadcast_labels([x.shape, shape])
    if target != output:
        return None

    def local(kernel: Runner, arrays: list[Array], where: Where) -> list[Array]:
        return [np.broadcast_to(arrays[data], boxes.shape_of(_box(where, len(shape))))]

    return op.blockwise([None] * data + [labels], [output], local, sizes=_sizes(shape))


@rule("""
    StatelessRandomNormal StatelessRandomUniform StatelessRandomUniformInt StatelessTruncatedNormal
""")
def stateless_random(op: ShardedOp) -> RuleResult:
    """An element depends only on the seed and its place, so every mesh makes the same tensor."""
    if (shape := _shape(op, 0)) is None:
        return None
    name, dtype = op.name, op.attrs["dtype"]

    def local(kernel: Runner, arrays: list[Array], where: Where) -> list[Array]:
        _, seed, *others = arrays
        box = _box(where, len(shape))
        return [sample_box(name, shape, seed, dtype, box, *others)]

    return op.blockwise([], [tuple(_sizes(shape))], local, sizes=_sizes(shape))


@rule("OneHot")
def one_hot(op: ShardedOp) -> RuleResult:
    indices, _, on, off = op.inputs
    depth = op.integers(1, 0)
    if depth < 0 or on.shape or off.shape or op.attrs["axis"] < -1:
        return None
    labels = dims(indices)
    axis = op.axis(op.attrs["axis"], len(labels) + 1)

    def local(kernel: Runner, arrays: list[Array], where: Where) -> list[Array]:
        classes = np.arange(*where["class"]).reshape(-1, *[1] * (len(labels) - axis))
        return [np.where(np.expand_dims(arrays[0], axis) == classes, arrays[2], arrays[3])]

    output = (*labels[:axis], "class", *labels[axis:])
    return op.blockwise([labels], [output], local, sizes={"class": depth})
