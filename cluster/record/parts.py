"""A file that grows, on any storage: NAME.EXT, then NAME_000002.EXT and so on.

An object cannot be appended to, so there the last part is small, and is put again as it grows.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing

from cluster.core.errors import NotFoundError
from cluster.storage import mounts
from cluster.storage.files import (
    DISK,
    is_url,
    read_file,
    read_range,
    replace_file,
    storage_for,
    temporary,
)
from cluster.storage.posix import explained

DISK_PART_BYTES = 16 << 20
OBJECT_PART_BYTES = 256 << 10
MAX_PART_BYTES = 1 << 30


def names_in(folder: str) -> list[str]:
    try:
        return storage_for(folder).names_in(folder)
    except NotFoundError:
        return []


def parts_of(path: str, names: Iterable[str]) -> dict[int, str]:
    """The paths of those among its folder's `names`, by number and in order."""
    stem, extension = os.path.splitext(os.path.basename(path))
    form = re.compile(rf"{re.escape(stem)}(?:_([0-9]{{6,9}}))?{re.escape(extension)}")
    numbers = sorted(int(match[1] or 1) for match in map(form.fullmatch, names) if match)
    return {number: _part(path, number) for number in numbers}


def _part(path: str, number: int) -> str:
    stem, extension = os.path.splitext(path)
    return path if number == 1 else f"{stem}_{number:06}{extension}"


def read_from(path: str, offset: int) -> bytes:
    """A live writer may replace the file at any moment, so it is read in one request."""
    if is_url(path) or not offset:
        return read_file(path, MAX_PART_BYTES)[offset:]
    with closing(DISK.open(path)) as source:
        return read_range(source, offset, max(source.size - offset, 0))


def overwrite(path: str, content: bytes, durably: bool = False) -> None:
    """Atomic. It makes no folder: if that has gone, so may the storage that was mounted there."""
    if is_url(path):
        replace_file(path, content)
        return
    staged = temporary(path)
    try:
        with explained("write", path), open(staged, "xb") as file:
            file.write(content)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        DISK.rename(staged, path)
    except BaseException:
        DISK.discard(staged)
        raise


class GrowingFile:
    """It goes on from the parts among `names`. What a `flush` fails to store waits for the next."""

    def __init__(self, path: str, names: Iterable[str]) -> None:
        self._path, self._numbers = path, list(parts_of(path, names))
        self._appends = not is_url(path) and mounts.fuse_mount_of(path) is None
        self._limit = DISK_PART_BYTES if self._appends else OBJECT_PART_BYTES
        self._unsent: deque[bytes] = deque()
        self.unsent_bytes = 0
        self._content = b""  # of the last part, where it cannot be appended to
        self._size = self._limit
        if self._numbers and self._appends:
            last = _part(path, self._numbers[-1])
            with explained("read", last):
                size = os.path.getsize(last)
            if not size or read_from(last, size - 1) == b"\n":  # else a crash tore it
                self._size = size

    def write(self, data: bytes) -> None:
        """A part never ends within `data`."""
        self._unsent.append(data)
        self.unsent_bytes += len(data)

    def flush(self) -> None:
        while self._unsent:
            if self._size >= self._limit:
                self._numbers.append(max(self._numbers, default=0) + 1)
                self._size, self._content = 0, b""
            batch, size = [], self._size
            for data in self._unsent:
                batch.append(data)
                if (size := size + len(data)) >= self._limit:
                    break
            self._store(b"".join(batch))
            self._size = size
            for _ in batch:
                self.unsent_bytes -= len(self._unsent.popleft())

    def _store(self, data: bytes) -> None:
        path = _part(self._path, self._numbers[-1])
        if not self._appends:
            overwrite(path, self._content + data)
            self._content += data
            return
        with explained("write", path), open(path, "ab") as file:
            if file.tell() > self._size:  # half of a write that failed
                file.truncate(self._size)
            file.write(data)

    def edit_backwards(self, edit: Callable[[bytes], tuple[bytes, bool]]) -> None:
        """`edit` gives a part's new content, and whether to go on to the part before."""
        self.flush()
        for number in reversed(self._numbers):
            old = read_from(path := _part(self._path, number), 0)
            new, goes_on = edit(old)
            if new != old:
                overwrite(path, new, durably=True)
                if number == self._numbers[-1] and self._size < self._limit:
                    self._size, self._content = len(new), b"" if self._appends else new
            if not goes_on:
                return
