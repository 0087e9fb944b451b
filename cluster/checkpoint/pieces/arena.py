"""Memory for the arrays that are read from files.

Most of a warm restore is the kernel's work on fresh pages, and huge pages take half as long. Most
shards are too small to have any, so in an arena they lie side by side in large mappings. Each array
still gives its own pages back when it goes.
"""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape

_SLAB_BYTES = 256 << 20  # of addresses: a page costs nothing until it is written
_SMALL_BYTES = 64 << 10
_AMPLE_BYTES = 32 << 20  # beside which the unused end of a huge page does not matter
_CACHE_LINE = 64
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)
_SMALL_PAGES = getattr(mmap, "MADV_NOHUGEPAGE", None)


def aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """On some processors, a read into NumPy's own alignment takes five times as long."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


class Arena:
    """Holds the arrays of one restore."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """A large array starts on a page, so JAX on the CPU takes it over without a copy."""
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        room = size + -size % mmap.PAGESIZE
        if self._slab is None or self._used + room > len(self._slab):
            try:
                self._slab = mmap.mmap(-1, max(room, _SLAB_BYTES), mmap.MAP_PRIVATE)
            except (OSError, OverflowError):
                raise MemoryError from None
            self._used = 0
        start, self._used = self._used, self._used + room
        pages = _Pages(self._slab, start, room)
        if start < _AMPLE_BYTES:  # after which the whole slab has the advice
            end = self._used if self._used < _AMPLE_BYTES else len(self._slab)
            _advise(self._slab, _HUGE_PAGES, 0, end)
        return np.asarray(pages)[:size].view(dtype).reshape(shape)


class _Pages:
    """The base of an array, and so of all its views. It outlives the last of them."""

    def __init__(self, slab: mmap.mmap, start: int, size: int) -> None:
        self._slab, self._start, self._size = slab, start, size
        self.__array_interface__ = np.frombuffer(slab, np.uint8, size, start).__array_interface__

    def __del__(self) -> None:
        _advise(self._slab, _SMALL_PAGES)  # or the kernel would in time fill the hole again
        _advise(self._slab, mmap.MADV_DONTNEED, self._start, self._size)


def _advise(slab: mmap.mmap, advice: int | None, *span: int) -> None:
    if advice is not None:
        with suppress(OSError):  # a kernel without huge pages
            slab.madvise(advice, *span)
