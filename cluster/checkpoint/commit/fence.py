"""Keeps a replaced attempt, or the orphan of a killed driver, from committing a checkpoint.

The driver and the save task share a node. An attempt may commit only while the driver holds its
lock. A commit runs under a second lock, which the driver takes once, to wait it out.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from cluster.core.errors import DeadlineExceededError, FailedPreconditionError
from cluster.storage.locks import FileLock


class CommitFence:
    """The driver's side."""

    def __init__(self, path: str, timeout: float) -> None:
        self.path, self._timeout = path, timeout
        self._lock = FileLock.take(path)

    def close(self) -> None:
        """Once this returns, the attempt commits nothing more."""
        if self._lock is not None:
            self._lock.release()
        if (commits := FileLock.take(f"{self.path}.commits", self._timeout)) is None:
            raise DeadlineExceededError(
                f"a save has been committing for over {self._timeout:g} s, so it is not safe to "
                "go on: check the checkpoints' storage"
            )
        commits.release()


@contextmanager
def committing_under(fence: str) -> Iterator[None]:
    """The save task's side."""
    commits = FileLock.take(f"{fence}.commits")
    try:
        if commits is None or not FileLock.is_held(fence):
            raise FailedPreconditionError(
                "this save's workers have been replaced, so it is dropped"
            )
        yield
    finally:
        if commits is not None:
            commits.release()
