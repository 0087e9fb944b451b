"""Moves arrays into a data file, taking their checksums on the way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from cluster.checkpoint import strings
from cluster.checkpoint.checksum import combine, crc32c
from cluster.checkpoint.storage import Sink
from cluster.checkpoint.threads import CHUNK_BYTES, SPAN_BYTES
from cluster.checkpoint.tiling import split
from cluster.core import boxes
from cluster.core.dtypes import STRING, Array


@dataclass(slots=True)
class _Span:
    """Arrays that follow on in the file, for one thread to write."""

    offset: int
    arrays: list[Array] = field(default_factory=list)
    crcs: list[int] = field(default_factory=list)


class DataFile:
    """The layout of one data file: the arrays in the order given, with no padding."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.size = 0
        self._spans = [_Span(0)]
        self._placed: list[tuple[int, int, int, int | None]] = []  # offset, size, parts, CRC
        for array in arrays:
            crc = None
            if array.dtype == STRING:
                stored, crc = strings.encode(array)
                array = np.frombuffer(stored, np.uint8)
            offset, parts = self.size, _cut(array, SPAN_BYTES)
            for part in parts:
                if self.size - self._spans[-1].offset >= SPAN_BYTES:
                    self._spans.append(_Span(self.size))
                self._spans[-1].arrays.append(part)
                self.size += part.nbytes
            self._placed.append((offset, array.nbytes, len(parts), crc))

    def tasks(self, sink: Sink) -> list[Callable[[], None]]:
        return [partial(_write_span, sink, span) for span in self._spans]

    def written(self) -> Iterator[tuple[int, int, int]]:
        """Each array's offset, size and CRC, once the tasks have run."""
        parts = (
            (crc, array.nbytes)
            for span in self._spans
            for crc, array in zip(span.crcs, span.arrays, strict=True)
        )
        for offset, size, count, known_crc in self._placed:
            crc = next(parts)[0] if count == 1 else combine([next(parts) for _ in range(count)])
            yield offset, size, crc if known_crc is None else known_crc


def _cut(array: Array, limit: int) -> list[Array]:
    if array.nbytes <= limit:
        return [array]
    parts = split(boxes.whole(array.shape), limit // array.itemsize)
    return [array[boxes.index(box)] for box in parts]


def _write_span(sink: Sink, span: _Span) -> None:
    offset, pending_bytes = span.offset, 0
    pending: list[memoryview] = []
    for array in span.arrays:
        crc = 0
        for chunk in _cut(array, CHUNK_BYTES):
            if not chunk.dtype.isnative:
                chunk = chunk.astype(chunk.dtype.newbyteorder("="))
            buffer = chunk.ravel().view(np.uint8).data  # a copy only if the chunk is strided
            crc = crc32c(buffer, crc)
            pending.append(buffer)
            pending_bytes += len(buffer)
            if pending_bytes >= CHUNK_BYTES // 2:
                sink.write_at(offset, pending)
                offset, pending_bytes, pending = offset + pending_bytes, 0, []
        span.crcs.append(crc)
    sink.write_at(offset, pending)
