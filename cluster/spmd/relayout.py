"""Moves a tensor's elements into the blocks of another layout."""

import numpy as np

from cluster.core import boxes
from cluster.core.dtypes import Array
from cluster.layout import Block, Layout
from cluster.layout.hosts import Hosts, Move, plan_relayout
from cluster.spmd.communicator import Communicator
from cluster.spmd.shards import Shards


def relayout(shards: Shards, layout: Layout, hosts: Hosts, host: int, link: Communicator) -> Shards:
    """Collective, unless every host already holds all that it needs."""
    if layout.sharding == shards.layout.sharding:
        return shards
    plan = plan_relayout(shards.shape, shards.layout, layout, hosts, host)

    def cut(move: Move) -> Array:
        return shards.blocks[move.source][boxes.index(move.box, shards.box(move.source))]

    arrived = [(move, cut(move)) for move in plan.local]
    if not plan.is_local:
        split = any(axis is not None for axis in layout.sharding)
        signature = f"relayout({shards} to {layout.sharding})" if split else f"gather({shards})"
        sends = {peer: [cut(move) for move in moves] for peer, moves in plan.sends.items()}
        for peer, parts in link.exchange(signature, sends, plan.receives).items():
            arrived += zip(plan.receives[peer], parts, strict=True)

    targets = {
        block: layout.box(shards.shape, block) for block in layout.blocks_on(hosts.devices(host))
    }
    blocks: dict[Block, Array] = {
        block: np.empty(boxes.shape_of(box), shards.dtype) for block, box in targets.items()
    }
    for move, part in arrived:
        blocks[move.target][boxes.index(move.box, targets[move.target])] = part
    return Shards(layout, shards.shape, shards.dtype, blocks)
