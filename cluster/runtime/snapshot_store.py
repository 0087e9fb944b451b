"""The driver's side of snapshots: it owns them, says where they are, and saves the last."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.snapshots.catalog import Catalog, HeldSnapshot
from cluster.checkpoint.snapshots.writing import RunWrites, write_newest
from cluster.record import events

log = logging.getLogger("podslice")
_TELLING_SECONDS = 10.0  # an event for each would outweigh the rest of the record


class SnapshotStore(ABC):
    """Host 0 calls `keep`, `find` and `outdate`. `nodes` are the present hosts'."""

    def __init__(self, publish: events.Listener) -> None:
        self.catalog = Catalog()
        self.nodes: Sequence[str] = ()
        self.last: events.Snapshotted | None = None  # of the present hosts
        self._publish, self._told = publish, 0.0

    @abstractmethod
    def keep(self, spec: DirectorySpec, step: int, sizes: Sequence[int]) -> None:
        """Takes each host's share, of those sizes, from its outbox, and calls `add`."""

    def find_lost(self, nodes: set[str]) -> Collection[str]:
        return ()

    def find(self, directory: str) -> tuple[list[HeldSnapshot], Sequence[str]]:
        return self.catalog.candidates(directory, self.find_lost), self.nodes

    def outdate(self, directory: str, step: int) -> None:
        self.catalog.outdate(directory, step)

    def add(self, snapshot: HeldSnapshot) -> None:
        is_first, self.last = self.last is None, _news_of(snapshot)
        self.catalog.add(snapshot)
        if is_first or snapshot.time - self._told >= _TELLING_SECONDS:
            self._tell_of(snapshot)

    def tell(self) -> None:
        """Before a program's end is told, since the next may go on from any that are held."""
        for snapshot in sorted(self.catalog.all(), key=lambda each: each.time):
            if snapshot.time > self._told:
                self._tell_of(snapshot)

    def write_out(self, commit: Callable[..., Any], run: RunWrites) -> None:
        """Saves each directory's newest snapshot, unless storage has that step or a later one."""
        for directory in self.catalog.newest():
            if written := write_newest(
                self.catalog.candidates(directory, self.find_lost), commit, run
            ):
                snapshot, prefix, size, seconds = written
                log.info("saved %s as %s, in %.2f s", snapshot.name, prefix, seconds)
                self._publish(events.Saved(prefix, snapshot.step, size, round(seconds, 6)))

    def _tell_of(self, snapshot: HeldSnapshot) -> None:
        self._told = snapshot.time
        self._publish(_news_of(snapshot))


def _news_of(snapshot: HeldSnapshot) -> events.Snapshotted:
    return events.Snapshotted(snapshot.name, snapshot.step, time=snapshot.time)
