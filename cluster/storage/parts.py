"""The parts of an upload. All those of a process share one budget of memory."""

import io
import mmap
import os
import tempfile
import threading
from contextlib import suppress
from typing import Any

from cluster.core import errors

PART_BYTES = 8 << 20  # S3 takes no part under 5 MiB but the last
MAX_PARTS = 10_000
BUDGET_BYTES = 32 << 20  # loading a client takes about 60 MiB of the 128 that a save may add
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
    """Bytes that wait to be sent: in memory, or in a temporary file if the budget has no room."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._held = capacity if _BUDGET.take(capacity) else 0
        self._lock = threading.Lock()
        try:
            # A mapping goes back to the system when it is closed; the allocator's memory may not.
            self._file: Any = mmap.mmap(-1, capacity) if self._held else tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            _BUDGET.give_back(self._held)
            raise _no_room(error) from None

    def append(self, buffer: memoryview) -> None:
        try:
            self._file.write(buffer)
            if not self._held:
                self._file.flush()
        except OSError as error:
            raise _no_room(error) from None
        self.size += len(buffer)

    def read_at(self, offset: int, size: int) -> bytes:
        with self._lock:  # a request that was given up may still be reading
            self._file.seek(offset)
            return bytes(self._file.read(max(0, min(size, self.size - offset))))

    def reader(self) -> io.RawIOBase:
        """A stream of its own for each attempt, which a client may close."""
        return _PartReader(self)

    def release(self) -> None:
        with self._lock, suppress(OSError):
            held, self._held = self._held, 0
            _BUDGET.give_back(held)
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
