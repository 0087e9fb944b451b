"""What one rank sets aside for a save, and how ranks find out that theirs differ."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from cluster.checkpoint.distributed import kinds
from cluster.checkpoint.distributed.save_plan import Kind, Order, Writer
from cluster.checkpoint.formats.bundle.writer import TensorGroup
from cluster.checkpoint.leaves.handler import LeafShards, whole
from cluster.checkpoint.leaves.registry import Handlers
from cluster.checkpoint.leaves.staging import BufferPool, Staging
from cluster.checkpoint.pieces.checksum import fingerprint
from cluster.core import boxes, dtypes
from cluster.core.boxes import Box
from cluster.core.errors import Naming


class Provenance(Protocol):
    """Where a rank's mesh tensors came from."""

    def explain(self, other: Any) -> str:
        """Why their lineages differ from those of the rank that has `other`."""


class Offer(NamedTuple):
    """What rank 0 needs to know of a rank's snapshot."""

    digest: bytes  # equal on ranks that may commit together
    partition: kinds.Partition
    held: list[tuple[tuple[Box, ...], tuple[int, ...]]]  # by kind: boxes, and their devices
    own: dict[str, bytes]  # the values that each rank has for itself
    unheld: list[str]  # the tensors of which this rank has no shard


class Entry(NamedTuple):
    """What must be the same on every rank, of one tensor."""

    kind: str
    checksum: int | None = None
    lineage: int | None = None
    cure: str | None = None


class Snapshot:
    """Shards that nothing can change. Without a `pool`, the program must wait for the save."""

    def __init__(
        self, leaves: Mapping[str, Any], handlers: Handlers, pool: BufferPool | None
    ) -> None:
        self.names = sorted(leaves)
        self.tensors: dict[str, LeafShards] = {}
        self.check_lockstep: Callable[[], None] | None = None  # waits for XLA
        self.provenance: Provenance | None = None
        self.on_refusal: Callable[[], None] = lambda: None
        self.is_void = False  # the program has gone on, though nothing was copied
        staging = Staging(pool)
        for name in self.names:
            with Naming("save", name):
                self.tensors[name] = handlers.of(leaves[name]).take(leaves[name], staging)
        staging.finish()

    def offer(self, ranks: int) -> Offer:
        """For the save thread. It raises if this rank is out of step with the others."""
        if self.check_lockstep is not None:
            self.check_lockstep()
        tensors = list(self.tensors.values())
        partition, firsts = kinds.partition((t.dtype, t.holding, t.is_per_rank) for t in tensors)
        held = [(tensors[first].holding.boxes, tensors[first].holding.devices) for first in firsts]
        own = {name: t.arrays()[0].item() for name, t in self.tensors.items() if t.is_per_rank}
        told = repr([self.names, *(e[:3] for e in self.entries.values())] if ranks > 1 else ())
        digest = hashlib.blake2b(told.encode(errors="surrogatepass"), digest_size=16).digest()
        unheld = [name for name, t in self.tensors.items() if not t.holding.boxes]
        return Offer(digest, partition, held, own, unheld)

    def leave_uncompared(self, names: Collection[str]) -> None:
        """For tensors that lie on some of the ranks, since the others have no values to compare."""
        for name in self.entries.keys() & names:
            self.entries[name] = self.entries[name]._replace(checksum=None)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        labels: dict[tuple[Any, ...], str] = {}
        entries = {}
        for name, t in self.tensors.items():
            if (label := labels.get(key := (t.dtype, t.holding, t.is_per_rank))) is None:
                label = (
                    f"{dtypes.name_of(t.dtype)}{list(t.holding.shape)} sharded {t.holding.sharding}"
                )
                label = labels[key] = "a PerHost" if t.is_per_rank else label
            checksum = hash(tuple(map(fingerprint, t.arrays()))) if t.must_be_equal else None
            entries[name] = Entry(label, checksum, t.lineage, t.cure)
        return entries

    def kinds_of(self, offers: Sequence[Offer], partition: kinds.Partition) -> list[Kind]:
        """On rank 0, which takes over the values that each rank has for itself."""
        for name in offers[0].own:
            joined = np.array([offer.own[name] for offer in offers], object)
            arrays = [joined].copy
            self.tensors[name] = LeafShards(joined.dtype, whole(joined.shape), arrays)
        numbers, found = [kinds.kinds_in(offer.partition) for offer in offers], []
        for members in kinds.members(partition):
            name, holders = self.names[members[0]], dict[Box, list[Writer]]()
            dtype, holding = self.tensors[name][:2]
            if name in offers[0].own:
                holders[holding.boxes[0]] = [Writer(0, 0)]
            for rank, offer in enumerate(() if holders else offers):
                for box, device in zip(*offer.held[numbers[rank][members[0]]], strict=True):
                    holders.setdefault(box, []).append(Writer(rank, device))
            found.append(Kind(name, len(members), holding.shape, dtype, holders))
        return found

    def pieces(self, order: Order, members: Sequence[Sequence[int]]) -> TensorGroup:
        names = [self.names[at] for at in members[order.kind][order.start : order.stop]]
        dtype, holding = self.tensors[names[0]][:2]
        if 0 in holding.shape:
            arrays = [np.empty(holding.shape, dtype)] * len(names)
        else:
            position = holding.boxes.index(order.box)
            arrays = [self.tensors[name].arrays()[position] for name in names]
        if order.piece != order.box:
            arrays = [array[boxes.index(order.piece, order.box)] for array in arrays]
        return TensorGroup(names, holding.shape, order.piece, arrays)


def difference(
    first: tuple[Mapping[str, Entry], Provenance | None],
    other: tuple[Mapping[str, Entry], Provenance | None],
    noun: str,
    rank: int,
) -> str:
    """How the entries of `rank` differ from those of rank 0."""
    name = min(
        name
        for name in {*first[0], *other[0]}
        if first[0].get(name, ())[:3] != other[0].get(name, ())[:3]
    )
    ours, theirs = (entries.get(name, Entry("absent")) for entries, _ in (first, other))
    if ours.kind != theirs.kind:
        return (
            f"{name!r} is {ours.kind} on {noun} 0, but {theirs.kind} on {noun} {rank}: "
            "save the same state"
        )
    if ours.checksum == theirs.checksum and first[1] is not None:
        return f"{noun}s 0 and {rank} disagree: {name!r} {first[1].explain(other[1])}"
    cure = ours.cure or (
        f"run the same steps from the same seed on every {noun}, or put what differs in a PerHost "
        "or in a sharded tensor"
    )
    return (
        f"{name!r} has different values on {noun}s 0 and {rank}, and only one could be kept: {cure}"
    )
