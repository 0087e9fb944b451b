"""Which host holds which block, and what must travel when a tensor changes its layout."""

from dataclasses import dataclass
from functools import lru_cache

from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Shape
from cluster.layout.layout import Block, Layout


@dataclass(frozen=True, slots=True)
class Hosts:
    """`count` hosts that each hold `devices_each` consecutive positions of a mesh."""

    count: int
    devices_each: int

    def devices(self, host: int) -> range:
        return range(host * self.devices_each, (host + 1) * self.devices_each)

    def host_of(self, device: int) -> int:
        return device // self.devices_each


@dataclass(frozen=True, slots=True)
class Move:
    """The elements `box` go from a block of the old layout into a block of the new one."""

    source: Block
    target: Block
    box: Box


@dataclass(frozen=True, slots=True)
class Relayout:
    """One host's share of a change of layout. Both ends list a pair's moves in the same order."""

    local: list[Move]
    sends: dict[int, list[Move]]
    receives: dict[int, list[Move]]
    is_local: bool  # on every host, so that all agree on whether to communicate


@lru_cache(maxsize=4096)
def plan_relayout(shape: Shape, old: Layout, new: Layout, hosts: Hosts, host: int) -> Relayout:
    """No host receives an element twice, or one that it already holds."""
    local: list[Move] = []
    sends: dict[int, list[Move]] = {}
    receives: dict[int, list[Move]] = {}
    is_local = True
    for receiver in range(hosts.count):
        devices = hosts.devices(receiver)
        held = set(old.blocks_on(devices))
        for target in new.blocks_on(devices):
            wanted = new.box(shape, target)
            for source in old.blocks_touching(shape, wanted):
                near = old.holder(source, near=devices[0])
                sender = receiver if source in held else hosts.host_of(near)
                is_local &= sender == receiver
                if host not in (sender, receiver):
                    continue
                box = boxes.overlap(wanted, old.box(shape, source))
                assert box is not None
                move = Move(source, target, box)
                if sender == receiver:
                    local.append(move)
                elif sender == host:
                    sends.setdefault(receiver, []).append(move)
                else:
                    receives.setdefault(sender, []).append(move)
    return Relayout(local, sends, receives, is_local)
