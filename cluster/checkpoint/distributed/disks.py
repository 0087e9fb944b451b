"""How the ranks reach a checkpoint's files."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from cluster.checkpoint import opening
from cluster.checkpoint.reader import Reader
from cluster.comm.failure import Failure
from cluster.comm.group import Group
from cluster.core.deadlines import unless_stalled
from cluster.core.errors import DeadlineExceededError, FailedPreconditionError, NotFoundError
from cluster.storage.base import Files
from cluster.storage.files import is_url, storage_for
from cluster.storage.paths import files_to_write

T = TypeVar("T")
SHARING_CURE = "use a file system that all ranks share, or a URL such as s3://bucket/run"


class Disks:
    """Every rank sees the same storage. A job on several nodes has a subclass that need not."""

    def at_home(self, path: str, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a picklable function on the node whose copy of `path` counts."""
        return self.here(path, partial(function, *arguments))

    def here(self, path: str, work: Callable[[], T]) -> T:
        """Does `work` on `path` as this rank sees it. In a job, a stall shows as a hang."""
        return work()

    def route_save(self, prefix: str, folder: str) -> object:
        """On rank 0: what every rank's `write` needs, for parts that go into `folder`."""
        return None if is_url(prefix) else folder

    def write(
        self,
        group: Group,
        route: Any,
        paths: Sequence[str],
        work: Callable[[Files | None], T],
    ) -> T | Failure:
        """Collective. `work` makes the files at `paths`, by the way that it is given."""

        def write() -> T:
            # Even a rank with nothing to write, since it could not restore what the others wrote.
            is_checked = group.rank != 0 and route is not None
            if is_checked and not self.here(route, partial(storage_for(route).is_directory, route)):
                raise FailedPreconditionError(
                    f"rank {group.rank} does not see what rank 0 has made in "
                    f"{os.path.dirname(route)}, so nothing was saved: {SHARING_CURE}"
                )
            return work(files_to_write(paths[0]) if paths else None)

        return group.attempt(write)

    def forget_routes(self) -> None:
        """On rank 0, after a save has failed."""

    @contextmanager
    def find(self, path: str) -> Iterator[tuple[Reader, object]]:
        """On rank 0: the checkpoint that `path` means now, and what every rank's `read` needs."""
        yield self.here(path, partial(opening.open, path)), None

    @contextmanager
    def read(self, reader: Reader, route: Any, rank: int) -> Iterator[Reader]:
        """This rank's reader, from its subset of rank 0's."""
        try:
            with reader:
                yield reader
        except NotFoundError:
            if rank == 0 or storage_for(index := reader.files()[0]).is_file(index):
                raise
            raise FailedPreconditionError(
                f"rank {rank} does not see {index}, which rank 0 has read: {SHARING_CURE}"
            ) from None

    def strays(self, group: Group, directory: str) -> list[int]:
        """Collective. The ranks with checkpoints in a `directory` that is their own."""
        return []


class TimedDisks(Disks):
    """Outside a job, where a rank that a hung disk holds would send heartbeats for ever."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout

    def here(self, path: str, work: Callable[[], T]) -> T:
        if is_url(path):  # each request has a deadline
            return work()
        late = DeadlineExceededError(
            f"the file system of {path} did not answer rank {self._rank} within `timeout` "
            f"({self._timeout:g} s): check its mount, or allow longer"
        )
        return unless_stalled(self._timeout, work, late)
