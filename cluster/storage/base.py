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
    """A new file.

    Where the storage can rename, several threads may write to it at once, each at its own offsets.
    Elsewhere the writes come in order, and `sync` ends them.
    """

    def expect(self, total: int) -> None:
        """A promise, before any write, that each of `total` bytes will be written once."""

    def write_at(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None: ...

    def sync(self) -> None:
        """Returns once all that was written is durable."""

    def close(self) -> None: ...
