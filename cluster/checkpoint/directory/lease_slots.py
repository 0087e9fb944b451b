"""Where a renewed lease is kept: a small object or file that is replaced only as it was seen."""

import errno
import fcntl
import os
from typing import BinaryIO, Protocol

from cluster.core import errors
from cluster.storage.buckets import ABSENT, UnsureError
from cluster.storage.files import DISK, read_file
from cluster.storage.object_store import buckets_for
from cluster.storage.posix import explained, is_stale_handle

MAX_BYTES = 1 << 16


class Slot(Protocol):
    def version(self) -> str:
        """ABSENT if there is no lease."""

    def put(self, content: bytes, expected: str) -> str | None:
        """The new version. None if it had another than `expected`, or if that is not known."""

    def is_surely(self, version: str) -> bool:
        """A quick check that no rival has come past `put`, where one could."""

    def delete(self) -> None: ...


class ObjectSlot:
    def __init__(self, url: str) -> None:
        self._url = url

    def version(self) -> str:
        return stat.version if (stat := buckets_for(self._url).stat(self._url)) else ABSENT

    def put(self, content: bytes, expected: str) -> str | None:
        try:
            return buckets_for(self._url).put(self._url, content, expected)
        except (errors.AlreadyExistsError, UnsureError):
            return None

    def is_surely(self, version: str) -> bool:
        return True

    def delete(self) -> None:
        buckets_for(self._url).delete(self._url)


class FileSlot:
    """A file's version is its content. It is rewritten in place, never renamed over.

    gcsfuse then makes the write conditional on the generation that was read, whatever it has
    cached, and `close` gives ESTALE if that has gone. Elsewhere two takers of a dead holder's
    lease can both succeed, and the check before each commit stops one.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def version(self) -> str:
        if DISK.is_directory(directory := os.path.dirname(self._path)):
            DISK.names_in(directory)  # which renews what a mount has cached
        return self._read()

    def put(self, content: bytes, expected: str) -> str | None:
        with explained("write", self._path):
            try:
                with open(self._path, "xb" if expected == ABSENT else "r+b") as file:
                    if expected != ABSENT and _is_being_written(file):
                        return None
                    old = b"" if expected == ABSENT else file.read(MAX_BYTES)
                    if expected not in (ABSENT, _version_of(old)):
                        return None
                    file.seek(0)
                    file.write(content := content.ljust(len(old)))
            except OSError as error:
                if error.errno in (errno.EEXIST, errno.ENOENT, errno.ESTALE):
                    return None
                raise
        return _version_of(content)

    def is_surely(self, version: str) -> bool:
        return self._read() == version

    def delete(self) -> None:
        DISK.discard(self._path)

    def _read(self) -> str:
        try:
            return _version_of(read_file(self._path, MAX_BYTES))
        except errors.NotFoundError:
            return ABSENT
        except errors.Error as error:
            if is_stale_handle(error):
                return f"unknown {os.urandom(8).hex()}"  # it has just been rewritten
            raise


def _is_being_written(file: BinaryIO) -> bool:
    """By a rival on this node, which shares its cache. If not, none can until `file` is closed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _version_of(content: bytes) -> str:
    return f"content {content.hex()}"
