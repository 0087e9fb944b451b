"""Fills this host's blocks from a checkpoint: from storage, and from the hosts that read it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from cluster.checkpoint import Reader
from cluster.checkpoint.bundle import BundleReader, Entries
from cluster.checkpoint.excerpts import excerpts
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, as_dtype
from cluster.core.errors import ResourceExhaustedError
from cluster.layout import Block, Layout, Mesh
from cluster.runtime.channel import Channel
from cluster.runtime.disks import Disks, Found
from cluster.runtime.passing import Passing
from cluster.runtime.restore_plan import Duties, Kind, Plan
from cluster.spmd import MeshDevice, Shards

ChooseLayouts = Callable[[Reader], Mapping[str, Layout]]


class Loader:
    """For one restore. Only host 0 sees the whole index, so all restore the same checkpoint."""

    def __init__(self, device: MeshDevice, channel: Channel, disks: Disks) -> None:
        self._device, self._channel, self._disks = device, channel, disks
        self._tensors: dict[str, Shards] = {}
        self._cleanup = ExitStack()
        self._first: Reader | None = None  # host 0's
        self._orders: list[tuple[Duties, Entries | None]] = []  # by host, and only on host 0

    def load(self, signature: str, path: str, choose_layouts: ChooseLayouts) -> dict[str, Shards]:
        """Collective. Returns once every checksum has passed on every host; else all raise alike.

        Only host 0 calls `choose_layouts`, so `signature` must cover all that it depends on.
        """
        channel = self._channel
        with self._cleanup:
            found, kinds = channel.on_first_host(
                signature, lambda: self._plan(path, choose_layouts)
            )
            duties, excerpt = channel.scatter(signature, self._orders)
            self._orders = []

            def read_own() -> Reader:
                reader = self._first or self._disks.open(found, channel.host, excerpt)
                self._cleanup.enter_context(reader)
                reader.read_into(self._requests(kinds, duties))
                return reader

            reader = channel.on_every_host(signature, read_own)
            if any(kind.is_passed_on for kind in kinds):
                hosts = self._device.hosts
                Passing(reader, duties.for_others, self._tensors, hosts, channel).run(signature)
        return self._tensors

    def _plan(self, path: str, choose_layouts: ChooseLayouts) -> tuple[Found, list[Kind]]:
        found, reader = self._cleanup.enter_context(self._disks.find(path))
        self._first, hosts = reader, self._device.hosts
        plan = Plan(reader, choose_layouts(reader), hosts)
        cut = {}
        if isinstance(reader, BundleReader) and hosts.count > 1:
            cut = excerpts(reader._index, plan.needs, range(1, hosts.count))
        self._orders = [(duties, cut.get(host)) for host, duties in enumerate(plan.duties)]
        return found, plan.kinds

    def _requests(self, kinds: list[Kind], duties: Duties) -> Iterator[tuple[str, Box, Array]]:
        """Makes this host's blocks, and says what it reads into each."""
        for number, kind in enumerate(kinds):
            layout, dtype = self._layout(kind), as_dtype(kind.dtype)  # not an unpickled twin of it
            assert isinstance(dtype, np.dtype)
            held = self._device.local_boxes(layout, kind.shape)
            shapes = {block: boxes.shape_of(box) for block, box in held.items()}
            pieces = duties.for_itself.get(number, []) if kind.is_passed_on else None
            reads = _reads(held, pieces)
            for name in kind.names:
                try:
                    blocks = {block: np.empty(shape, dtype) for block, shape in shapes.items()}
                except (MemoryError, ValueError):
                    raise self._too_large(name, kind) from None
                self._tensors[name] = Shards(layout, kind.shape, dtype, blocks)
                for block, box, within in reads:
                    yield name, box, blocks[block] if within is None else blocks[block][within]

    def _layout(self, kind: Kind) -> Layout:
        if kind.axes == tuple(self._device.mesh.axes.items()):
            return self._device.layout(kind.sharding)
        return Layout(Mesh(dict(kind.axes)), kind.sharding)

    def _too_large(self, name: str, kind: Kind) -> ResourceExhaustedError:
        if self._first is not None:  # only it knows every piece, and its error comes first
            self._first.check_sizes(name)  # a damaged index may claim any size
        return ResourceExhaustedError(
            f"{name!r}, of shape {kind.shape}, does not fit in memory under the sharding "
            f"{kind.sharding}: split it over more hosts"
        )


def _reads(held: Mapping[Block, Box], pieces: list[Box] | None) -> list[tuple[Block, Box, Any]]:
    """What the blocks take from `pieces`, or else from anywhere, and where in a block it goes."""
    return [
        (block, part, None if part == box else boxes.index(part, box))
        for block, box in held.items()
        for piece in ([box] if pieces is None else pieces)
        if (part := boxes.overlap(piece, box)) is not None
    ]
