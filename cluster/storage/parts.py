"""The parts of an upload. All those of a process share one budget of memory."""

import bisect
import io
import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from cluster.core import errors

PART_BYTES = 8 << 20  # S3 takes no part under 5 MiB but the last
MAX_PARTS = 10_000
BUDGET_BYTES = 32 << 20  # loading a client takes about 60 MiB of the 128 that a save may add
_UNCOUNTED_BYTES = 128 << 10  # the small tensors between a part's large ones
_CHUNK_BYTES = 256 << 10
_PATIENCE_SECONDS = 60


def part_size(number: int, total: int | None) -> int:
    """The size of part `number`, from 1. With no total to go by, parts grow, to 8 TiB in all."""
    if total is None:
        return PART_BYTES << (number - 1) // 1000
    return max(PART_BYTES, -(-total // MAX_PARTS))


class _Budget:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._used, self._changed = 0, threading.Condition()

    def take(self, size: int) -> bool:
        with self._changed:
            granted = size <= BUDGET_BYTES and self._changed.wait_for(
                lambda: self._used + size <= BUDGET_BYTES, _PATIENCE_SECONDS
            )
            self._used += size if granted else 0
            return granted

    def give_back(self, size: int) -> None:
        with self._changed:
            self._used -= size
            self._changed.notify_all()


_BUDGET = _Budget()


class Part:
    """Bytes that wait to be sent: views of the writer's memory where it lends them, else copies.

    Copies go to memory from the budget, or to a temporary file if that has no room.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._starts: list[int] = []
        self._runs: list[memoryview | int] = []  # a view, or the place of a copy in `_file`
        self._file: Any = None
        self._held = self._uncounted = self._filed = 0
        self._lock = threading.Lock()

    def append(self, buffer: memoryview, is_lent: bool = False) -> None:
        run: memoryview | int = buffer
        if not is_lent and self._uncounted + len(buffer) <= _UNCOUNTED_BYTES:
            run = memoryview(bytes(buffer))
            self._uncounted += len(buffer)
        elif not is_lent:
            run = self._set_aside(buffer)
        if not (isinstance(run, int) and self._runs and isinstance(self._runs[-1], int)):
            self._starts.append(self.size)
            self._runs.append(run)
        self.size += len(buffer)

    def _set_aside(self, buffer: memoryview) -> int:
        try:
            if self._file is None:
                self._held = self.capacity if _BUDGET.take(self.capacity) else 0
                # A closed mapping goes back to the system; the allocator's memory may not.
                self._file = mmap.mmap(-1, self._held) if self._held else tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(buffer)
            if not self._held:
                self._file.flush()
        except OSError as error:
            raise _no_room(error) from None
        self._filed += len(buffer)
        return self._filed - len(buffer)

    def read_at(self, offset: int, size: int) -> bytes:
        found, stop = [], min(offset + size, self.size)
        with self._lock:  # a request that was given up may still be reading
            at = bisect.bisect_right(self._starts, offset)
            while offset < stop:
                end = min(stop, self._starts[at]) if at < len(self._starts) else stop
                run, skip = self._runs[at - 1], offset - self._starts[at - 1]
                if isinstance(run, int):
                    self._file.seek(run + skip)
                    found.append(self._file.read(end - offset))
                else:
                    found.append(run[skip : skip + end - offset])
                offset, at = end, at + 1
            return b"".join(found)

    def chunks(self) -> Iterator[bytes]:
        return (self.read_at(at, _CHUNK_BYTES) for at in range(0, self.size, _CHUNK_BYTES))

    def reader(self) -> io.RawIOBase:
        """A stream of its own for each attempt, which a client may close."""
        return _PartReader(self)

    def release(self) -> None:
        with self._lock, suppress(OSError):
            held, self._held = self._held, 0
            _BUDGET.give_back(held)
            self._runs = []
            if self._file is not None:
                self._file.close()


def _no_room(error: OSError) -> errors.Error:
    return errors.ResourceExhaustedError(
        f"cannot set a part of an upload aside ({error}): free some memory, or space in TMPDIR"
    )


class _PartReader(io.RawIOBase):
    def __init__(self, part: Part) -> None:
        self._part, self._position = part, 0

    def __len__(self) -> int:
        return self._part.size

    def __bool__(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._part.size)[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        size = self._part.size if size is None or size < 0 else size
        content = self._part.read_at(self._position, size)
        self._position += len(content)
        return content
