"""Reads and writes whole files, on whichever storage a path names."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress

from cluster.core.errors import NotFoundError
from cluster.core.limits import check_fits
from cluster.storage.base import Files, Sink, Source, Storage
from cluster.storage.buckets import check_limit
from cluster.storage.object_store import ObjectSource, ObjectStore, buckets_for
from cluster.storage.posix import DiskSource, LocalDisk

URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


DISK = LocalDisk()
_OBJECT_STORE = ObjectStore()


class BytesSource:
    """A file that has been read whole."""

    version = None

    def __init__(self, content: bytes) -> None:
        self._content, self.size = memoryview(content), len(content)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._content[offset : offset + len(buffer)]

    def close(self) -> None:
        return


def is_url(path: str) -> bool:
    return URL.match(path) is not None


def storage_for(path: str) -> Storage:
    """The storage that holds `path`, which has been through `paths.as_path`."""
    return _OBJECT_STORE if is_url(path) else DISK


def locked(path: str) -> AbstractContextManager[None]:
    """Keeps other holders out, on a file system. An object store has no locks."""
    return nullcontext() if is_url(path) else DISK.lock(path)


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
    if is_url(path):
        return buckets_for(path).read(path, limit)
    with closing(DISK.open(path)) as source:
        check_limit(path, source.size, limit)
        return read_range(source, 0, source.size)


def read_file_if_any(path: str, limit: int) -> bytes | None:
    with suppress(NotFoundError):
        if is_url(path) or DISK.is_file(path):
            return read_file(path, limit)
    return None


def size_of_file(path: str) -> int:
    with closing(storage_for(path).open(path)) as source:
        return source.size


def write_new_file(path: str, content: bytes, files: Files | None = None) -> None:
    """The bytes are durable on return. The name is not, until its directory is synced."""
    with closing((files or storage_for(path)).create(path)) as sink:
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
    storage, directory = DISK, os.path.dirname(path)
    if is_url(path):
        with closing(_OBJECT_STORE.replace(path)) as upload:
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
