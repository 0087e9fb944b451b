"""Takes a snapshot: the save task, with memory for its storage, on a thread of its own."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.distributed.disks import Disks
from cluster.checkpoint.distributed.save_group import SaveGroup
from cluster.checkpoint.distributed.save_task import SaveRequest
from cluster.checkpoint.distributed.saver import Saver
from cluster.checkpoint.distributed.snapshot import Snapshot
from cluster.checkpoint.snapshots.catalog import name_of
from cluster.checkpoint.snapshots.files import Data, MemoryFiles, PartIndex, destination
from cluster.comm.failure import Failure
from cluster.comm.group import Group
from cluster.core.errors import UnavailableError
from cluster.storage.base import Files

log = logging.getLogger("podslice")
T = TypeVar("T")


class Outbox:
    """One host's side of the job's snapshots.

    `newest` is, by directory, a step that no snapshot is later than. It is the same on all hosts.
    """

    def __init__(self, newest: Mapping[str, int]) -> None:
        self.newest = dict(newest)
        self.skipped: dict[str, int] = {}  # by directory, if its last snapshot or save was skipped
        self.waiting: tuple[int, MemoryFiles] | None = None

    def give(self, step: int) -> tuple[dict[str, PartIndex], Data]:
        """The data may refer to the host's arrays, so copy it before answering rank 0."""
        waiting, self.waiting = self.waiting, None
        if waiting is None or waiting[0] != step:
            raise UnavailableError(f"{name_of(step)} was given up")
        return waiting[1].parts()


class SnapshotGroup(SaveGroup):
    """Ranks with a snapshot store: a process that outlives them, and owns their snapshots."""

    outbox: Outbox

    @property
    @abstractmethod
    def snapshotter(self) -> Saver:
        """Not `saver`, so that a snapshot never queues behind a save."""

    @abstractmethod
    def for_snapshot(self) -> Group:
        """The collectives of the snapshotter's thread."""

    @abstractmethod
    def ask_snapshot_store(self, method: str, *arguments: Any) -> Any:
        """For rank 0, and for one call at a time: `keep`, `find` or `outdate`."""

    def take_snapshot(self, spec: DirectorySpec, step: int, leaves: Mapping[str, Any]) -> bool:
        saver, handlers = self.snapshotter, self.handlers()
        # A program that runs ahead of its devices would find every last snapshot in flight.
        for leaf in leaves.values():
            handlers.of(leaf).wait_for(leaf)
        request = SaveRequest(name_of(step), is_scratch=True)
        with saver.observer.saving():
            if self.for_call().broadcast(f"snapshot({step})", saver.is_pending):
                self.outbox.skipped[spec.path] = step
                return False
            self.outbox.skipped.pop(spec.path, None)
            saver.drain()  # it has ended on rank 0, whose word is on its way here
            group, snapshot = self.for_snapshot(), Snapshot(leaves, handlers, saver.pool)
            self.join_save(group, request.signature, snapshot)
            before = self.outbox.newest.get(spec.path)
            self.outbox.newest[spec.path] = max(step, before or 0)
            handle = saver.start(group, _Memory(self, spec, step), snapshot, request)
            if before is None:
                try:
                    handle.result()  # so that the first call says if they do not fit
                except Exception:
                    del self.outbox.newest[spec.path]
                    raise
        return True

    def warn_of_skipped(self) -> None:
        """At a program's end. The state of a skipped step was never copied, so it is gone."""
        skipped, self.outbox.skipped = self.outbox.skipped, {}
        for directory, step in skipped.items() if self.rank == 0 else ():
            log.warning(
                "step %d is not kept: its snapshot was skipped while that of step %d was in "
                "flight. End the program with checkpoints.save of its last step",
                step,
                self.outbox.newest[directory],
            )

    def outdate_snapshots(self, directory: str, step: int) -> None:
        """Before a save. Else a restart would return to steps that the program has gone back on."""
        self.outbox.skipped.pop(directory, None)
        if self.outbox.newest.get(directory, step) > step:
            self.snapshotter.drain()
            self.outbox.newest[directory] = step
            if self.rank == 0:
                self.ask_snapshot_store("outdate", directory, step)


class _Outgoing(Disks):
    """Each rank's parts wait in its outbox."""

    def __init__(self, outbox: Outbox, step: int) -> None:
        self._outbox, self._step = outbox, step
        self.sizes: list[int] = []  # on rank 0

    def write(
        self, group: Group, route: Any, paths: Sequence[str], work: Callable[[Files | None], T]
    ) -> T | Failure:
        files = MemoryFiles()
        outcome = group.attempt(lambda: work(files))
        self._outbox.waiting = self._step, files
        self.sizes = group.gather(name_of(self._step), files.size)
        return outcome


class _Memory:
    """The save task's `Home` for one snapshot."""

    def __init__(self, ranks: SnapshotGroup, spec: DirectorySpec, step: int) -> None:
        self._ranks, self._spec, self._step = ranks, spec, step
        self.timeout, self.timeout_setting = ranks.timeout, ranks.timeout_setting
        self.noun, self.devices_each, self.slices = ranks.noun, ranks.devices_each, ranks.slices
        self._outgoing = _Outgoing(ranks.outbox, step)
        self.disks: Disks = self._outgoing

    def commit(self, method: str, *arguments: Any) -> Any:
        if method == "begin":
            return [destination(f"part-{number}") for number in range(len(arguments[1]))]
        if method == "commit":
            self._ranks.ask_snapshot_store("keep", self._spec, self._step, self._outgoing.sizes)
        return None
