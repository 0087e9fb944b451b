"""Passes stored pieces on, from the host that reads each to those that need a part of it.

No host knows what the others will send. In each round a reader cuts a batch into parcels. A small
parcel goes at once, since a host has room for one from every other. A large one is only offered,
and goes when its receiver asks for it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from cluster.checkpoint.distributed.restore_plan import Takers
from cluster.checkpoint.reader import Reader
from cluster.comm.channel import Channel
from cluster.comm.router import Router
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array
from cluster.core.errors import Error

BATCH_BYTES = 16 << 20
_CHUNKS_PER_BATCH = 4
_ROOM = 1.25  # in batches: what a host takes in one exchange
_LEAST_CHUNK_BYTES = 16 << 10
_BYTES_PER_PART = 512  # Python's, which outweigh a small part's own


class _Status(IntEnum):
    """Per-host status for one round, max-reduced across hosts."""

    DONE = 0
    READING = 1
    OFFERING = 2
    FAILED = 3


class Inbox(NamedTuple):
    """A tensor that is passed on: who wants which box, and this host's own arrays."""

    name: str  # in the checkpoint
    takers: Takers
    arrays: dict[Box, Array]

    @classmethod
    def of(cls, name: str, takers: Takers, held: Sequence[Box], arrays: Sequence[Array]) -> "Inbox":
        return cls(name, takers, dict(zip(held, arrays, strict=True)))


class _Share(NamedTuple):
    """What one box takes of a chunk."""

    box: Box
    in_chunk: Any
    in_box: Any
    takers: list[int]


@dataclass(slots=True)
class Parcel:
    parts: list[tuple[int, Box, Any, Array]] = field(default_factory=list)
    nbytes: int = 0


class Passing:
    """`pieces` are those that this host reads for others, and `tensors` are what it fills."""

    def __init__(
        self,
        reader: Reader,
        pieces: Iterable[tuple[int, Box]],
        tensors: Mapping[int, Inbox],
        channel: Channel,
    ) -> None:
        self._reader, self._pieces, self._tensors = reader, pieces, tensors
        self._channel, self._shares = channel, lru_cache(64)(_shares)
        self._router = Router(channel.size, channel.rank, channel)
        self._room = _ROOM * BATCH_BYTES
        self._state = _Status.READING
        self._failure: Error | None = None

    def run(self, signature: str) -> None:
        """Collective. Returns once every checksum has passed; else all hosts raise alike."""
        outbox: dict[int, Parcel] = {}
        chunks, highest = self._chunks(), int(_Status.READING)
        while highest != _Status.DONE:
            outbox = outbox or self._next_batch(chunks)
            highest, offers = self._send_or_offer(signature, outbox)
            if highest == _Status.FAILED:
                self._channel.on_every(signature, self._raise_failure)
            if highest == _Status.OFFERING:
                self._send_on_request(signature, outbox, offers)

    def _send_or_offer(
        self, signature: str, outbox: dict[int, Parcel]
    ) -> tuple[int, dict[int, int]]:
        """The highest state of any host, and the size of each parcel that this one is offered."""
        small = self._room / self._channel.size
        sends = {
            peer: outbox.pop(peer) if parcel.nbytes <= small else parcel.nbytes
            for peer, parcel in list(outbox.items())
        }
        state = max(self._state, _Status.OFFERING if outbox else _Status.DONE)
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

    def _next_batch(self, chunks: Iterator[tuple[int, Box, Array]]) -> dict[int, Parcel]:
        parcels: dict[int, Parcel] = defaultdict(Parcel)
        size = 0
        try:
            for number, chunk, values in chunks:
                for share in self._shares(self._tensors[number].takers, chunk):
                    part = values[share.in_chunk]
                    for host in share.takers:
                        parcels[host].parts.append((number, share.box, share.in_box, part))
                        parcels[host].nbytes += part.nbytes + _BYTES_PER_PART
                    size += (part.nbytes + _BYTES_PER_PART) * len(share.takers)
                if size >= BATCH_BYTES:
                    break
            else:
                self._state = _Status.DONE
        except Error as error:
            self._state, self._failure = _Status.FAILED, error
        self._place([parcels.pop(self._channel.rank, Parcel())])
        return parcels

    def _chunks(self) -> Iterator[tuple[int, Box, Array]]:
        for number, piece in self._pieces:
            name, takers, _ = self._tensors[number]
            copies = len(next(iter(takers.ranks.values())))
            size = max(BATCH_BYTES // _CHUNKS_PER_BATCH // copies, _LEAST_CHUNK_BYTES)
            for box, values in self._reader.stream(name, piece, size):
                yield number, box, values

    def _place(self, parcels: Iterable[Parcel]) -> None:
        for parcel in parcels:
            for number, box, index, part in parcel.parts:
                self._tensors[number].arrays[box][index] = part

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


def _shares(takers: Takers, chunk: Box) -> list[_Share]:
    return [
        _Share(box, boxes.index(part, chunk), boxes.index(part, box), takers.ranks[box])
        for box in takers.touching(chunk)
        if (part := boxes.overlap(box, chunk)) is not None
    ]
