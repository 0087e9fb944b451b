"""How a save and a restore are timed, alike for every contender."""

import os
import shutil
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal

from bench.suite import Contender
from bench.suites.checkpoints.workload import Cut, Digests, Workload


class Writer(Contender, ABC):
    """Holds the workload cut by rows."""

    inputs: Workload

    def before_save(self) -> None:
        """Hold the workload again, if a restore has replaced it."""
        return

    @abstractmethod
    def save(self) -> None:
        """Write into the empty folder. The caller fsyncs all of it, inside the timing."""

    def time_save(self) -> float:
        self.before_save()
        empty(self.folder)
        started = time.perf_counter()
        self.save()
        for path in [*self.folder.rglob("*"), self.folder]:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        return time.perf_counter() - started


class Checkpointer(Writer):
    @abstractmethod
    def before_restore(self, cut: Cut) -> None:
        """Drop what was restored earlier, so that it cannot pass for the next result."""

    @abstractmethod
    def restore(self, cut: Cut) -> None:
        """Return once every device holds its blocks."""

    @abstractmethod
    def restored(self) -> Digests: ...

    def time_restore(self, cut: Cut, cache: Literal["warm", "cold"]) -> float | None:
        if cache == "cold" and not hasattr(os, "posix_fadvise"):
            return None
        for path in filter(Path.is_file, self.folder.rglob("*")):
            (_load if cache == "warm" else _evict)(path)
        # Second, or the page cache would take the pages that this frees, but only from those whose
        # saves bypass it. On a virtual machine, other pages may cost several times as much.
        self.before_restore(cut)
        started = time.perf_counter()
        self.restore(cut)
        seconds = time.perf_counter() - started
        self.inputs.check(self.restored(), cut)
        return seconds


def empty(folder: Path) -> None:
    """The path stays the same in every round, so that DTensor can reuse what it has compiled."""
    shutil.rmtree(folder)
    folder.mkdir()
    os.sync()  # earlier writes and deletions are not the next save's to pay for


def _load(path: Path) -> None:
    """A save may or may not leave its files in the page cache, and every restore starts alike."""
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _evict(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
