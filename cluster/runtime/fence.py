"""Keeps a replaced attempt, or the orphan of a killed driver, from committing a checkpoint.

The driver and the save task share a node. An attempt is in office while the driver holds a lock
on its file, and a commit runs under a second lock, which the driver takes once to wait it out.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from cluster.core.errors import DeadlineExceededError, FailedPreconditionError


def _try_lock(file: IO[bytes], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


class CommitFence:
    """The driver's side."""

    def __init__(self, path: str, timeout: float) -> None:
        self.path, self._timeout = path, timeout
        self._commits = open(f"{path}.commits", "wb")  # noqa: SIM115
        self._term = open(path, "wb")  # noqa: SIM115
        fcntl.flock(self._term, fcntl.LOCK_EX)

    def end(self) -> None:
        """Once this returns, the attempt commits nothing more."""
        Path(self.path).unlink(missing_ok=True)
        self._term.close()
        deadline = time.monotonic() + self._timeout
        with self._commits:
            while not _try_lock(self._commits, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise DeadlineExceededError(
                        f"a save has been committing for over {self._timeout:g} s, so it is not "
                        "safe to go on: check the checkpoints' storage"
                    )
                time.sleep(0.05)
            Path(self._commits.name).unlink(missing_ok=True)


@contextmanager
def committing_under(path: str | None) -> Iterator[None]:
    """The save task's side. A job that runs in one process has one attempt, and no `path`."""
    if path is None:
        yield
        return
    refusal = FailedPreconditionError("this save's workers have been replaced, so it is dropped")
    try:
        commits = open(f"{path}.commits", "rb")  # noqa: SIM115
    except FileNotFoundError:
        raise refusal from None
    with commits:
        if not (_try_lock(commits, fcntl.LOCK_SH) and is_held(path)):
            raise refusal
        yield
