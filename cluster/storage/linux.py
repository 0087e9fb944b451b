"""Linux's calls that make files faster, and that Python lacks. Elsewhere they do nothing."""

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p

_ARGUMENTS = {
    "fallocate": (c_int, c_int, c_int64, c_int64),
    "madvise": (c_void_p, c_size_t, c_int),
    "mincore": (c_void_p, c_size_t, c_char_p),
    "sync_file_range": (c_int, c_int64, c_int64, c_uint),
}
_MADV_POPULATE_WRITE = 23
_SYNC_FILE_RANGE_WRITE = 2


@functools.cache
def _function(name: str) -> Callable[..., int]:
    function = getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
    if function is None:
        return lambda *_: -1
    function.argtypes = _ARGUMENTS[name]
    return function  # type: ignore[no-any-return]


def allocate(descriptor: int, size: int) -> bool:
    """Not `os.posix_fallocate`, which writes to every block where the file system has no call."""
    return _function("fallocate")(descriptor, 0, 0, size) == 0


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """So that a sync has little left to do. Only a hint: the sync reports errors."""
    _function("sync_file_range")(descriptor, offset, size, _SYNC_FILE_RANGE_WRITE)


def huge_buffer(size: int) -> memoryview:
    """Aligned memory, in huge pages if the system has them."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


def make_resident(buffer: memoryview) -> None:
    """Before fresh memory is filled, since one call costs less than a fault for each page."""
    address = _address(buffer)
    before = address % mmap.PAGESIZE
    _function("madvise")(address - before, before + len(buffer), _MADV_POPULATE_WRITE)


def is_uncached(descriptor: int, offset: int) -> bool:
    """Whether the page cache is known to lack this byte of a file."""
    start, answer = offset - offset % mmap.PAGESIZE, ctypes.create_string_buffer(1)
    try:
        with mmap.mmap(descriptor, 1, access=mmap.ACCESS_COPY, offset=start) as page:
            return _function("mincore")(_address(page), 1, answer) == 0 and not answer.raw[0] & 1
    except (OSError, ValueError):
        return False


def is_cached(path: str, offset: int) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        return sys.platform == "linux" and not is_uncached(descriptor, offset)
    finally:
        os.close(descriptor)


def _address(buffer: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
