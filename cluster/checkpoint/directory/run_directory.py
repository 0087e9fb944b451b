"""A checkpoint directory as one job uses it: who may resume there, and who may save."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from cluster.checkpoint.directory import preflight, recording, steps
from cluster.checkpoint.directory.lease import Holder, lease_on
from cluster.checkpoint.directory.manifest import read_manifest
from cluster.checkpoint.directory.owner import Owner, read_owner, write_owner
from cluster.checkpoint.directory.preflight import Stage
from cluster.checkpoint.directory.retention import Retention
from cluster.checkpoint.directory.steps import History
from cluster.core.errors import FailedPreconditionError

_MOST_RACES = 100


class Contact(IntEnum):
    """The most that a job has had to do with its directory, in any attempt."""

    NONE = 0
    REACHED = 1
    SAW_CHECKPOINT = 2
    SAVED = 3


@dataclass(frozen=True, slots=True)
class DirectorySpec:
    path: str
    owner: Owner
    retention: Retention


class RunDirectory:
    """It lives on the node whose copy counts. `memory` is a local file that outlasts a restart."""

    def __init__(self, spec: DirectorySpec, holder: Holder, memory: str | None = None) -> None:
        self.path, self.spec = spec.path, spec
        self._lease, self._memory = lease_on(spec.path, holder), memory
        self._contact, self._unchecked = Contact.NONE, set(Stage)
        self._version: str | None = None  # of the directory, as this job last restored or saved
        if memory is not None:
            with suppress(OSError, ValueError):
                self._contact = Contact(int(Path(memory).read_bytes()))

    def history(self) -> History:
        """What this job may resume from."""
        past = steps.history(self.path)
        if not past.prefixes and self._contact >= Contact.SAW_CHECKPOINT:
            raise FailedPreconditionError(
                f"{self.path} had a checkpoint earlier in this job, and has none now: mount its "
                "storage again, or bring the directory back. To begin at step 0, start a new job"
            )
        if past.prefixes and (stored := read_owner(self.path)):
            self.spec.owner.check_reader(self.path, stored)
        self._version = past.version
        if self._contact == Contact.SAVED:  # a restart must not leave the directory to a rival
            self.claim()
        self._note(Contact.SAW_CHECKPOINT if past.prefixes else Contact.REACHED)
        return past

    def steps(self) -> list[int]:
        past = steps.history(self.path)
        # Another writer may have replaced every step between the listing and the manifest.
        for _ in range(_MOST_RACES if past.prefixes else 0):
            if past.steps or past == (past := steps.history(self.path)):
                break
        self._note(Contact.REACHED)
        return list(past.steps)

    def latest_step(self) -> int:
        """That from which a job would resume, or -1."""
        past = steps.history(self.path)
        return past.step_at(past.prefixes[0]) if past.prefixes else -1

    def was_reached(self) -> bool:
        """Whether its storage has ever answered this job. If not, a failure is no mere outage."""
        return self._contact >= Contact.REACHED

    def preflight(self, stage: Stage) -> bool:
        """Raises if this job is going to save here, and could not. True if it has just probed."""
        is_late = self._contact >= (Contact.REACHED if stage is Stage.START else Contact.SAVED)
        if is_late or stage not in self._unchecked:
            return False
        spec, sign = self.spec, None
        is_in_use = self._contact >= Contact.SAW_CHECKPOINT
        is_in_use = steps.has_checkpoints(self.path) if stage is Stage.START else is_in_use
        with preflight.unless_away(self.path, self.was_reached()):
            sign = preflight.sign_of_saving(self.path, spec.owner, spec.retention, stage, is_in_use)
            if sign:
                preflight.probe(self.path, sign)
        self._unchecked -= set(Stage) if sign else {stage}
        return bool(sign)

    def mark(self, prefix: str, damaged: bool) -> None:
        recording.mark(self.path, prefix, damaged)

    def claim(self) -> None:
        """Makes this job the only writer, or raises. It precedes a save and its commit."""
        if not self._lease.hold():
            return
        try:
            is_in_use = steps.has_checkpoints(self.path)
            if is_in_use and (stored := read_owner(self.path)):
                self.spec.owner.check_writer(self.path, stored)
            if is_in_use and self._version not in (None, read_manifest(self.path).version):
                raise FailedPreconditionError(
                    f"another job has saved to {self.path} since this one restored, and this save "
                    "would set its work back: restore again, or use another directory"
                )
            write_owner(self.path, self.spec.owner)
        except BaseException:
            self._lease.release()
            raise
        self._note(Contact.REACHED)

    def best(self) -> int:
        return steps.best(self.path, self.spec.retention.ranking)

    def record(self, step: int, with_nans: Collection[str], metrics: Mapping[str, float]) -> None:
        """Follows the commit of `step`, whose tensors `with_nans` hold NaNs."""
        self._note(Contact.SAVED)
        self._version = None  # a failure may come before or after the manifest is written
        self._version = recording.record(self.path, step, self.spec.retention, with_nans, metrics)

    def close(self) -> None:
        self._contact = min(self._contact, Contact.SAW_CHECKPOINT)  # so a restore takes no lease
        self._lease.release()

    def _note(self, contact: Contact) -> None:
        if contact > self._contact:
            self._contact = contact
            if self._memory is not None:
                with suppress(OSError):  # a full disk under Ray's logs must not fail a save
                    Path(self._memory).write_text(str(int(contact)))
