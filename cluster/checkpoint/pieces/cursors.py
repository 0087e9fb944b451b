"""Reads stored pieces front to back, each exactly once, in bounded memory."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from cluster.checkpoint.pieces.arena import aligned
from cluster.checkpoint.pieces.data_in import (
    Extent,
    Location,
    bad_checksum,
    naming,
    opened,
    swap_bytes,
)
from cluster.checkpoint.pieces.threads import THREADS, run_all
from cluster.checkpoint.pieces.tiling import split
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array
from cluster.core.limits import check_fits
from cluster.storage.base import Source

_MAX_OPEN_FILES = 64


class Cursor:
    """A place in a stored piece. The checksum is tested before the last element is given."""

    def __init__(self, name: str, box: Box, dtype: np.dtype[Any], location: Location) -> None:
        self.name, self.box = name, box
        self._dtype, self._location = dtype, location
        self._size, self._taken, self._crc = boxes.size_of(box), 0, 0
        self._decoded: Array | None = None
        self._source: Source | None = None
        self._cleanup = ExitStack()

    @property
    def finished(self) -> bool:
        return self._taken == self._size

    @property
    def next_element(self) -> tuple[int, ...]:
        """In the tensor's coordinates."""
        rest, element = self._taken, []
        for start, stop in reversed(self.box):
            rest, step = divmod(rest, stop - start)
            element.append(start + step)
        return tuple(reversed(element))

    def take(self, part: Box) -> Array:
        """A fresh array for `part`, which must come next in the piece's row-major order."""
        first, count = self._taken, boxes.size_of(part)
        self._taken += count
        with naming(self.name):
            if isinstance(self._location, Extent):
                values = self._read(self._location, first, count)
            else:
                decoded = self._location.load() if self._decoded is None else self._decoded
                self._decoded = None if self.finished else decoded
                values = decoded[first : first + count].copy()
        return values.reshape(boxes.shape_of(part))

    def _read(self, extent: Extent, first: int, count: int) -> Array:
        values = aligned((count,), self._dtype)
        buffer = values.view(np.uint8).data
        if self._source is None:
            self._source = self._cleanup.enter_context(opened(extent))
        self._source.read_into(extent.offset + first * values.itemsize, buffer)
        if extent.masked_crc is not None:
            self._crc = extent.crc_kind.update(buffer, self._crc)
            if self.finished and extent.crc_kind.mask(self._crc) != extent.masked_crc:
                raise bad_checksum(extent)
        if extent.swapped:
            swap_bytes(values)
        return values

    def close(self) -> None:
        """Lets go of the file. The next `take` opens it again."""
        self._source = None
        self._cleanup.close()


def side_by_side(
    cursors: Sequence[Cursor], whole: Box, dtype: np.dtype[Any], limit: int
) -> Iterator[tuple[Box, Array]]:
    """The values of `split(whole, limit)`, from pieces that tile `whole` and are not empty.

    A chunk is a run of the tensor's row-major order, so what it shares with a piece is a run of
    that piece's, which starts where the chunk before left off. No cursor ever goes back.
    """
    waiting = [(cursor.next_element, number) for number, cursor in enumerate(cursors)]
    heapq.heapify(waiting)
    keep_open = len(cursors) <= _MAX_OPEN_FILES

    def take(cursor: Cursor, part: Box) -> Array:
        values = cursor.take(part)
        if cursor.finished or not keep_open:
            cursor.close()
        return values

    def fill(values: Array, chunk: Box, numbers: list[int]) -> None:
        for number in numbers:
            part = boxes.overlap(cursors[number].box, chunk)
            assert part is not None
            values[boxes.index(part, chunk)] = take(cursors[number], part)

    try:
        for chunk in split(whole, limit):
            last, due = tuple(stop - 1 for _, stop in chunk), []
            while waiting and waiting[0][0] <= last:
                due.append(heapq.heappop(waiting)[1])
            if len(due) == 1:
                values = take(cursors[due[0]], chunk)
            else:
                with naming(cursors[0].name):  # strings come as one chunk, of any size
                    check_fits(boxes.size_of(chunk) * dtype.itemsize)
                    values = np.empty(boxes.shape_of(chunk), dtype)
                shares = range(min(THREADS, len(due)))
                run_all([partial(fill, values, chunk, due[first::THREADS]) for first in shares])
            for number in due:
                if not cursors[number].finished:
                    heapq.heappush(waiting, (cursors[number].next_element, number))
            yield chunk, values
    finally:
        for cursor in cursors:
            cursor.close()
