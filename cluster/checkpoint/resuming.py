"""Chooses the step that a `Checkpointer` restores, past damage, retention and outages."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from cluster.checkpoint.calls import restore_from
from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.directory.steps import History
from cluster.checkpoint.distributed.loading import MOST_RACES, OVERTAKEN, outrun
from cluster.checkpoint.distributed.outages import Outage, is_transient
from cluster.checkpoint.distributed.renaming import stored_name
from cluster.checkpoint.distributed.restoring import MismatchError, Options
from cluster.checkpoint.distributed.save_group import SaveGroup
from cluster.checkpoint.snapshots import catalog
from cluster.checkpoint.snapshots.catalog import HeldSnapshot
from cluster.checkpoint.snapshots.reader import MemoryDisks
from cluster.checkpoint.snapshots.taking import SnapshotGroup
from cluster.comm.group import Group
from cluster.core import wording
from cluster.core.errors import DataLossError, Error, FailedPreconditionError, NotFoundError
from cluster.storage.files import is_url

log = logging.getLogger("podslice")
T = TypeVar("T")
_RESTORE = "checkpoints.restore()"
_MOST_STEPS_SHOWN = 10


class Resume:
    """One restore, on one rank. Every rank gets the same errors, and so takes the same turns."""

    def __init__(
        self,
        ranks: SaveGroup,
        group: Group,
        spec: DirectorySpec,
        like: Any = None,
        options: Options | None = None,
    ) -> None:
        self._ranks, self._group, self._spec, self._directory = ranks, group, spec, spec.path
        self._like, self._options = like, options or Options()

    def run(self, step: int | str | None) -> tuple[int, Any]:
        return self.patiently(self._latest if step is None else partial(self._chosen, step))

    def patiently(self, work: Callable[[], T]) -> T:
        """Collective `work`, again for as long as an object store that has answered is away."""
        outage = Outage(self._ranks.timeout, self._ranks.timeout_setting, time.monotonic())

        def pause(error: Error) -> None:
            if not self._ranks.commit("ask", self._spec, "was_reached"):
                raise error
            outage.wait(f"the restore from {self._directory}", error, threading.Event())

        while True:
            try:
                return work()
            except Error as error:
                if not (is_url(self._directory) and is_transient(error)):
                    raise
                self._group.on_first(_RESTORE, partial(pause, error))

    def _chosen(self, wanted: int | str) -> tuple[int, Any]:
        """Never another step in its place, unless a better one has just pushed the best out."""
        for _ in range(MOST_RACES):
            step = wanted if isinstance(wanted, int) else self._ask("best")
            past = self._history()
            if step in past.steps:
                try:
                    return step, self._restore(past.steps[step], past)
                except MismatchError:
                    raise
                except OVERTAKEN:
                    if self._history() == past:
                        raise
            elif isinstance(wanted, int):
                there = list(map(str, past.steps))[-_MOST_STEPS_SHOWN:]
                raise NotFoundError(
                    f"{self._directory} has no step {step}; "
                    + (f"the latest that it has are {', '.join(there)}" if there else "it has none")
                )
        raise outrun(self._directory)

    def _latest(self) -> tuple[int, Any]:
        past = self._history()
        self._find_snapshots()
        for _ in range(MOST_RACES):
            if not past.prefixes:
                if found := self._from_memory():
                    return found
                self._check_first_start(past)
                self._ranks.saver.observer.restored(None, 0)
                return 0, self._like
            outcome = self._newest_sound(past)
            if not isinstance(outcome, History):
                return outcome
            past = outcome
        raise outrun(self._directory)

    def _newest_sound(self, past: History) -> tuple[int, Any] | History:
        """Or else the new history, if another writer's save has overtaken this restore."""
        damage: list[str] = []
        for prefix in past.prefixes:
            step = past.step_at(prefix)
            if found := self._from_memory(after=step):
                return found
            try:
                state = self._restore(prefix, past)
            except MismatchError:
                raise
            except OVERTAKEN as error:
                if (now := self._history()) != past:
                    return now
                if not isinstance(error, DataLossError | NotFoundError):
                    raise
                damage.append(f"{prefix}: {error}")
                self._say(logging.WARNING, f"DAMAGED CHECKPOINT {damage[-1]}")
                self._group.on_first(_RESTORE, partial(self._mark, prefix, True))
                continue
            self._group.on_first(_RESTORE, partial(self._mark, prefix, False))
            self._say(logging.WARNING, *past.warnings)
            if damage:
                lost = f"FALLING BACK to {prefix}: the work after step {step} is lost"
                self._say(logging.WARNING, lost)
            return step, state
        if found := self._from_memory():
            return found
        raise DataLossError(
            f"every checkpoint in {self._directory} is damaged: bring back a copy, or use an "
            f"empty directory to start again. The latest is {damage[0]}"
        )

    def _find_snapshots(self) -> None:
        ranks = self._ranks
        self._steps: list[int] = []  # of those not yet tried, best first
        self._snapshots: list[HeldSnapshot] = []  # on rank 0
        self._nodes: Sequence[str] = ()
        if not isinstance(ranks, SnapshotGroup) or self._directory not in ranks.outbox.newest:
            return

        def find() -> list[int]:
            self._snapshots, self._nodes = ranks.ask_snapshot_store("find", self._directory)
            return [each.step for each in self._snapshots]

        ranks.snapshotter.wait()
        self._steps = list(self._group.on_first(_RESTORE, find))

    def _from_memory(self, after: int = -1) -> tuple[int, Any] | None:
        """The newest sound snapshot. A checkpoint of the same step comes first."""
        while self._steps and self._steps[0] > after:
            name = catalog.name_of(step := self._steps.pop(0))
            disks = MemoryDisks(self._snapshots.pop(0) if self._snapshots else None, self._nodes)
            try:
                state = restore_from(
                    self._ranks, self._group, name, self._like, self._options, disks
                )
            except DataLossError as error:
                self._say(logging.WARNING, f"DAMAGED SNAPSHOT of step {step}: {error}")
                continue
            self._say(logging.INFO, f"restored {name}")
            self._ranks.saver.observer.restored(name, step)
            return step, state
        return None

    def _restore(self, prefix: str, past: History) -> Any:
        options = self._for_orbax(prefix) if prefix in past.orbax else self._options
        state = restore_from(self._ranks, self._group, prefix, self._like, options)
        self._say(logging.INFO, f"restored {prefix}")
        self._ranks.saver.observer.restored(prefix, past.step_at(prefix))
        return state

    def _for_orbax(self, step: str) -> Options:
        """`like` may have the key of a lone item, which the step's own names leave out.

        The program cannot mend that with a `rename`, which would not fit podslice's later steps.
        """
        from cluster.checkpoint.formats.orbax.items import USUAL_ITEMS
        from cluster.checkpoint.formats.orbax.reader import implied_item

        def find() -> str | None:
            keys = [
                key for key in USUAL_ITEMS if isinstance(self._like, Mapping) and key in self._like
            ]
            return self._ranks.disks.at_home(step, implied_item, step, keys) if keys else None

        if (item := self._group.on_first(_RESTORE, find)) is None:
            return self._options
        given = self._options.rename
        return replace(
            self._options, rename=lambda name: stored_name(name, given).removeprefix(f"{item}/")
        )

    def _ask(self, method: str) -> Any:
        return self._group.on_first(
            _RESTORE, partial(self._ranks.commit, "ask", self._spec, method)
        )

    def _history(self) -> History:
        past: History = self._ask("history")
        return past

    def _check_first_start(self, past: History) -> None:
        """On disks that nodes do not share, an earlier driver may have run on another node."""
        strays = self._ranks.disks.strays(self._group, self._directory)
        if strays and not self._history().prefixes:  # else a first save has just come
            raise FailedPreconditionError(
                f"the driver's node has no checkpoint in {self._directory}, but there are some on "
                f"the disk of {wording.numbered('host', strays)}: copy them to the driver's node "
                "to resume, or use another directory to start at step 0"
            )
        self._say(logging.WARNING, *past.warnings)
        self._say(logging.INFO, f"{self._directory} has no checkpoint yet, so this is step 0")

    def _mark(self, prefix: str, damaged: bool) -> None:
        try:
            self._ranks.commit("ask", self._spec, "mark", prefix, damaged)
        except Error as error:  # a directory that is read-only or full can still be restored from
            log.warning("cannot note the condition of %s for `keep`: %s", prefix, error)

    def _say(self, level: int, *texts: str) -> None:
        for text in texts if self._ranks.rank == 0 else ():
            log.log(level, "%s", text)
