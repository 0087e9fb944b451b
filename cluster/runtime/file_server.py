"""Serves the driver node's disks to hosts with no shared file system.

A job has one only if some host is on another node.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from cluster.core.errors import UnavailableError
from cluster.storage.base import Sink
from cluster.storage.files import read_range, storage_for
from cluster.storage.paths import files_to_write

T = TypeVar("T")


class FileServerLink(Protocol):
    """The file server, from any node.

    A call raises what the server raised, UnavailableError if it has died, or DeadlineExceededError.
    """

    def call(self, method: str, *arguments: Any) -> Any:
        """Any method of `FileServer` that carries no tensor bytes."""
        ...

    def write(self, path: str, offset: int, data: bytes) -> None: ...

    def read(self, path: str, version: Hashable, offset: int, size: int) -> bytes: ...


@dataclass(slots=True)
class _Incoming:
    sink: Sink | None = None
    # Held while the sink is in use, since the number of a closed descriptor is given out again.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def close(self) -> None:
        with self.lock:
            sink, self.sink = self.sink, None
        if sink is not None:
            sink.close()


class FileServer:
    """It writes only the files of the save under way, so a straggler can leave nothing behind."""

    def __init__(self) -> None:
        self._incoming: dict[str, _Incoming] = {}

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    def expect(self, paths: Sequence[str]) -> bool:
        """These files may be written, until they are dismissed. True if that is in any order."""
        self._incoming.update({path: _Incoming() for path in paths})
        return files_to_write(paths[0]).takes_any_order

    def dismiss(self, paths: Sequence[str]) -> None:
        for path in paths:
            if (file := self._incoming.pop(path, None)) is not None:
                file.close()

    def dismiss_all(self) -> None:
        self.dismiss(list(self._incoming))

    def create(self, path: str) -> None:
        with self._expected(path) as file:
            file.sink = storage_for(path).create(path)

    def write(self, path: str, offset: int, data: bytes) -> None:
        with self._expected(path) as file:
            assert file.sink is not None
            file.sink.write_at(offset, [data])

    def sync(self, path: str) -> None:
        with self._expected(path) as file:
            assert file.sink is not None
            file.sink.sync()

    def describe(self, path: str) -> tuple[int, Hashable]:
        with closing(storage_for(path).open(path)) as source:
            return source.size, source.version

    def read(self, path: str, version: Hashable, offset: int, size: int) -> bytes:
        """No file stays open between calls, so a host that dies leaves nothing here."""
        with closing(storage_for(path).open(path)) as source:
            if source.version != version:
                raise UnavailableError(f"{path} changed while it was being read: restore again")
            return read_range(source, offset, size)

    @contextmanager
    def _expected(self, path: str) -> Iterator[_Incoming]:
        if (file := self._incoming.get(path)) is not None:
            with file.lock:
                if self._incoming.get(path) is file:
                    yield file
                    return
        raise UnavailableError(
            f"cannot write {path} on the driver's node: the save was given up, or the process "
            "that receives checkpoints there died and was replaced. Save again"
        )
