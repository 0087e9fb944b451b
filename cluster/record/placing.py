"""Chooses the folder of a job's record.

By default that is in the checkpoint directory. But a job that only reads another run's must write
nothing there, and no job says which it is. So the choice may wait for what the job does.
"""

import logging
import os
from dataclasses import dataclass
from enum import Enum, auto

from cluster.checkpoint.directory import steps
from cluster.checkpoint.directory.owner import Owner, read_owner
from cluster.core import errors
from cluster.record import events, layout
from cluster.record.events import Event
from cluster.record.layout import DriverLiveness, JobInfo
from cluster.record.parts import names_in

log = logging.getLogger("podslice")
_MOST_NAMESAKES = 10_000


class Undecided(Enum):
    UNTIL_NEWS = auto()
    FOR_NOW = auto()  # the last writer may be alive or not


@dataclass(frozen=True, slots=True)
class Places:
    output: str | None  # the launch file's
    directory: str | None  # of the checkpoints
    fallback: str | None  # for a job that has neither, or whose directory is another run's

    @property
    def usual(self) -> str | None:
        inside = self.directory and os.path.join(self.directory, layout.IN_CHECKPOINTS)
        return self.output or inside or self.fallback


class Placer:
    """`owner` is the job's identity as a checkpoint directory has it, `shown` as a record has."""

    def __init__(self, places: Places, owner: Owner, shown: Owner) -> None:
        self._places, self._owner, self._shown = places, owner, shown
        self.signs: frozenset[str] = frozenset()

    def note(self, event: Event) -> None:
        directory = (self._places.directory or "").rstrip("/")
        match event:
            case events.Saved(prefix) if os.path.dirname(prefix) == directory:
                self.signs |= {"saved"}
            case events.Watching(watched) if watched.rstrip("/") == directory:
                self.signs |= {"watches"}
            case events.Reports() | events.SaveStarted() | events.Snapshotted():
                self.signs |= {"trains"}
            case events.Restored(None):
                self.signs |= {"trains"}
            case events.Faulted():
                self.signs |= {"failed"}

    def note_program(self) -> None:
        """The job runs its launch file's program, and not some other function."""
        self.signs |= {"program"}

    def choose(self, must: bool) -> str | Undecided | None:
        """None if the job is to have no record."""
        places = self._places
        if places.output is not None:
            return self._first_free(places.output, must)
        if places.directory is not None and places.usual is not None:
            if (is_own := self._owns(places.directory, must)) is None:
                return Undecided.UNTIL_NEWS
            if is_own:
                if not _is_free(places.usual):
                    return self._first_free(places.usual, must=True)
                head = layout.read_head(places.usual)
                liveness = head.liveness() if head else DriverLiveness.DEAD
                if liveness is DriverLiveness.DEAD:
                    return places.usual
                if "saved" in self.signs:  # so it has the directory's lease
                    is_dead = liveness is DriverLiveness.RECENT
                    return places.usual if is_dead else self._first_free(places.usual, must=True)
                if not must:
                    return Undecided.FOR_NOW
        return places.fallback and self._first_free(places.fallback, must)

    def _owns(self, directory: str, must: bool) -> bool | None:
        signs = self.signs
        if "saved" in signs:
            return True
        if not steps.has_checkpoints(directory):
            if "watches" in signs:
                return False
            if "trains" in signs or (must and signs & {"program", "failed"}):
                return True
        elif (stored := read_owner(directory)) is not None:
            if not _continues(self._owner, stored):
                return False
            if "program" in signs:
                return True
        elif "watches" in signs:
            return False
        return False if must else None

    def _first_free(self, base: str, must: bool) -> str | Undecided:
        """Another run's record is never replaced: this one's gets a number."""
        for number in range(1, _MOST_NAMESAKES + 1):
            folder = base if number == 1 else f"{base.rstrip('/')}-{number}"
            if not _is_free(folder):
                continue
            if (head := layout.read_head(folder)) is not None:
                if (liveness := head.liveness()) is DriverLiveness.ALIVE or not self._fits(
                    folder, head
                ):
                    continue
                if liveness is DriverLiveness.RECENT and not must:
                    return Undecided.FOR_NOW
                if liveness is DriverLiveness.RECENT and "saved" not in self.signs:
                    continue
            if number > 1 and base != self._places.fallback:
                log.warning("%s is another run's, so this one's record goes to %s", base, folder)
            return folder
        raise errors.ResourceExhaustedError(
            f"{base} has {_MOST_NAMESAKES:,} namesakes: remove some, or set `output`"
        )

    def _fits(self, folder: str, head: layout.Head) -> bool:
        is_default = self._places.output is None and folder != self._places.usual
        is_default |= self._places.usual == self._places.fallback
        if is_default and head.status == "succeeded":  # with nothing to resume, this is a new run
            return False
        info = layout.read_document(layout.job_file(folder, head.job), JobInfo)
        return info is None or _continues(self._shown, Owner(info.program, info.args))


def _continues(owner: Owner, earlier: Owner) -> bool:
    try:
        owner.check_writer("", earlier)
    except errors.FailedPreconditionError:
        return False
    return True


def _is_free(folder: str) -> bool:
    """Whether it is a record that this podslice can go on with, or has none of a record's names."""
    try:
        return layout.read_head(folder) is not None or layout.NAMES.isdisjoint(names_in(folder))
    except (errors.DataLossError, errors.UnimplementedError):
        return False
