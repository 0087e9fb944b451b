"""Tensors as PyTorch stores them: an offset and strides into a storage, which others may share.

A checksum covers a whole storage. So before a part of one is read, a pass over all of it tests
that checksum and notes one for each block. Every later read is tested against those.
"""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cluster.checkpoint.pieces.checksum import ZIP_CRC32, combine, crc32
from cluster.checkpoint.pieces.data_in import Extent, bad_checksum, opened, swap_bytes
from cluster.checkpoint.pieces.threads import SPAN_BYTES, run_all
from cluster.checkpoint.pieces.tiling import split
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.storage.files import expect_reads

BLOCK_BYTES = 128 << 10
WINDOW_BYTES = SPAN_BYTES  # of a storage that a thread holds at a time


@dataclass(frozen=True, slots=True)
class Strided:
    """Where a tensor's elements are in its storage, counted in elements. It is not empty."""

    dtype: np.dtype[Any]
    shape: Shape
    offset: int
    strides: tuple[int, ...]  # 0 along a dimension of size 1
    conjugated: bool = False
    negated: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_row_major(self) -> bool:
        """Whether its values are one run of the storage's bytes."""
        step = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and stride != step:
                return False
            step *= size
        return not (self.conjugated or self.negated)

    @property
    def interleaves(self) -> bool:
        """Whether steps along one dimension land within the reach of another, as after `unfold`."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if 0 < stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def span(self, box: Box) -> tuple[int, int]:
        """The offset and size of the storage's bytes from the box's first element to its last."""
        first = reach = 0
        for (start, stop), stride in zip(box, self.strides, strict=True):
            first += start * stride
            reach += (stop - start - 1) * stride
        return (self.offset + first) * self.dtype.itemsize, (reach + 1) * self.dtype.itemsize

    def cuts(self) -> list[Box]:
        """Boxes of at most WINDOW_BYTES that tile it, and follow on in the storage."""
        axes = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
        whole = tuple((0, self.shape[axis]) for axis in axes)
        parts = split(whole, WINDOW_BYTES // self.dtype.itemsize)
        return [tuple(bounds for _, bounds in sorted(zip(axes, p, strict=True))) for p in parts]

    def windows(self, box: Box) -> Iterator[Box]:
        """Parts of `box` that each span at most WINDOW_BYTES."""
        waiting = [box]
        while waiting:
            box = waiting.pop()
            if self.span(box)[1] <= WINDOW_BYTES:
                yield box
                continue
            axes = (axis for axis, (start, stop) in enumerate(box) if stop - start > 1)
            axis = max(axes, key=self.strides.__getitem__)
            start, stop = box[axis]
            halves = ((start + stop) // 2, stop), (start, (start + stop) // 2)
            waiting += [(*box[:axis], half, *box[axis + 1 :]) for half in halves]


class Storage:
    """A storage's bytes, any range of which can be read and checked. Threads may share it."""

    def __init__(self, extent: Extent) -> None:
        self._extent, self._lock = extent, threading.Lock()
        self._crcs: list[int] | None = None  # of each block
        self._is_sound = False

    def gather(self, view: Strided, box: Box, into: Array) -> None:
        """Fills `into` with that box of the view."""
        windows = view.windows(box)
        run_all([partial(self._gather, view, at, into[boxes.index(at, box)]) for at in windows])

    def _gather(self, view: Strided, box: Box, into: Array) -> None:
        stored = self._read(*view.span(box)).view(view.dtype)
        if self._extent.swapped:
            swap_bytes(stored)
        if view.conjugated and view.dtype.kind == "c":
            np.conjugate(stored, out=stored)
        if view.negated:
            np.negative(stored, out=stored)
        strides = [stride * view.dtype.itemsize for stride in view.strides]
        into[...] = np.ndarray(into.shape, view.dtype, stored.view(np.uint8).data, 0, strides)

    def _read(self, offset: int, size: int) -> Array:
        if self._extent.masked_crc is None:
            return self._fetch(offset, size)
        crcs, first = self._block_crcs(), offset // BLOCK_BYTES
        start = first * BLOCK_BYTES
        stored = self._fetch(start, -(-(offset + size) // BLOCK_BYTES) * BLOCK_BYTES - start)
        found = _crcs_of(stored)
        if found != crcs[first : first + len(found)]:
            raise bad_checksum(self._extent)
        return stored[offset - start : offset - start + size]

    def _block_crcs(self) -> list[int]:
        size = self._extent.size
        if size <= BLOCK_BYTES:
            assert self._extent.masked_crc is not None
            return [self._extent.masked_crc]
        with self._lock:
            if self._crcs is None:
                spans = run_all([partial(self._scan, at) for at in range(0, size, WINDOW_BYTES)])
                self._crcs = [crc for span in spans for crc in span]
                sizes = (min(BLOCK_BYTES, size - at) for at in range(0, size, BLOCK_BYTES))
                whole = combine(zip(self._crcs, sizes, strict=True), ZIP_CRC32.polynomial)
                self._is_sound = whole == self._extent.masked_crc
        if not self._is_sound:
            raise bad_checksum(self._extent)
        return self._crcs

    def _scan(self, offset: int) -> list[int]:
        return _crcs_of(self._fetch(offset, WINDOW_BYTES))

    def _fetch(self, offset: int, size: int) -> Array:
        """Up to the storage's end."""
        stored = np.empty(min(size, self._extent.size - offset), np.uint8)
        with opened(self._extent) as source:
            expect_reads(source, self._extent.offset + offset, len(stored))
            source.read_into(self._extent.offset + offset, stored.data)
        return stored


def _crcs_of(stored: Array) -> list[int]:
    return [crc32(stored.data[at : at + BLOCK_BYTES]) for at in range(0, len(stored), BLOCK_BYTES)]
