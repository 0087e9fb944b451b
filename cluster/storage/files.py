"""The one interface through which checkpoints touch files. Its failures are podslice's errors."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Protocol

from cluster.core.errors import ResourceExhaustedError
from cluster.core.memory import check_fits
from cluster.storage.base import Sink, Source
from cluster.storage.buckets import ReplacedError
from cluster.storage.object_store import ObjectSource, ObjectStore
from cluster.storage.posix import DiskSource, LocalDisk

URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_REREADS = 10


class Storage(Protocol):
    @property
    def can_rename(self) -> bool:
        """False for object stores, whose files appear whole and never move."""

    def open(self, path: str) -> Source: ...

    def create(self, path: str) -> Sink:
        """Makes a new file, atomically, or raises AlreadyExistsError."""

    def is_file(self, path: str) -> bool: ...

    def is_directory(self, path: str) -> bool: ...

    def names_in(self, directory: str) -> list[str]: ...

    def canonical(self, path: str) -> str:
        """The spelling that all paths to one place share."""

    def make_directories(self, path: str) -> None:
        """Makes a directory and its parents, durably."""

    def rename(self, source: str, target: str) -> None:
        """Replaces `target` atomically."""

    def link(self, source: str, target: str) -> bool:
        """Gives a file a second, new name. False where the storage cannot."""

    def sync(self, path: str) -> None:
        """Makes a file's bytes, or a directory's names, durable."""

    def discard(self, path: str) -> None:
        """Removes a file if it can. Never raises, so that cleaning up hides no other error."""

    def discard_if_empty(self, directory: str) -> None: ...

    def lock(self, directory: str) -> AbstractContextManager[None]:
        """Keeps other holders out, where the storage has locks. Ends if the holder dies."""


_LOCAL_DISK = LocalDisk()
_OBJECT_STORE = ObjectStore()
MOUNTS: dict[str, Storage] = {}  # by the start of the paths that each holds, such as "name://"


def storage_for(path: str) -> Storage:
    """The storage that holds `path`, which has been through `paths.as_path`."""
    mounted = (storage for root, storage in list(MOUNTS.items()) if path.startswith(root))
    return next(mounted, _OBJECT_STORE if URL.match(path) else _LOCAL_DISK)


def expect_reads(source: Source, offset: int, size: int) -> None:
    """This range is about to be read: a store is then asked once, and a disk may skip its cache."""
    if isinstance(source, ObjectSource | DiskSource):
        source.expect(offset, size)


def read_range(source: Source, offset: int, size: int) -> bytes:
    check_fits(2 * size)
    buffer = bytearray(size)
    source.read_into(offset, memoryview(buffer))
    return bytes(buffer)


def read_file(path: str, limit: int) -> bytes:
    for _ in range(_REREADS):
        with suppress(ReplacedError):
            return _read_whole(path, limit)
    return _read_whole(path, limit)


def _read_whole(path: str, limit: int) -> bytes:
    with closing(storage_for(path).open(path)) as source:
        if source.size > limit:
            raise ResourceExhaustedError(
                f"{path} has {source.size:,} bytes, and the limit for its kind is {limit:,}: "
                "check that it is the right file"
            )
        return read_range(source, 0, source.size)


def size_of_file(path: str) -> int:
    with closing(storage_for(path).open(path)) as source:
        return source.size


def write_new_file(path: str, content: bytes) -> None:
    """The bytes are durable on return. The name is not, until its directory is synced."""
    with closing(storage_for(path).create(path)) as sink:
        sink.write_at(0, [content])
        sink.sync()


def temporary(path: str) -> str:
    return f"{path}.podslice-tmp-{os.urandom(6).hex()}"


class Appender:
    """Writes to a sink in order."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.size = 0

    def write(self, buffer: bytes | memoryview) -> None:
        view = memoryview(buffer)
        if view.nbytes:
            self._sink.write_at(self.size, [view.cast("B")])
            self.size += view.nbytes


@contextmanager
def writing(path: str) -> Iterator[Appender]:
    """Makes or replaces a file of any size, atomically and durably, if the block ends cleanly."""
    storage, directory = storage_for(path), os.path.dirname(path)
    if isinstance(storage, ObjectStore):
        with closing(storage.replace(path)) as upload:
            yield Appender(upload)
            upload.sync()
        return
    storage.make_directories(directory)
    staged = temporary(path)
    try:
        with closing(storage.create(staged)) as sink:
            yield Appender(sink)
            sink.sync()
        storage.rename(staged, path)
    except BaseException:
        storage.discard(staged)
        raise
    storage.sync(directory)


def replace_file(path: str, content: bytes) -> None:
    """Makes or replaces a small file, atomically and durably."""
    with writing(path) as file:
        file.write(content)
