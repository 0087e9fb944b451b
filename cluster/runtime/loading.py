"""Fills this host's blocks from a checkpoint: from storage, and from the hosts that read it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from cluster.checkpoint import Reader
from cluster.checkpoint.formats.bundle.excerpts import excerpts
from cluster.checkpoint.formats.bundle.reader import BundleReader, Entries
from cluster.comm.channel import Channel
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, as_dtype
from cluster.core.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from cluster.layout import Block, Layout, Mesh
from cluster.runtime.disks import Disks, Found
from cluster.runtime.passing import Passing
from cluster.runtime.restore_plan import Duties, Kind, Plan
from cluster.spmd import MeshDevice, Shards

ChooseLayouts = Callable[[Reader], Mapping[str, Layout]]
# What a reader can meet when a later save removes or replaces the files that it is reading.
OVERTAKEN = (DataLossError, NotFoundError, FailedPreconditionError, UnavailableError)
MOST_RACES = 100


def outrun(directory: str) -> Error:
    return UnavailableError(
        f"{MOST_RACES} times in a row, the latest checkpoint in {directory} was removed before it "
        "could be read: raise `keep` in the job that saves there"
    )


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
        for _ in range(MOST_RACES):
            with self._cleanup:
                found, kinds = channel.on_first_host(
                    signature, lambda: self._plan(path, choose_layouts)
                )
                try:
                    self._read(signature, found, kinds)
                    return self._tensors
                except OVERTAKEN:
                    has_moved_on = partial(self._has_moved_on, path, found)
                    if not channel.on_first_host(signature, has_moved_on):
                        raise
            self._tensors, self._first = {}, None
        raise outrun(path)

    def _has_moved_on(self, path: str, found: Found) -> bool:
        """Whether `path` is a directory whose latest checkpoint is no longer the one found."""
        with suppress(Error), self._disks.find(path) as (now, _):
            return now.path != found.path
        return False

    def _read(self, signature: str, found: Found, kinds: list[Kind]) -> None:
        channel = self._channel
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
