"""Lets many hosts open a checkpoint while storage is read once, and all see the same index."""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from cluster.storage.base import Source

# By a file's name and size, and the offset and length of the read. Hosts may reach one file under
# different folders, so those are left out.
Reads: TypeAlias = dict[tuple[str, int, int, int], bytes]
_reads: ContextVar[Reads | None] = ContextVar("reads", default=None)


@contextmanager
def remembering(reads: Reads) -> Iterator[None]:
    """What this thread reads comes from `reads` if it is there, and is added if it is not."""
    token = _reads.set(reads)
    try:
        yield
    finally:
        _reads.reset(token)


def remembered(source: Source, path: str) -> Source:
    reads = _reads.get()
    return source if reads is None else _Remembered(source, os.path.basename(path), reads)


class _Remembered:
    def __init__(self, source: Source, name: str, reads: Reads) -> None:
        self._source, self._name, self._reads = source, name, reads

    @property
    def size(self) -> int:
        return self._source.size

    @property
    def version(self) -> Hashable:
        return self._source.version

    def read_into(self, offset: int, buffer: memoryview) -> None:
        key = (self._name, self.size, offset, buffer.nbytes)
        if key in self._reads:
            buffer[:] = self._reads[key]
        else:
            self._source.read_into(offset, buffer)
            self._reads[key] = bytes(buffer)

    def close(self) -> None:
        self._source.close()
