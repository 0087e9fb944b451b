"""Who reads which stored piece, and when its chunks are passed on. Every host plans alike.

A checksum covers a whole piece, so whoever reads any of it reads all of it. A piece that one or
two hosts need is read by them; any other is read by one, which passes it on.
"""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from cluster.checkpoint.tiling import split
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Shape
from cluster.layout import Block, Layout
from cluster.layout.hosts import Hosts
from cluster.layout.moves import Cuts

MOST_READERS = 2
ROUND_BYTES = 16 << 20  # what a host may send, and what it may receive, in one round
_CHUNKS_PER_ROUND = 4
_LEAST_CHUNK_BYTES = 16 << 10


@dataclass(frozen=True, slots=True)
class Wanted:
    """A tensor as it is stored, and as the job wants it."""

    name: str
    shape: Shape
    itemsize: int
    is_text: bool  # strings cannot be read in parts
    layout: Layout
    pieces: Sequence[Box]


@dataclass(frozen=True, slots=True)
class Relayed:
    tensor: Wanted
    piece: Box
    chunk_bytes: int


@dataclass(frozen=True, slots=True)
class Chunk:
    source: Relayed
    box: Box
    shares: Mapping[int, list[tuple[Block, Box]]]  # what each host's blocks take of it


@lru_cache(maxsize=256)
def _holders(layout: Layout, hosts: Hosts) -> dict[Block, list[int]]:
    holders: dict[Block, list[int]] = {}
    for host in range(hosts.count):
        for block in layout.blocks_on(hosts.devices(host)):
            holders.setdefault(block, []).append(host)
    return holders


@lru_cache(maxsize=1024)  # tensors of one shape are mostly cut alike
def _shares(
    layout: Layout, shape: Shape, hosts: Hosts, box: Box
) -> dict[int, list[tuple[Block, Box]]]:
    shares: dict[int, list[tuple[Block, Box]]] = {}
    holders = _holders(layout, hosts)
    for block, shared in Cuts.of(layout, shape).touching(box):
        for host in holders[block]:
            shares.setdefault(host, []).append((block, shared))
    return shares


def choose_relays(tensors: Sequence[Wanted], hosts: Hosts) -> dict[int, list[Relayed]]:
    """The pieces that each host reads for others. The least burdened that needs one gets it."""
    relays: dict[int, list[Relayed]] = {}
    burden: Counter[int] = Counter()
    for tensor in tensors if hosts.count > MOST_READERS else ():
        for piece in tensor.pieces:
            shares = _shares(tensor.layout, tensor.shape, hosts, piece)
            if len(shares) <= MOST_READERS:
                continue
            reader, size = min(shares, key=burden.__getitem__), boxes.size_of(piece)
            burden[reader] += size * tensor.itemsize
            copies = sum(map(_elements, shares.values())) // size
            chunk_bytes = max(ROUND_BYTES // _CHUNKS_PER_ROUND // copies, _LEAST_CHUNK_BYTES)
            relays.setdefault(reader, []).append(Relayed(tensor, piece, chunk_bytes))
    return relays


def rounds(relays: Mapping[int, list[Relayed]], hosts: Hosts) -> Iterator[dict[int, list[Chunk]]]:
    """Each round's chunks, by reader. No host sends or receives much over ROUND_BYTES in one."""
    queues = {reader: _chunks(pieces, hosts) for reader, pieces in relays.items()}
    waiting = deque((reader, next(queue)) for reader, queue in queues.items())
    while waiting:
        turn: dict[int, list[Chunk]] = {}
        incoming: Counter[int] = Counter()
        for _ in range(len(waiting)):
            reader, first = waiting.popleft()
            chunk: Chunk | None = first
            sent = 0
            while (
                chunk
                and sent < ROUND_BYTES
                and all(incoming[h] < ROUND_BYTES for h in chunk.shares)
            ):
                for host, share in chunk.shares.items():
                    size = _elements(share) * chunk.source.tensor.itemsize
                    incoming[host] += size
                    sent += size
                turn.setdefault(reader, []).append(chunk)
                chunk = next(queues[reader], None)
            if chunk:
                waiting.append((reader, chunk))
        yield turn


def _chunks(pieces: list[Relayed], hosts: Hosts) -> Iterator[Chunk]:
    for relayed in pieces:
        tensor, limit = relayed.tensor, max(1, relayed.chunk_bytes // relayed.tensor.itemsize)
        for box in [relayed.piece] if tensor.is_text else split(relayed.piece, limit):
            yield Chunk(relayed, box, _shares(tensor.layout, tensor.shape, hosts, box))


def _elements(share: list[tuple[Block, Box]]) -> int:
    return sum(boxes.size_of(box) for _, box in share)
