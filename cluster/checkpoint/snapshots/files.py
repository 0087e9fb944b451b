"""A part's files as chunks of memory, for the bundle's own writer and reader."""

import bisect
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple, TypeAlias

import numpy as np

from cluster.checkpoint.formats.bundle.writer import Destination
from cluster.core.dtypes import Array
from cluster.core.errors import DataLossError
from cluster.storage.base import Sink, Source

Chunks: TypeAlias = Sequence[Array]  # of bytes, in the order of their file
Data: TypeAlias = dict[str, Chunks]  # one host's data files, by the name of their part
_SMALL_BYTES = 64 << 10


class PartIndex(NamedTuple):
    """What is known of a part without its data."""

    table: bytes  # its index file
    size: int


class ChunkSink:
    """It refers to a read-only buffer, which must stay as it is until the chunks are taken."""

    def __init__(self) -> None:
        self._writes: dict[int, list[Array]] = {}

    def expect(self, total: int) -> None:
        return

    def write_at(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None:
        kept: list[bytes | memoryview] = []
        for is_large, group in groupby([memoryview(each) for each in buffers], _is_worth_sharing):
            alike = list(group)
            kept += alike if is_large else [b"".join(alike)]
        chunks = [np.frombuffer(each, np.uint8) for each in kept if len(each)]
        self._writes.setdefault(offset, []).extend(chunks)

    def sync(self) -> None:
        return

    def close(self) -> None:
        return

    def chunks(self) -> Chunks:
        return [chunk for offset in sorted(self._writes) for chunk in self._writes[offset]]


def _is_worth_sharing(buffer: memoryview) -> bool:
    return buffer.readonly and len(buffer) > _SMALL_BYTES


class ChunkSource:
    version = None

    def __init__(self, path: str, chunks: Chunks) -> None:
        self._path, self._chunks = path, chunks
        self._starts = [0, *accumulate(map(len, chunks))]
        self.size = self._starts[-1]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > self.size:
            raise DataLossError(f"{self._path} has only {self.size:,} bytes")
        rest, at = np.frombuffer(buffer, np.uint8), bisect.bisect_right(self._starts, offset) - 1
        while len(rest):
            part = self._chunks[at][offset - self._starts[at] :][: len(rest)]
            rest[: len(part)] = part
            rest, offset, at = rest[len(part) :], offset + len(part), at + 1

    def close(self) -> None:
        return


class MemoryFiles:
    """`Files`. It keeps what is written, and reads what `find` gives for a path."""

    takes_any_order = True

    def __init__(self, find: Callable[[str], Chunks] | None = None) -> None:
        self._find = find or (lambda path: self._sinks[path].chunks())
        self._sinks: dict[str, ChunkSink] = {}
        self._sources: dict[str, ChunkSource] = {}

    def create(self, path: str) -> Sink:
        sink = self._sinks[path] = ChunkSink()
        return sink

    def open(self, path: str) -> Source:
        if path not in self._sources:
            self._sources[path] = ChunkSource(path, self._find(path))
        return self._sources[path]

    @property
    def size(self) -> int:
        return sum(len(chunk) for sink in self._sinks.values() for chunk in sink.chunks())

    def parts(self) -> tuple[dict[str, PartIndex], Data]:
        """What was written at the places that `destination` gives."""
        files = {path: sink.chunks() for path, sink in self._sinks.items()}
        data = {name: chunks for name, chunks in files.items() if destination(name).index in files}
        indexes = {
            name: PartIndex(
                b"".join(map(bytes, files[destination(name).index])), sum(map(len, chunks))
            )
            for name, chunks in data.items()
        }
        return indexes, data


def destination(part: str) -> Destination:
    return Destination(part, f"{part}.index")
