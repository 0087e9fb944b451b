"""Keeps gcsfuse from answering with what another node has since replaced or removed.

It may cache a file's metadata for ever, and then gives the old bytes or ESTALE. Listing the
directory renews the files that are still there. One that has gone is forgotten only when something
tries to change it.
"""

import errno
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from cluster.storage.mounts import fuse_mount_of

MAX_AGE_SECONDS = 2.0
_SMALL_BYTES = 1 << 20
_REST = 10  # times as long as a listing took, before a directory is listed again


@dataclass(slots=True)
class _Listing:
    names: set[str] = field(default_factory=set)
    expires: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def renew(self, directory: str) -> None:
        began = time.monotonic()
        self.names = set(_list_past_cache(directory))
        ended = time.monotonic()
        self.expires = ended + max(MAX_AGE_SECONDS, _REST * (ended - began))


@lru_cache(maxsize=64)
def _listing_of(directory: str) -> _Listing:
    return _Listing()


def names_in(directory: str) -> list[str]:
    """`os.listdir`. What follows it is then at least as new as this listing."""
    if not _is_cached(directory):
        return os.listdir(directory)
    listing = _listing_of(os.path.realpath(directory))
    with listing.lock:
        listing.renew(directory)
        return list(listing.names)


def refresh(path: str, will_read: bool = False) -> bool:
    """Before a look at a file. False if it has gone, whatever the mount says."""
    if not _is_cached(path):
        return True
    directory, name = os.path.split(path := os.path.realpath(path))
    listing = _listing_of(directory)

    is_doubted = False
    with suppress(OSError):
        # Small files are the ones that a live job replaces, and they are read whole anyway.
        is_doubted = will_read and 0 < os.path.getsize(path) <= _SMALL_BYTES and _is_stale(path)
    with listing.lock, suppress(OSError):  # the look itself will report it
        seems_unlisted = name not in listing.names and os.path.isfile(path)
        if is_doubted or seems_unlisted or time.monotonic() >= listing.expires:
            seems_there = os.path.isfile(path)  # first, since one may come after the listing
            listing.renew(directory)
            if seems_there and not listing.names:
                _forget(path)
                if not os.path.isfile(path):
                    return False
                _drop_empty_listing(path)
                listing.renew(directory)
            elif seems_there and name not in listing.names:
                _forget(path)
                return False
    return True


def _drop_empty_listing(beside: str) -> None:
    """The kernel keeps an empty listing until this node changes the directory."""
    os.close(os.open(name := f"{beside}.podslice-tmp-{os.urandom(6).hex()}", os.O_CREAT, 0o600))
    os.unlink(name)


def _list_past_cache(directory: str) -> list[str]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if sys.platform == "linux":  # the kernel may have been told to keep the listing for ever
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return os.listdir(descriptor)
    finally:
        os.close(descriptor)


def _forget(path: str) -> None:
    """So that the name can be made anew. It changes nothing, should the file have just come."""
    with suppress(OSError):
        status = os.stat(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _is_stale(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            file.read(1)
    except OSError as error:
        return error.errno == errno.ESTALE
    return False


def _is_cached(path: str) -> bool:
    mount = fuse_mount_of(path)
    return mount is not None and mount.program == "gcsfuse"


os.register_at_fork(after_in_child=_listing_of.cache_clear)  # a thread may have held a lock
