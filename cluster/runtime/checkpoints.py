"""`worker.checkpoints`: numbered checkpoints in the launch file's directory."""

import logging
import operator
import os
import threading
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from cluster.checkpoint.directory.steps import History, has_checkpoints, name_of, step_of
from cluster.core import wording
from cluster.core.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from cluster.runtime.disks import Disks
from cluster.runtime.loading import MOST_RACES, OVERTAKEN, outrun
from cluster.runtime.outages import Outage, is_transient
from cluster.runtime.paths import is_url
from cluster.runtime.restorer import MismatchError, Missing, Restorer
from cluster.runtime.run import MAIN, CurrentRun
from cluster.runtime.saver import SaveHandle
from cluster.runtime.snapshot import Snapshot
from cluster.runtime.transport import Transport
from cluster.spmd import MeshDevice

if TYPE_CHECKING:
    from cluster.backends.jax_state import JaxState

log = logging.getLogger("podslice")
_RESTORE = "checkpoints.restore()"


class Checkpoints:
    def __init__(
        self,
        directory: str | None,
        device: MeshDevice,
        current: CurrentRun,
        disks: Disks,
        peers: Transport,
        keep_every: int | None,
        timeout: float,
        jax: "JaxState | None" = None,
    ) -> None:
        self._directory, self._device, self._current = directory, device, current
        self._disks, self._peers, self._jax = disks, peers, jax
        self._keep_every, self._timeout = keep_every, timeout

    @property
    def directory(self) -> str:
        if self._directory is None:
            raise FailedPreconditionError(
                "this job has no checkpoint directory: add `checkpoints: {directory: runs/NAME}` "
                "to the launch file"
            )
        return self._directory

    def save(self, step: int, state: Any = None) -> SaveHandle:
        """Start saving `state`, or the named variables, as `ckpt-STEP`. Every host calls it."""
        if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
            raise InvalidArgumentError(f"a checkpoint's step is a whole number, not {step!r}")
        step, saver = operator.index(step), self._current.get().saver
        prefix = os.path.join(self.directory, name_of(step))
        saver.make_way(self._keep_every)  # first, so that two snapshots never exist at once
        state = self._device.variables if state is None else state
        return saver.start(prefix, Snapshot.of(state, self._device, self._jax), step)

    def restore(self, like: Any = None, *, missing: Missing = "error") -> tuple[int, Any]:
        """The latest sound step and its state; `(0, like)` if nothing was ever saved here."""
        run, directory = self._current.get(), self.directory
        run.saver.wait()
        outage = Outage(self._timeout, time.monotonic())

        def pause(error: Error) -> None:
            if not self._peers.ask_directory("was_reached"):
                raise error
            outage.wait(f"the restore from {directory}", error, threading.Event())

        while True:
            try:
                return self._resume(like, missing)
            except Error as error:  # every host gets the same one
                if not (is_url(directory) and is_transient(error)):
                    raise
                run.channels[MAIN].on_first_host(_RESTORE, partial(pause, error))

    def _resume(self, like: Any, missing: Missing) -> tuple[int, Any]:
        past = self._history()
        for _ in range(MOST_RACES):
            if not past.prefixes:
                self._check_first_start(past)
                return 0, like
            outcome = self._restore_newest(past, like, missing)
            if not isinstance(outcome, History):
                return outcome
            past = outcome
        raise outrun(self.directory)

    def _restore_newest(
        self, past: History, like: Any, missing: Missing
    ) -> tuple[int, Any] | History:
        """Or else the new history, if another job's save has overtaken this one."""
        run, damage = self._current.get(), []
        for prefix in past.prefixes:
            step = step_of(prefix)
            try:
                state = self._restore(prefix, like, missing)
            except MismatchError:
                raise
            except OVERTAKEN as error:  # every host gets the same one
                if (now := self._history()) != past:
                    return now
                if not isinstance(error, DataLossError | NotFoundError):
                    raise
                damage.append(f"{prefix}: {error}")
                self._say(logging.WARNING, f"DAMAGED CHECKPOINT {damage[-1]}")
                run.channels[MAIN].on_first_host(_RESTORE, partial(self._mark, prefix, True))
                continue
            run.channels[MAIN].on_first_host(_RESTORE, partial(self._mark, prefix, False))
            self._say(logging.WARNING, *past.warnings)
            if damage:
                lost = f"FALLING BACK to {prefix}: the work after step {step} is lost"
                self._say(logging.WARNING, lost)
            self._say(logging.INFO, f"restored {prefix}")
            run.saver.last_checkpoint = prefix
            return step, state
        raise DataLossError(
            f"every checkpoint in {self.directory} is damaged: bring back a copy, or use an empty "
            f"directory to start again. The latest is {damage[0]}"
        )

    def _history(self) -> History:
        ask = partial(self._peers.ask_directory, "history")
        past: History = self._current.get().channels[MAIN].on_first_host(_RESTORE, ask)
        return past

    def _check_first_start(self, past: History) -> None:
        """On disks that nodes do not share, an earlier driver may have run on another node."""
        directory, channel = self.directory, self._current.get().channels[MAIN]
        if self._peers.keeper is not None and not is_url(directory):
            has_some = False
            with suppress(Error):  # a host need not be able to read the path
                has_some = has_checkpoints(directory)
            seen = channel.gather(_RESTORE, has_some)
            holders = channel.broadcast(_RESTORE, [host for host, has in enumerate(seen) if has])
            if holders and not self._history().prefixes:  # else a first save has just come
                raise FailedPreconditionError(
                    f"the driver's node has no checkpoint in {directory}, but there are some on "
                    f"the disk of {wording.numbered('host', holders)}: copy them to the driver's "
                    "node to resume, or use another directory to start at step 0"
                )
        self._say(logging.WARNING, *past.warnings)
        self._say(logging.INFO, f"{directory} has no checkpoint yet, so this is step 0")

    def _restore(self, prefix: str, like: Any, missing: Missing) -> Any:
        run = self._current.get()
        restorer = Restorer(
            self._device,
            run.channels[MAIN],
            self._disks,
            prefix,
            self._jax,
            exact=True,
            missing=missing,
        )
        if like is not None:
            return restorer.like(like)
        run.declared.update(restorer.into_variables())
        return None

    def _mark(self, prefix: str, damaged: bool) -> None:
        try:
            self._peers.ask_directory("mark", prefix, damaged)
        except Error as error:  # a directory that is read-only or full can still be restored from
            log.warning("cannot note the condition of %s for `keep`: %s", prefix, error)

    def _say(self, level: int, *texts: str) -> None:
        for text in texts if self._device.host == 0 else ():
            log.log(level, "%s", text)
