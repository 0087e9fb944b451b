"""Ops that work element by element."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.layout import Block
from cluster.layout.labels import Labels
from cluster.spmd.kernel_cache import ShardedKernel
from cluster.spmd.rules.table import RuleResult, dims, rule
from cluster.spmd.sharded_op import ShardedOp
from cluster.spmd.shards import Shards


def broadcast_labels(shapes: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    """Labels for each shape and for their broadcast: negative, counted from the right."""
    try:
        result = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = ", ".join(map(str, shapes))
        raise InvalidArgumentError(f"the shapes {listed} do not broadcast") from None
    labelled: list[Labels] = [
        tuple(dim if shape[dim] == result[dim] else None for dim in range(-len(shape), 0))
        for shape in shapes
    ]
    return labelled, tuple(range(-len(result), 0))


def _aligned(op: ShardedOp) -> ShardedKernel | None:
    """The usual case, which needs no split: tensors of one shape and layout, and scalars."""
    lead = max(op.inputs, key=lambda shards: len(shards.shape))
    shape, sharding = lead.shape, lead.layout.sharding
    if lead.is_whole or any(
        each.shape and (each.shape != shape or each.layout.sharding != sharding)
        for each in op.inputs
    ):
        return None
    layout, kernel, map_blocks = op.layout(sharding), op.kernel, op.device.context.map_blocks
    work = next(iter(lead.blocks.values())).nbytes * len(op.inputs)
    held, dtype = tuple(lead.blocks), cast(np.dtype[Any], op.call.output_dtypes[0])

    def plan(inputs: Sequence[Shards]) -> list[Shards]:
        def compute(at: Block) -> tuple[Block, Array]:
            arrays = []
            for each in inputs:
                arrays.append(each.blocks[at if each.shape else ()])
            return at, kernel(arrays)[0]

        return [Shards(layout, shape, dtype, dict(map_blocks(compute, held, work)))]

    return plan


@rule("""
    Abs Acos Asin Atan Cast Ceil CheckNumerics Cos Cosh Elu Erf Erfc Exp Expm1 Floor IsFinite IsInf
    IsNan LeakyRelu Log Log1p LogicalNot Neg OnesLike Reciprocal Relu Relu6 Rint Round Rsqrt Selu
    Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square StaticRegexFullMatch StopGradient
    Tan Tanh ZerosLike
    Add AddV2 Atan2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual
    LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual Pow RealDiv SelectV2
    SquaredDifference Sub TruncateDiv TruncateMod
""")
def broadcasting(op: ShardedOp) -> RuleResult:
    if not op.attrs.get("incompatible_shape_error", True):
        return None
    if (aligned := _aligned(op)) is not None:
        return aligned
    inputs, output = broadcast_labels([each.shape for each in op.inputs])
    return op.blockwise(inputs, [output])


@rule("""
    AddN ClipByValue EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad
    SigmoidGrad SoftplusGrad SqrtGrad StringJoin TanhGrad
""")
def of_one_shape(op: ShardedOp) -> RuleResult:
    if len({each.shape for each in op.inputs} - {()}) > 1:
        return None
    labels = [dims(each) for each in op.inputs]
    return _aligned(op) or op.blockwise(labels, [max(labels, key=len)])


@rule("Identity IdentityN")
def identity(op: ShardedOp) -> RuleResult:
    return [op.relayout(x, op.wanted(x.shape) or x.layout.sharding) for x in op.inputs]


def _channel(op: ShardedOp) -> int:
    rank = len(op.inputs[0].shape)
    return op.axis(1 if op.attrs["data_format"] == "NCHW" else -1, rank)


@rule("BiasAdd")
def bias_add(op: ShardedOp) -> RuleResult:
    labels = dims(op.inputs[0])
    return op.blockwise([labels, (_channel(op),)], [labels])


@rule("BiasAddGrad")
def bias_add_grad(op: ShardedOp) -> RuleResult:
    return op.blockwise([dims(op.inputs[0])], [(_channel(op),)])
