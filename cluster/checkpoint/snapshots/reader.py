"""Reads a snapshot as the bundle that its parts would merge into."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from cluster.checkpoint.commit.merging import MergedIndex
from cluster.checkpoint.distributed.disks import Disks
from cluster.checkpoint.formats.bundle.names import data_file
from cluster.checkpoint.formats.bundle.reader import BundleReader, Entries, Index, encode_header
from cluster.checkpoint.formats.bundle.table import LoadedTable
from cluster.checkpoint.reader import Needs, Reader
from cluster.checkpoint.snapshots.catalog import Copy, HeldSnapshot
from cluster.checkpoint.snapshots.files import ChunkSource, MemoryFiles, PartIndex


class Place(NamedTuple):
    """Of one shard of the bundle."""

    copy: Copy
    part: str
    rank: int | None  # one on the copy's node


class SnapshotReader(BundleReader):
    """It fetches a copy only to read from it, so planning a restore moves no data."""

    def __init__(self, name: str, entries: Entries, places: Mapping[int, Place]) -> None:
        self._places, opened = places, cache(lambda copy: copy.open())
        by_path: dict[str, Place] = {}
        files = MemoryFiles(lambda path: opened(by_path[path].copy)[by_path[path].part])
        super().__init__(name, dict(entries), files)
        count = self._index.shard_count
        by_path |= {data_file(name, shard, count): place for shard, place in places.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return SnapshotReader, (self.path, self._index.whole(), self._places)

    def subset(self, needs: Needs) -> Reader:
        shards = {self.shard_of(name, at) for name, places in needs.items() for at in places}
        places = {shard: self._places[shard] for shard in shards}
        return SnapshotReader(self.path, self._index.excerpt(needs), places)

    def nearest_rank(self, name: str, position: int) -> int | None:
        return self._places[self.shard_of(name, position)].rank


def entries_of(part: str, index: PartIndex) -> Entries:
    source = ChunkSource(part, [np.frombuffer(index.table, np.uint8)])
    return LoadedTable(part, source=source).entries


class MemoryDisks(Disks):
    """For one restore. Only rank 0 has the `snapshot`, and knows each rank's node."""

    def __init__(self, snapshot: HeldSnapshot | None, nodes: Sequence[str]) -> None:
        self._snapshot, self._nodes = snapshot, nodes

    @contextmanager
    def find(self, path: str) -> Iterator[tuple[Reader, object]]:
        assert self._snapshot is not None
        merged, places, ranks = MergedIndex(), dict[int, Place](), dict[str, list[int]]()
        for rank, node in enumerate(self._nodes):
            ranks.setdefault(node, []).append(rank)
        for host, (indexes, (copy, *_)) in enumerate(self._snapshot.shares):
            near = ranks.get(copy.node)
            for part, index in indexes.items():
                shard = merged.files[part] = len(places)
                places[shard] = Place(copy, part, near[host % len(near)] if near else None)
                merged.add(Index(part, entries_of(part, index)), (part, index.size))
        entries = {b"": encode_header(len(places), merged.big_endian), **merged.finish()}
        yield SnapshotReader(path, entries, places), None

    @contextmanager
    def read(self, reader: Reader, route: Any, rank: int) -> Iterator[Reader]:
        yield reader
