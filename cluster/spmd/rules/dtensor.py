"""DTensor's ops, which name their layouts. Those must be on a mesh with the device's axes."""

import numpy as np

from cluster.core.errors import InvalidArgumentError
from cluster.layout import Layout
from cluster.spmd.rules.table import RuleResult, rule
from cluster.spmd.sharded_op import ShardedOp
from cluster.spmd.shards import Shards


def _laid_out(op: ShardedOp, shards: Shards, text: str) -> Shards:
    layout, mesh = Layout.from_string(text), op.device.mesh
    if layout.mesh.axes != mesh.axes:
        raise InvalidArgumentError(f"{layout} is not on {mesh}: use that mesh, or run on a CPU")
    return op.relayout(shards, op.device.layout_for(layout.sharding, shards.shape).sharding)


@rule("Relayout")
def relayout(op: ShardedOp) -> RuleResult:
    return [_laid_out(op, op.inputs[0], op.attrs["layout"])]


@rule("RelayoutLike")
def relayout_like(op: ShardedOp) -> RuleResult:
    value, like = op.inputs
    return [op.relayout(value, op.device.layout_for(like.layout.sharding, value.shape).sharding)]


@rule("CopyToMesh")
def copy_to_mesh(op: ShardedOp) -> RuleResult:
    return op.inputs


@rule("DTensorRestoreV2")
def restore(op: ShardedOp) -> RuleResult:
    arrays = op.kernel([op.read(index) for index in range(3)])
    pairs = zip(arrays, op.attrs["input_layouts"], strict=True)
    return [_laid_out(op, op.device.whole(array), text) for array, text in pairs]


@rule("DTensorShardedPrefix")
def sharded_prefix(op: ShardedOp) -> RuleResult:
    """It needs only the shape of a block, so nothing is gathered."""
    blocks = [
        np.broadcast_to(np.zeros((), each.dtype), each.layout.local_shape(each.shape))
        for each in op.inputs[5:]
    ]
    return list(map(op.device.whole, op.kernel([*map(op.read, range(5)), *blocks])))
