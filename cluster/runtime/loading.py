"""Fills this host's blocks from a checkpoint: from storage, and from the hosts that read it."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from cluster.checkpoint import Reader
from cluster.core import boxes, dtypes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array
from cluster.core.errors import DataLossError, Error, ResourceExhaustedError
from cluster.layout import Layout
from cluster.runtime.channel import Channel
from cluster.runtime.restore_plan import Chunk, Relayed, Wanted, choose_relays, rounds
from cluster.spmd import MeshDevice, Shards


def load(
    reader: Reader,
    choose_layouts: Callable[[Reader], Mapping[str, Layout]],
    device: MeshDevice,
    channel: Channel,
) -> dict[str, Shards]:
    """Collective. Returns once every checksum has passed on every host; else all raise alike."""
    loader = _Loader(reader, device)
    signature = f"restore({reader.path!r})"
    channel.on_every_host(signature, lambda: loader.read_own(choose_layouts(reader)))
    if loader.relays:
        signature = f"restore({reader.path!r}, layouts {loader.digest()})"
        for turn in rounds(loader.relays, device.hosts):
            loader.pass_on(turn, channel, signature)
        channel.on_every_host(signature, loader.raise_failure)
    return loader.tensors


class _Loader:
    def __init__(self, reader: Reader, device: MeshDevice) -> None:
        self._reader, self._device = reader, device
        self.tensors: dict[str, Shards] = {}
        self.relays: dict[int, list[Relayed]] = {}
        self._stream: tuple[Relayed, Iterator[tuple[Box, Array]]] | None = None
        self._failure: Error | None = None

    def read_own(self, layouts: Mapping[str, Layout]) -> None:
        wanted = [self._allocate(name, layouts[name]) for name in sorted(layouts)]
        self.relays = choose_relays(wanted, self._device.hosts)
        relayed: dict[str, set[Box]] = {}
        for pieces in self.relays.values():
            for each in pieces:
                relayed.setdefault(each.tensor.name, set()).add(each.piece)
        self._reader.read_into(
            request for each in wanted for request in self._requests(each, relayed.get(each.name))
        )

    def digest(self) -> str:
        text = repr([(name, shards.layout.sharding) for name, shards in self.tensors.items()])
        return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()

    def pass_on(self, turn: Mapping[int, list[Chunk]], channel: Channel, signature: str) -> None:
        host = self._device.host
        due = {
            reader: [(chunk, share) for chunk in chunks for share in chunk.shares.get(host, ())]
            for reader, chunks in turn.items()
        }
        # Both ends of every pair write, so that no reader runs ahead of a slow receiver.
        sends: dict[int, list[Array]] = {reader: [] for reader in due if due[reader]}
        for chunk in turn.get(host, ()):
            values = self._next_values(chunk)
            for peer, shares in chunk.shares.items():
                parts = sends.setdefault(peer, [])
                if values is not None:
                    parts += [values[boxes.index(box, chunk.box)] for _, box in shares]
        own = sends.pop(host, [])
        for reader, parts in (channel.exchange(signature, sends, sends) | {host: own}).items():
            # A reader that has failed sends fewer parts, and says why when the rounds are over.
            for (chunk, (block, box)), part in zip(due.get(reader, ()), parts, strict=False):
                shards = self.tensors[chunk.source.tensor.name]
                shards.blocks[block][boxes.index(box, shards.box(block))] = part

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _next_values(self, chunk: Chunk) -> Array | None:
        if self._failure is not None:
            return None
        source = chunk.source
        try:
            if self._stream is None or self._stream[0] is not source:
                chunks = self._reader.stream(source.tensor.name, source.piece, source.chunk_bytes)
                self._stream = source, chunks
            box, values = next(self._stream[1])
        except Error as error:
            self._failure = error
            return None
        assert box == chunk.box, "the reader and the plan cut a piece alike"
        return values

    def _allocate(self, name: str, layout: Layout) -> Wanted:
        info, pieces = self._reader.info(name), self._reader.pieces(name)
        assert isinstance(info.dtype, np.dtype)
        if missing := math.prod(info.shape) - sum(map(boxes.size_of, pieces)):
            raise DataLossError(
                f"{self._reader.path} lacks {missing:,} elements of tensor {name!r}: "
                "merge in every part of the save, or restore an earlier checkpoint"
            )
        held = self._device.local_boxes(layout, info.shape)
        try:
            blocks = {at: np.empty(boxes.shape_of(box), info.dtype) for at, box in held.items()}
        except (MemoryError, ValueError):
            self._reader.check_sizes(name)  # a damaged index may claim any size
            raise ResourceExhaustedError(
                f"{name!r}, of shape {info.shape}, does not fit in memory under the sharding "
                f"{layout.sharding}: split it over more hosts"
            ) from None
        self.tensors[name] = Shards(layout, info.shape, info.dtype, blocks)
        is_text = info.dtype == dtypes.STRING
        return Wanted(name, info.shape, info.dtype.itemsize, is_text, layout, pieces)

    def _requests(
        self, tensor: Wanted, relayed: set[Box] | None
    ) -> Iterator[tuple[str, Box, Array]]:
        shards = self.tensors[tensor.name]
        for block, array in shards.blocks.items():
            box = shards.box(block)
            if relayed is None:
                yield tensor.name, box, array
                continue
            for piece in tensor.pieces:
                if piece not in relayed and (shared := boxes.overlap(piece, box)) is not None:
                    yield tensor.name, shared, array[boxes.index(shared, box)]
