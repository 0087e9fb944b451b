"""The interfaces through which checkpoints touch files. Their failures are podslice's errors."""

from collections.abc import Hashable, Sequence
from typing import Protocol


class Source(Protocol):
    """A file that is open for reading."""

    @property
    def size(self) -> int: ...

    @property
    def version(self) -> Hashable:
        """Changes when the file is rewritten or replaced."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills all of `buffer`, or raises DataLossError."""

    def close(self) -> None: ...


class Sink(Protocol):
    """A new file. Unless its storage takes any order, each write follows on from the last."""

    def expect(self, total: int) -> None:
        """A promise, before any write, that each of `total` bytes will be written once.

        And that a read-only view is of memory that stays as it is until `close`, so that the sink
        may keep the view in place of a copy.
        """

    def write_at(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None: ...

    def sync(self) -> None:
        """Ends the writes, and returns once they are durable."""

    def close(self) -> None: ...


class Files(Protocol):
    """What reading a checkpoint, and writing one part of it, need."""

    @property
    def takes_any_order(self) -> bool:
        """Whether several threads may write to one new file at once, each at its own offsets."""

    def open(self, path: str) -> Source: ...

    def create(self, path: str) -> Sink:
        """Makes a new file. If the name is taken, this or the `sync` raises AlreadyExistsError."""


class Storage(Files, Protocol):
    """A file system or an object store. Renames, links, syncs and locks are `LocalDisk`'s alone."""

    def is_file(self, path: str) -> bool: ...

    def is_directory(self, path: str) -> bool: ...

    def names_in(self, directory: str) -> list[str]: ...

    def canonical(self, path: str) -> str:
        """The spelling that all paths to one place share."""

    def discard(self, path: str) -> None:
        """Removes a file if it can. Never raises, so that cleaning up hides no other error."""
