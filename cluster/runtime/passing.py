"""Passes stored pieces on, from the host that reads each to those that need a part of it.

No host knows what the others will send. In each round a reader cuts a batch into parcels. A small
parcel goes at once, since a host has room for one from every other. A large one is only offered,
and goes when its receiver asks for it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from cluster.checkpoint import Reader
from cluster.comm.channel import Channel
from cluster.comm.router import Router
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import Error
from cluster.layout import Block, Layout
from cluster.layout.hosts import Hosts
from cluster.layout.moves import cuts_of
from cluster.runtime.restore_plan import holders_of
from cluster.spmd import Shards

BATCH_BYTES = 16 << 20
_CHUNKS_PER_BATCH = 4
_ROOM = 1.25  # in batches: what a host takes in one exchange
_LEAST_CHUNK_BYTES = 16 << 10
_BYTES_PER_PART = 512  # Python's, which outweigh a small part's own


class _State(IntEnum):
    """A host's, in one round. All go by the highest."""

    DONE = 0
    READING = 1
    OFFERING = 2
    FAILED = 3


class _Share(NamedTuple):
    """What one block takes of a chunk."""

    block: Block
    in_chunk: Any
    in_block: Any
    takers: list[int]


@dataclass(slots=True)
class Parcel:
    parts: list[tuple[str, Block, Any, Array]] = field(default_factory=list)
    nbytes: int = 0


class Passing:
    """`pieces` are those that this host reads for others, and `tensors` are what it fills."""

    def __init__(
        self,
        reader: Reader,
        pieces: Iterable[tuple[str, Box]],
        tensors: Mapping[str, Shards],
        hosts: Hosts,
        channel: Channel,
    ) -> None:
        self._reader, self._pieces, self._tensors = reader, pieces, tensors
        self._hosts, self._channel = hosts, channel
        self._router = Router(hosts.count, channel.host, channel)
        self._room = _ROOM * BATCH_BYTES
        self._state = _State.READING
        self._failure: Error | None = None

    def run(self, signature: str) -> None:
        """Collective. Returns once every checksum has passed; else all hosts raise alike."""
        outbox: dict[int, Parcel] = {}
        chunks, highest = self._chunks(), int(_State.READING)
        while highest != _State.DONE:
            outbox = outbox or self._next_batch(chunks)
            highest, offers = self._send_or_offer(signature, outbox)
            if highest == _State.FAILED:
                self._channel.on_every_host(signature, self._raise_failure)
            if highest == _State.OFFERING:
                self._send_on_request(signature, outbox, offers)

    def _send_or_offer(
        self, signature: str, outbox: dict[int, Parcel]
    ) -> tuple[int, dict[int, int]]:
        """The highest state of any host, and the size of each parcel that this one is offered."""
        small = self._room / self._hosts.count
        sends = {
            peer: outbox.pop(peer) if parcel.nbytes <= small else parcel.nbytes
            for peer, parcel in list(outbox.items())
        }
        state = max(self._state, _State.OFFERING if outbox else _State.DONE)
        heard, highest = self._router.spread(signature, sends, int(state))
        self._place(each for each in heard.values() if isinstance(each, Parcel))
        return highest, {peer: each for peer, each in heard.items() if isinstance(each, int)}

    def _send_on_request(
        self, signature: str, outbox: dict[int, Parcel], offers: Mapping[int, int]
    ) -> None:
        # All favor the same readers, so that those soon have their hands free for a new batch.
        answers, room = dict.fromkeys(offers, False), self._room
        for peer in sorted(offers):
            if offers[peer] <= room or room == self._room:
                answers[peer], room = True, room - offers[peer]
        asked = self._router.swap(signature, answers, list(outbox))
        sends = {peer: outbox.pop(peer) for peer, wants in asked.items() if wants}
        senders = [peer for peer, wanted in answers.items() if wanted]
        self._place(self._channel.exchange(signature, sends, senders).values())

    def _next_batch(self, chunks: Iterator[tuple[str, Box, Array]]) -> dict[int, Parcel]:
        parcels: dict[int, Parcel] = defaultdict(Parcel)
        size = 0
        try:
            for name, chunk, values in chunks:
                shards = self._tensors[name]
                for share in _shares(shards.layout, shards.shape, self._hosts, chunk):
                    part = values[share.in_chunk]
                    for host in share.takers:
                        parcels[host].parts.append((name, share.block, share.in_block, part))
                        parcels[host].nbytes += part.nbytes + _BYTES_PER_PART
                    size += (part.nbytes + _BYTES_PER_PART) * len(share.takers)
                if size >= BATCH_BYTES:
                    break
            else:
                self._state = _State.DONE
        except Error as error:
            self._state, self._failure = _State.FAILED, error
        self._place([parcels.pop(self._channel.host, Parcel())])
        return parcels

    def _chunks(self) -> Iterator[tuple[str, Box, Array]]:
        for name, piece in self._pieces:
            holders = holders_of(self._tensors[name].layout, self._hosts)
            copies = len(next(iter(holders.values())))
            size = max(BATCH_BYTES // _CHUNKS_PER_BATCH // copies, _LEAST_CHUNK_BYTES)
            for box, values in self._reader.stream(name, piece, size):
                yield name, box, values

    def _place(self, parcels: Iterable[Parcel]) -> None:
        for parcel in parcels:
            for name, block, index, part in parcel.parts:
                self._tensors[name].blocks[block][index] = part

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


@lru_cache(maxsize=64)
def _shares(layout: Layout, shape: Shape, hosts: Hosts, chunk: Box) -> list[_Share]:
    cuts, holders = cuts_of(layout, shape), holders_of(layout, hosts)
    return [
        _Share(block, boxes.index(box, chunk), boxes.index(box, cuts.box(block)), holders[block])
        for block, box in cuts.touching(chunk)
    ]
