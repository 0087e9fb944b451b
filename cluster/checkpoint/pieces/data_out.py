"""Moves arrays into a data file, taking their checksums and looking for NaNs on the way."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from cluster.checkpoint.pieces import nans, varint
from cluster.checkpoint.pieces.checksum import combine, crc32c, mask
from cluster.checkpoint.pieces.threads import SPAN_BYTES
from cluster.checkpoint.pieces.tiling import split
from cluster.core import boxes
from cluster.core.dtypes import Array
from cluster.storage.base import Sink

# One system call writes a chunk, which is still in the core's cache from the checksum.
CHUNK_BYTES = 1 << 20
_STRINGS_AT_ONCE = 1 << 14
_TINY_BYTES = 8 << 10  # up to here a copy costs less than a view


@dataclass(slots=True)
class _Span:
    """Arrays that follow on in the file, for one thread to write."""

    offset: int
    seeks_nans: bool
    arrays: list[Array] = field(default_factory=list)
    written: list[tuple[int, int]] = field(default_factory=list)  # each array's CRC and size
    with_nans: set[int] = field(default_factory=set)  # positions in `arrays`


class DataFile:
    """The layout of one data file: the arrays in the order given, with no padding."""

    def __init__(self, arrays: Sequence[Array], start: int = 0, seeks_nans: bool = False) -> None:
        self.size = start
        self._spans = [_Span(start, seeks_nans)]
        self._placed: list[tuple[int, int, int]] = []  # offset, size, parts
        span = self._spans[0]
        for array in arrays:
            offset, is_text = self.size, array.dtype.hasobject
            parts = [array] if is_text else _cut(array, SPAN_BYTES)
            for part in parts:
                if self.size - span.offset >= SPAN_BYTES:
                    self._spans.append(span := _Span(self.size, seeks_nans))
                span.arrays.append(part)
                self.size += _stored_size_of_strings(part) if is_text else part.nbytes
            self._placed.append((offset, self.size - offset, len(parts)))

    def tasks(self, sink: Sink, batch_bytes: int = 0) -> list[Callable[[], None]]:
        """In the order of the file. Each write gathers `batch_bytes`, and at most a chunk more."""
        least = batch_bytes or CHUNK_BYTES // 2
        return [partial(_write_span, sink, span, least) for span in self._spans]

    def written(self) -> Iterator[tuple[int, int, int]]:
        """Each array's offset, size and CRC, once the tasks have run."""
        parts = (part for span in self._spans for part in span.written)
        for offset, size, count in self._placed:
            crc = next(parts)[0] if count == 1 else combine([next(parts) for _ in range(count)])
            yield offset, size, crc

    def with_nans(self) -> Iterator[int]:
        """The positions of the arrays that hold a NaN, once the tasks have run."""
        parts = (at in span.with_nans for span in self._spans for at in range(len(span.arrays)))
        for position, (_, _, count) in enumerate(self._placed):
            if any([next(parts) for _ in range(count)]):  # noqa: C419  (each part is taken)
                yield position


class _Batcher:
    """Gathers small buffers into one write."""

    def __init__(self, sink: Sink, offset: int, least: int) -> None:
        self._sink, self._start, self.end, self._least = sink, offset, offset, least
        self._pending: list[bytes | memoryview] = []

    def add(self, buffer: bytes | memoryview) -> None:
        self._pending.append(buffer)
        self.end += len(buffer)
        if self.end - self._start >= self._least:
            self.flush()

    def flush(self) -> None:
        self._sink.write_at(self._start, self._pending)
        self._start, self._pending = self.end, []


def _cut(array: Array, limit: int) -> list[Array]:
    if array.nbytes <= limit:
        return [array]
    parts = split(boxes.whole(array.shape), limit // array.itemsize)
    return [array[boxes.index(box)] for box in parts]


def _write_span(sink: Sink, span: _Span, least: int) -> None:
    out, tiny = _Batcher(sink, span.offset, least), []
    for position, array in enumerate(span.arrays):
        start = out.end
        if array.dtype.hasobject:
            crc = _write_strings(out, array)
        elif array.nbytes <= _TINY_BYTES and array.dtype.isnative:
            out.add(content := array.tobytes())
            crc = crc32c(content)
            tiny.append(position)
        else:
            crc, has_nans = _write_numbers(out, array, span.seeks_nans)
            if has_nans:
                span.with_nans.add(position)
        span.written.append((crc, out.end - start))
    out.flush()
    if span.seeks_nans:
        span.with_nans.update(tiny[at] for at in nans.with_nans([span.arrays[at] for at in tiny]))


def _write_numbers(out: _Batcher, array: Array, seeks_nans: bool) -> tuple[int, bool]:
    crc, has_nans, seeks_nans = 0, False, seeks_nans and nans.can_be_nan(array.dtype)
    for chunk in _cut(array, CHUNK_BYTES):
        if not chunk.dtype.isnative:
            chunk = chunk.astype(chunk.dtype.newbyteorder("="))
        flat = chunk.ravel()  # a copy only if the chunk is strided
        # `Sink.expect` lets a sink keep a read-only view, so only the array's own memory is one.
        buffer = flat.view(np.uint8).data
        buffer = buffer.toreadonly() if np.may_share_memory(flat, array) else buffer
        crc = crc32c(buffer, crc)
        has_nans = has_nans or (seeks_nans and nans.has_nans(flat))
        out.add(buffer)
    return crc, has_nans


def _write_strings(out: _Batcher, array: Array) -> int:
    """In the form that `strings` describes, a few at a time."""
    crc = 0
    for batch in _batches(array):
        lengths = list(map(len, batch))
        widths = "".join("Q" if length >> 32 else "I" for length in lengths)
        crc = crc32c(struct.Struct("=" + widths).pack(*lengths), crc)
        out.add(b"".join(map(varint.encode, lengths)))
    for buffer in _bodies(array, struct.pack("=I", mask(crc))):
        crc = crc32c(buffer, crc)
        out.add(buffer)
    return crc


def _bodies(array: Array, checksum_of_lengths: bytes) -> Iterator[bytes | memoryview]:
    yield checksum_of_lengths
    for batch in _batches(array):
        if sum(map(len, batch)) <= CHUNK_BYTES:
            yield b"".join(batch)
            continue
        for item in batch:
            for start in range(0, len(item), CHUNK_BYTES):
                yield memoryview(item)[start : start + CHUNK_BYTES]


def _stored_size_of_strings(array: Array) -> int:
    return 4 + sum(len(varint.encode(length)) + length for length in map(len, array.flat))


def _batches(array: Array) -> Iterator[list[bytes]]:
    return (part.ravel().tolist() for part in _cut(array, _STRINGS_AT_ONCE * array.itemsize))
