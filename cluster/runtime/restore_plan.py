"""Who reads which stored piece. Host 0 plans for all, and tells each host only its own duties.

A checksum covers a whole piece, so whoever reads any of it reads all of it. A piece that one or
two hosts need is read by them; any other is read by one, which passes it on.
"""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cluster.checkpoint import Reader
from cluster.checkpoint.formats.bundle.excerpts import Needs
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Shape
from cluster.core.errors import DataLossError
from cluster.layout import Block, Layout, Sharding
from cluster.layout.hosts import Hosts
from cluster.layout.moves import cuts_of

MOST_READERS = 2


class Kind(NamedTuple):
    """Tensors that are stored alike and wanted alike."""

    names: list[str]
    shape: Shape
    dtype: np.dtype[Any]
    axes: tuple[tuple[str, int], ...]  # under JAX, not always those of the job's mesh
    sharding: Sharding
    is_passed_on: bool  # in part, at least


@dataclass(slots=True)
class Duties:
    """One host's. Of a kind that is not passed on, it simply reads its blocks."""

    for_itself: dict[int, list[Box]] = field(default_factory=dict)  # by the number of the kind
    for_others: list[tuple[str, Box]] = field(default_factory=list)


class Plan:
    """It takes time in proportion to the stored pieces, however many hosts need each."""

    def __init__(self, reader: Reader, layouts: Mapping[str, Layout], hosts: Hosts) -> None:
        self.kinds: list[Kind] = []
        self.duties = [Duties() for _ in range(hosts.count)]
        self.needs: dict[str, Needs] = {}
        self._reader, self._hosts = reader, hosts
        self._burdens = [(0, host) for host in range(hosts.count)]  # a heap, of bytes to pass on
        alike: dict[tuple[Any, ...], list[str]] = {}
        for name in sorted(layouts):
            key = (reader.info(name), reader._tiling(name), layouts[name])
            alike.setdefault(key, []).append(name)
        for names in alike.values():
            self._add(names, layouts[names[0]])

    def _add(self, names: list[str], layout: Layout) -> None:
        info, tiling = self._reader.info(names[0]), self._reader._tiling(names[0])
        assert isinstance(info.dtype, np.dtype)
        if missing := math.prod(info.shape) - tiling.size:
            raise DataLossError(
                f"{self._reader.path} lacks {missing:,} elements of tensor {names[0]!r}: "
                "merge in every part of the save, or restore an earlier checkpoint"
            )
        direct: dict[int, list[int]] = {}
        passed_on = []
        for position, piece in enumerate(tiling.pieces):
            if (readers := _few_takers(layout, info.shape, self._hosts, piece)) is None:
                passed_on.append((position, piece, boxes.size_of(piece) * info.dtype.itemsize))
            for host in readers or ():
                direct.setdefault(host, []).append(position)
        for host, positions in direct.items() if passed_on else ():
            self.duties[host].for_itself[len(self.kinds)] = [tiling.pieces[at] for at in positions]
        axes = tuple(layout.mesh.axes.items())
        self.kinds.append(
            Kind(names, info.shape, info.dtype, axes, layout.sharding, bool(passed_on))
        )
        for name in names:
            self.needs[name] = self._deal(name, passed_on, direct) if passed_on else direct

    def _deal(self, name: str, passed_on: list[tuple[int, Box, int]], direct: Needs) -> Needs:
        """Each piece goes to the host that has least to pass on so far."""
        needs = {host: list(positions) for host, positions in direct.items()}
        for position, piece, size in passed_on:
            burden, host = self._burdens[0]
            heapq.heapreplace(self._burdens, (burden + size, host))
            self.duties[host].for_others.append((name, piece))
            needs.setdefault(host, []).append(position)
        return needs


@lru_cache(maxsize=256)
def holders_of(layout: Layout, hosts: Hosts) -> dict[Block, list[int]]:
    holders: dict[Block, list[int]] = {}
    for host in range(hosts.count):
        for block in layout.blocks_on(hosts.devices(host)):
            holders.setdefault(block, []).append(host)
    return holders


def _few_takers(layout: Layout, shape: Shape, hosts: Hosts, piece: Box) -> set[int] | None:
    """The hosts that need some of `piece`, or None if they are too many to read it themselves."""
    takers: set[int] = set()
    if not boxes.size_of(piece):
        return takers
    cuts, holders = cuts_of(layout, shape), holders_of(layout, hosts)
    if math.prod(map(len, cuts.spans(piece))) > MOST_READERS * hosts.devices_each:
        return None
    for block, _ in cuts.touching(piece):
        takers.update(holders[block][: MOST_READERS + 1])
    return takers if len(takers) <= MOST_READERS else None
