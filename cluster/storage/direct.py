"""Writes and reads large files past the page cache, on Linux.

A checkpoint is written once and seldom read. Going through the cache costs the kernel a page for
every 4 KiB, takes that time from training, and evicts the training data. Direct transfers must be
whole, aligned pages, so the bytes pass through a staging buffer.
"""

import errno
import fcntl
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from cluster.core.errors import InternalError
from cluster.storage import linux

LEAST_BYTES = 16 << 20  # a smaller file is done before the set-up pays
STAGING_BYTES = 4 << 20
_COPIED_WITH_GIL = 64 << 10  # bytes
PAGE = mmap.PAGESIZE
_O_DIRECT: int = getattr(os, "O_DIRECT", 0)
_thread = threading.local()


@dataclass(slots=True)
class _Shared:
    """A page that several writes share. The one that completes it takes it to the disk."""

    missing: int = PAGE
    content: bytearray = field(default_factory=lambda: bytearray(PAGE))


class DirectFile:
    """Every byte is written once, in any order, by any thread. Failures are OSErrors."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size, self._missing = descriptor, size, size + -size % PAGE
        self._lock = threading.Lock()
        self._shared = {size - size % PAGE: _Shared(size % PAGE)}  # the last page is padded

    @classmethod
    def over(cls, descriptor: int, size: int) -> "DirectFile | None":
        """For a new file. None where it would not pay, or the file system cannot do it."""
        if size < LEAST_BYTES:
            return None
        # Writes that extend a file take turns. A full disk is left for the plain writes to report.
        if not (linux.allocate(descriptor, size + -size % PAGE) and _set_direct(descriptor, True)):
            os.ftruncate(descriptor, 0)
            return None
        return cls(descriptor, size)

    def write_at(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None:
        staging = _staging()
        for group in regrouped(buffers, len(staging) - PAGE):
            start = stop = offset % PAGE
            for view in group:
                if len(view) < _COPIED_WITH_GIL:
                    staging[stop : stop + len(view)] = view
                else:  # or a background save would keep the program waiting for the GIL
                    np.asarray(staging[stop : stop + len(view)])[...] = np.asarray(view)
                stop += len(view)
            self._send(staging, offset - start, start, stop)
            offset += stop - start

    def finish(self) -> None:
        if self._missing:
            raise InternalError(f"a file of {self._size:,} bytes was left with {self._missing:,}")
        os.ftruncate(self._descriptor, self._size)

    def _send(self, staging: memoryview, origin: int, start: int, stop: int) -> None:
        """`staging[start:stop]` is new, and `staging[0]` lies at `origin` in the file."""
        first, last = 0, stop + -stop % PAGE
        if start and not self._completes(staging, origin, start, min(stop, PAGE)):
            first = PAGE
        has_tail = stop % PAGE and (stop > PAGE or not start)
        if has_tail and not self._completes(staging, origin, last - PAGE, stop):
            last -= PAGE
        at = first
        while at < last:
            try:
                at += os.pwritev(self._descriptor, [staging[at:last]], origin + at)
            except OSError as error:  # the device may want another alignment
                if error.errno != errno.EINVAL or not _set_direct(self._descriptor, False):
                    raise
                at += os.pwritev(self._descriptor, [staging[at:last]], origin + at)
        with self._lock:
            self._missing -= last - first

    def _completes(self, staging: memoryview, origin: int, start: int, stop: int) -> bool:
        """Adds these bytes to their page. If that is now whole, it is put in `staging`."""
        at = start - start % PAGE
        with self._lock:
            page = self._shared.setdefault(origin + at, _Shared())
            page.content[start - at : stop - at] = staging[start:stop]
            page.missing -= stop - start
            if page.missing:
                return False
            staging[at : at + PAGE] = self._shared.pop(origin + at).content
            return True


def read_into(descriptor: int, offset: int, buffer: memoryview) -> int:
    """How many bytes it read. The rest, and any error, are left for a plain read."""
    staging, before = _staging(), offset % PAGE
    stop = min(before + len(buffer), len(staging))
    if not _set_direct(descriptor, True):
        return 0
    try:
        stop = min(stop, os.preadv(descriptor, [staging[: stop + -stop % PAGE]], offset - before))
    except OSError:
        return 0
    finally:
        _set_direct(descriptor, False)
    count = max(stop - before, 0)
    # NumPy copies without the GIL.
    np.asarray(buffer[:count])[...] = np.asarray(staging[before : before + count])
    return count


def regrouped(buffers: Sequence[bytes | memoryview], size: int) -> Iterator[list[memoryview]]:
    """The same bytes, uncopied, in groups of `size` bytes and a shorter last one."""
    group: list[memoryview] = []
    room = size
    for buffer in buffers:
        rest = memoryview(buffer)
        while len(rest):
            taken, rest = rest[:room], rest[room:]
            group.append(taken)
            room -= len(taken)
            if not room:
                yield group
                group, room = [], size
    if group:
        yield group


def _staging() -> memoryview:
    """This thread's. In huge pages a transfer is one request to the disk, not many short ones."""
    if not hasattr(_thread, "staging"):
        _thread.staging = linux.huge_buffer(STAGING_BYTES)
    staging: memoryview = _thread.staging
    return staging


def _set_direct(descriptor: int, on: bool) -> bool:
    try:
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~_O_DIRECT
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _O_DIRECT if on else flags)
    except OSError:
        return False
    return True
