"""`worker.checkpoints`: numbered checkpoints in the launch file's directory."""

import logging
import operator
import os
import re
from typing import Any

from cluster.checkpoint.state import read_state, write_state
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.runtime.restorer import Restorer
from cluster.runtime.run import MAIN, CurrentRun
from cluster.runtime.saver import SaveHandle
from cluster.runtime.snapshot import Snapshot
from cluster.spmd import MeshDevice

log = logging.getLogger("podslice")


class Checkpoints:
    def __init__(self, directory: str | None, device: MeshDevice, current: CurrentRun) -> None:
        self._directory, self._device, self._current = directory, device, current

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
        name = f"ckpt-{operator.index(step)}"
        snapshot = Snapshot.of(self._device.variables if state is None else state, self._device)
        prefix = os.path.join(self.directory, name)
        return self._current.get().saver.start(prefix, snapshot, lambda: self._record(name))

    def restore(self, like: Any = None) -> tuple[int, Any]:
        """The latest step and its state; `(0, like)` if nothing was ever saved here."""
        run = self._current.get()
        run.saver.wait()
        channel = run.channels[MAIN]
        latest = channel.on_first_host("checkpoints.restore()", self._latest)
        if latest is None:
            return 0, like
        restorer = Restorer(self._device, channel, latest, exact=True)
        state = None
        if like is None:
            run.declared.update(restorer.into_variables())
        else:
            state = restorer.like(like)
        if channel.host == 0:
            log.info("restored %s", latest)
        return _step(latest), state

    def _record(self, name: str) -> None:
        state = read_state(self.directory)
        earlier = [each for each in state.all_prefixes if each != name] if state else []
        write_state(self.directory, name, [*earlier, name])

    def _latest(self) -> str | None:
        if state := read_state(self.directory):
            return os.path.join(self.directory, state.latest)
        # The state file follows the commit, so a crash can leave a checkpoint without it.
        names = os.listdir(self.directory) if os.path.lexists(self.directory) else []
        found = [match[1] for name in names if (match := re.fullmatch(r"(ckpt-\d+)\.index", name))]
        return os.path.join(self.directory, max(found, key=_step)) if found else None


def _step(prefix: str) -> int:
    match = re.search(r"-(\d+)$", prefix)
    if match is None:
        raise FailedPreconditionError(
            f"{prefix} does not end in a step number: read it with worker.restore instead"
        )
    return int(match[1])
