"""What must travel when the blocks of one layout are filled from those of another."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from operator import itemgetter
from typing import Self, TypeAlias

from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Shape
from cluster.core.routes import FAN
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

    def spans(self, box: Box) -> list[range]:
        """In each dimension, the parts that may share elements with `box`. The ranges must rise."""
        return [
            range(
                bisect_right(ranges, start, key=itemgetter(1)),
                bisect_left(ranges, stop, key=itemgetter(0)),
            )
            for ranges, (start, stop) in zip(self.ranges, box, strict=True)
        ]

    def touching(self, box: Box) -> Iterator[tuple[Block, Box]]:
        """The blocks that share elements with `box`, and which."""
        for block in product(*self.spans(box)):
            if (shared := boxes.overlap(box, self.box(block))) is not None:
                yield block, shared


cuts_of = lru_cache(maxsize=4096)(Cuts.of)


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
    is_dense: bool  # hosts need too many blocks to fetch each from its holder


@lru_cache(maxsize=4096)
def plan_moves(old: Cuts, new: Cuts, hosts: Hosts, host: int) -> Moves:
    """No host receives an element that it already holds. It looks at each host once."""
    local: list[Move] = []
    sends: dict[int, list[Move]] = {}
    receives: dict[int, list[Move]] = {}
    is_local, needed = True, 0
    own = sorted(old.layout.blocks_on(hosts.devices(host)))
    for receiver in range(hosts.count):
        devices = hosts.devices(receiver)
        held = set(old.layout.blocks_on(devices))
        givable = [s for s in own if s not in held and _sender(old, s, devices, hosts) == host]
        for target in new.layout.blocks_on(devices):
            wanted = new.box(target)
            needed += math.prod(map(len, old.spans(wanted)))
            is_local = is_local and all(source in held for source, _ in old.touching(wanted))
            for source in givable:
                if (box := boxes.overlap(wanted, old.box(source))) is not None:
                    sends.setdefault(receiver, []).append(Move(source, target, box))
    devices = hosts.devices(host)
    targets = {block: new.box(block) for block in new.layout.blocks_on(devices)}
    for target, wanted in targets.items():
        for source, box in old.touching(wanted):
            if source in own:
                local.append(Move(source, target, box))
            else:
                sender = _sender(old, source, devices, hosts)
                receives.setdefault(sender, []).append(Move(source, target, box))
    return Moves(targets, local, sends, receives, is_local, needed > FAN * old.layout.mesh.size)


def _sender(old: Cuts, source: Block, receivers: Sequence[int], hosts: Hosts) -> int:
    return hosts.host_of(old.layout.holder(source, near=receivers[0]))
