"""The disks of the driver's node for a host that does not see them.

Each chunk is answered before its lane takes another, and the lanes of all hosts share one budget.
So the server never holds more than that, however many hosts there are and however slow its disk.
"""

import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress

from cluster.core.errors import Error
from cluster.runtime.file_server import FileServerLink
from cluster.storage.base import Source
from cluster.storage.direct import regrouped
from cluster.storage.files import DISK

BYTES_IN_FLIGHT = 8 << 20  # a transport makes a few copies of each
MOST_WRITING_HOSTS = 8  # the others wait their turn, so that chunks stay large
_MOST_CHUNK_BYTES = 1 << 20
_MOST_LANES = 4


class _Flow:
    """One host's share of the budget."""

    def __init__(self, hosts: int) -> None:
        share = max(BYTES_IN_FLIGHT // hosts, 1)
        self.chunk_bytes = min(share, _MOST_CHUNK_BYTES)
        self.lane = threading.Semaphore(min(share // self.chunk_bytes, _MOST_LANES))


class _Source:
    def __init__(
        self, server: FileServerLink, flow: _Flow, path: str, size: int, version: Hashable
    ) -> None:
        self._server, self._flow, self._path = server, flow, path
        self.size, self.version = size, version

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for start in range(0, len(buffer), self._flow.chunk_bytes):
            chunk = buffer[start : start + self._flow.chunk_bytes]
            with self._flow.lane:
                chunk[:] = self._server.read(self._path, self.version, offset + start, len(chunk))

    def close(self) -> None:
        """The file server holds nothing open for a reader."""


class _Sink:
    def __init__(self, server: FileServerLink, flow: _Flow, path: str) -> None:
        self._server, self._flow, self._path = server, flow, path
        self._broken = False
        server.call("create", path)

    def expect(self, total: int) -> None:
        """Chunks come one by one, which suits the page cache better than direct writes."""

    def write_at(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None:
        for views in regrouped(buffers, self._flow.chunk_bytes):
            with self._flow.lane:
                try:
                    self._server.write(self._path, offset, b"".join(views))
                except Error:
                    self._broken = True
                    raise
            offset += sum(map(len, views))

    def sync(self) -> None:
        self._server.call("sync", self._path)

    def close(self) -> None:
        if (
            not self._broken
        ):  # or a file server that hangs would be waited for once more for each file
            with suppress(Error):  # what matters was reported by `sync`
                self._server.call("dismiss", [self._path])


class RemoteDisk:
    """`hosts` use the server at once. With `is_shared`, a file that is the same here is read here.

    Even on a shared disk, a node's cache may still hide a file or show the one before.
    """

    def __init__(
        self,
        server: FileServerLink,
        hosts: int,
        is_shared: bool = False,
        takes_any_order: bool = True,
    ) -> None:
        self.takes_any_order = takes_any_order
        self._server, self._flow, self._is_shared = server, _Flow(hosts), is_shared
        self._described: dict[str, tuple[int, Hashable]] = {}

    def open(self, path: str) -> Source:
        if path not in self._described:
            self._described[path] = self._server.call("describe", path)
        size, version = self._described[path]
        with suppress(Error):
            if self._is_shared:
                if (here := DISK.open(path)).version == version:
                    return here
                here.close()
        return _Source(self._server, self._flow, path, size, version)

    def create(self, path: str) -> _Sink:
        return _Sink(self._server, self._flow, path)
