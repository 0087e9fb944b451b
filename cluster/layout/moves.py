"""What must travel when the blocks of one layout are filled from those of another."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from operator import itemgetter
from typing import Self, TypeAlias

from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Shape
from cluster.layout.hosts import Hosts
from cluster.layout.layout import Block, Layout

Ranges: TypeAlias = tuple[tuple[int, int], ...]  # one dimension's (start, stop), for each part


def even_ranges(size: int, parts: int) -> Ranges:
    step = -(-size // parts)
    return tuple((min(i * step, size), min((i + 1) * step, size)) for i in range(parts))


@dataclass(frozen=True, slots=True)
class Cuts:
    """The elements that each block of a layout stands for.

    Usually that is the layout's own rule. A slice or a reshape asks for other ranges, and so moves
    only the elements at the blocks' edges.
    """

    layout: Layout
    ranges: tuple[Ranges, ...]

    @classmethod
    def of(cls, layout: Layout, shape: Shape) -> Self:
        return cls(layout, tuple(map(even_ranges, shape, layout.parts)))

    def box(self, block: Block) -> Box:
        return tuple(ranges[part] for ranges, part in zip(self.ranges, block, strict=True))

    def touching(self, box: Box) -> Iterator[tuple[Block, Box]]:
        """The blocks that share elements with `box`, and which. The ranges must rise."""
        spans = (
            range(
                bisect_right(ranges, start, key=itemgetter(1)),
                bisect_left(ranges, stop, key=itemgetter(0)),
            )
            for ranges, (start, stop) in zip(self.ranges, box, strict=True)
        )
        for block in product(*spans):
            if (shared := boxes.overlap(box, self.box(block))) is not None:
                yield block, shared


@dataclass(frozen=True, slots=True)
class Move:
    """The elements `box` go from a block of the old layout into a block of the new one."""

    source: Block
    target: Block
    box: Box


@dataclass(frozen=True, slots=True)
class Moves:
    """One host's share. Both ends list a pair's moves in the same order."""

    targets: dict[Block, Box]
    local: list[Move]
    sends: dict[int, list[Move]]
    receives: dict[int, list[Move]]
    is_local: bool  # on every host, so that all agree on whether to communicate


@lru_cache(maxsize=4096)
def plan_moves(old: Cuts, new: Cuts, hosts: Hosts, host: int) -> Moves:
    """No host receives an element that it already holds."""
    local: list[Move] = []
    sends: dict[int, list[Move]] = {}
    receives: dict[int, list[Move]] = {}
    is_local = True
    for receiver in range(hosts.count):
        devices = hosts.devices(receiver)
        held = set(old.layout.blocks_on(devices))
        for target in new.layout.blocks_on(devices):
            for source, box in old.touching(new.box(target)):
                near = old.layout.holder(source, near=devices[0])
                sender = receiver if source in held else hosts.host_of(near)
                is_local &= sender == receiver
                move = Move(source, target, box)
                if sender == receiver == host:
                    local.append(move)
                elif sender == host:
                    sends.setdefault(receiver, []).append(move)
                elif receiver == host:
                    receives.setdefault(sender, []).append(move)
    targets = {block: new.box(block) for block in new.layout.blocks_on(hosts.devices(host))}
    return Moves(targets, local, sends, receives, is_local)
