"""The disks of the driver's node as a Storage, for a host that does not see them.

Each chunk is answered before its lane takes another, and the lanes of all hosts share one budget.
So the keeper never holds more than that, however many hosts there are and however slow its disk.
"""

import itertools
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import cast

from cluster.core.errors import Error
from cluster.runtime.file_server import FileServerLink
from cluster.storage.direct import regrouped
from cluster.storage.files import MOUNTS, Storage

BYTES_IN_FLIGHT = 8 << 20  # a transport makes a few copies of each
MOST_WRITING_HOSTS = 8  # the others wait their turn, so that chunks stay large
_MOST_CHUNK_BYTES = 1 << 20
_MOST_LANES = 4
_mounting = threading.Lock()


class _Flow:
    """One host's share of the budget."""

    def __init__(self, hosts: int) -> None:
        share = max(BYTES_IN_FLIGHT // hosts, 1)
        self.chunk_bytes = min(share, _MOST_CHUNK_BYTES)
        self.lane = threading.Semaphore(min(share // self.chunk_bytes, _MOST_LANES))


class _Source:
    def __init__(self, keeper: FileServerLink, flow: _Flow, path: str) -> None:
        self._keeper, self._flow, self._path = keeper, flow, path
        self.size: int
        self.version: Hashable
        self.size, self.version = keeper.call("describe", path)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for start in range(0, len(buffer), self._flow.chunk_bytes):
            chunk = buffer[start : start + self._flow.chunk_bytes]
            with self._flow.lane:
                chunk[:] = self._keeper.read(self._path, self.version, offset + start, len(chunk))

    def close(self) -> None:
        """The keeper holds nothing open for a reader."""


class _Sink:
    def __init__(self, keeper: FileServerLink, flow: _Flow, path: str) -> None:
        self._keeper, self._flow, self._path = keeper, flow, path
        self._broken = False
        keeper.call("create", path)

    def expect(self, total: int) -> None:
        """Chunks come one by one, which suits the page cache better than direct writes."""

    def write_at(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None:
        for views in regrouped(buffers, self._flow.chunk_bytes):
            with self._flow.lane:
                try:
                    self._keeper.write(self._path, offset, b"".join(views))
                except Error:
                    self._broken = True
                    raise
            offset += sum(map(len, views))

    def sync(self) -> None:
        self._keeper.call("sync", self._path)

    def close(self) -> None:
        if not self._broken:  # or a keeper that hangs would be waited for once more for each file
            with suppress(Error):  # what matters was reported by `sync`
                self._keeper.call("dismiss", [self._path])


class RemoteDisk:
    """What reading a checkpoint and writing a part need of a Storage. Commits are not relayed.

    Its paths look like `driver-node:/runs/ckpt-1.index`, which tells a message's reader where
    the file is.
    """

    can_rename = True  # as the disk behind it, so parts may be written at any offset

    def __init__(self, keeper: FileServerLink, hosts: int) -> None:
        self._keeper = keeper
        self._reads, self._writes = _Flow(hosts), _Flow(min(hosts, MOST_WRITING_HOSTS))
        names = (f"driver-node{number or ''}:" for number in itertools.count())
        with _mounting:  # hosts that are threads share the table
            self._root = next(name for name in names if name not in MOUNTS)
            MOUNTS[self._root] = cast(Storage, self)

    def unmount(self) -> None:
        MOUNTS.pop(self._root, None)

    def path_to(self, path: str) -> str:
        return self._root + path

    def open(self, path: str) -> _Source:
        return _Source(self._keeper, self._reads, self._there(path))

    def create(self, path: str) -> _Sink:
        return _Sink(self._keeper, self._writes, self._there(path))

    def is_file(self, path: str) -> bool:
        return bool(self._keeper.call("look", "is_file", self._there(path)))

    def is_directory(self, path: str) -> bool:
        return bool(self._keeper.call("look", "is_directory", self._there(path)))

    def names_in(self, directory: str) -> list[str]:
        return list(self._keeper.call("look", "names_in", self._there(directory)))

    def canonical(self, path: str) -> str:
        return self.path_to(self._keeper.call("look", "canonical", self._there(path)))

    def discard(self, path: str) -> None:
        """The save task removes the files of a save that failed."""

    def _there(self, path: str) -> str:
        return path.removeprefix(self._root) or "/"
