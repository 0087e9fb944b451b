"""Everything that happens in a run, as values. Times are the driver's, in seconds since 1970.

A *run* is all the jobs that continue one record. A *job* has one driver, and an *attempt* for each
set of workers. A *program* is one call of the user's function on all of an attempt's hosts.
"""

import re
import time
from collections.abc import Callable
from enum import StrEnum
from typing import ClassVar, Literal, TypeAlias

import msgspec

Ending: TypeAlias = Literal["succeeded", "failed", "stopped", "lost"]
# A larger job does not hold its commits back for the record, which would swamp the driver.
MOST_HOSTS_SYNCED = 32


class Use(StrEnum):
    """What a second of a run went to."""

    PRODUCTIVE = "productive steps"
    STARTUP = "start-up and shutdown"
    COMPILING = "compiling"
    SAVING = "blocked by a save"
    RESTORING = "restoring"
    RECOVERY = "recovery"
    REDONE = "redone work"
    HARDWARE = "waiting for hardware"


def _tag(name: str) -> str:
    return re.sub("(?<=.)([A-Z])", r"_\1", name).lower()


class Event(msgspec.Struct, tag_field="event", tag=_tag, kw_only=True):
    is_stored: ClassVar[bool] = True  # in the record's events.jsonl
    time: float = msgspec.field(default_factory=time.time)


class _Unstored(Event):
    is_stored = False


Listener: TypeAlias = Callable[[Event], None]


# From the driver.


class JobStarted(Event):
    pass


class JobEnded(Event):
    status: Ending


class AttemptStarted(Event):
    """It now waits for its hardware."""

    number: int


class Reserved(Event):
    pass


class HostInfo(msgspec.Struct):
    index: int
    pid: int
    node: str
    address: str
    platform: str
    slice: int = 0


class AttemptReady(Event):
    hosts: list[HostInfo]


class ProgramStarted(Event):
    pass


class ProgramReturned(Event):
    pass


class Preempted(Event):
    """The program has been asked to stop."""

    kind: str
    reason: str


class Faulted(Event):
    """The first cause of a program's or an attempt's end."""

    kind: str
    cause: str
    details: str = ""  # such as a traceback
    host: int | None = None


class Restarted(Event):
    cause: str
    details: str = ""
    number: int | None = None  # of the restarts that are allowed; None if it uses none
    allowed: int = 0


class Grew(Event):
    """The job ends an attempt at the snapshot of `step`, to go on with `hosts`."""

    hosts: int
    step: int


class Snapshotted(Event):
    """A snapshot was whole at this time. Only a few are told of: those that are last, at least."""

    name: str
    step: int


class Progress(Event):
    """Host 0 has reported `step`, the last of `count` since the event before."""

    step: int
    count: int


class SlowHost(Event):
    """The seconds that it works on a step, and those that its peers do."""

    host: int
    seconds: float
    usual: float


class Waiting(_Unstored):
    what: str | None


class Tick(_Unstored):
    pass


class Printed(_Unstored):
    host: int
    stream: int
    data: bytes


class Row(msgspec.Struct, gc=False):
    """One step's metrics, as means over `hosts`, which reads like "0-2, 5"."""

    step: int
    time: float
    hosts: str
    metrics: dict[str, float]


class Metrics(_Unstored):
    rows: list[Row]


class Result(_Unstored):
    """What each host returned, as JSON values."""

    values: list[object]


# From host 0.


class SaveStarted(Event):
    prefix: str
    step: int | None


class Saved(Event):
    prefix: str
    step: int | None
    size: int
    seconds: float


class Restored(Event):
    """A restore by path has no step. One that found the directory empty has no prefix."""

    prefix: str | None
    step: int | None


class Watching(_Unstored):
    """The program waits for another job's checkpoints."""

    directory: str


class Spent(Event):
    """The program's thread has lately spent `seconds` on `use`."""

    use: Use
    seconds: float


# From any host.


class Logged(Event):
    """A message of podslice's. It follows the first `offset` bytes of the host's stdout."""

    level: int
    text: str
    offset: int = 0
    host: int = 0


class Reports(_Unstored):
    """Calls of `report` with the same names: little-endian float64 rows of time, step, values."""

    host: int
    names: list[str]
    table: bytes


class Pace(_Unstored):
    """Of a few steps: the seconds for each, and those in which the host waited for nobody."""

    host: int
    seconds: float
    working: float


class Committing(_Unstored):
    """The host has sent all that it reported before a save, which now waits for the record."""

    host: int


class OutputStaged(_Unstored):
    """The host's `output_dir` is a folder on its node, for the driver to collect."""

    host: int


class FilesLeft(Event):
    """The program wrote these to a working folder that Ray will delete."""

    names: list[str]
    count: int


AnyEvent: TypeAlias = (
    JobStarted
    | JobEnded
    | AttemptStarted
    | Reserved
    | AttemptReady
    | ProgramStarted
    | ProgramReturned
    | Preempted
    | Faulted
    | Restarted
    | Grew
    | Snapshotted
    | Progress
    | SlowHost
    | SaveStarted
    | Saved
    | Restored
    | Watching
    | Spent
    | Logged
    | Reports
    | Pace
    | Committing
    | OutputStaged
    | FilesLeft
)
DECODER = msgspec.json.Decoder(AnyEvent)


def as_line(event: Event) -> bytes:
    try:
        return msgspec.json.encode(event) + b"\n"
    except UnicodeEncodeError:  # a path that is not UTF-8
        return msgspec.json.encode(with_text(event, printable)) + b"\n"


def with_text(event: Event, change: Callable[[str], str]) -> Event:
    """`event`, with `change` applied to all of its free text."""
    changed: dict[str, object] = {}
    for name in event.__struct_fields__:
        if type(value := getattr(event, name)) is str and name not in ("status", "kind"):
            changed[name] = change(value)
        elif name == "names":
            changed[name] = list(map(change, value))
    return msgspec.structs.replace(event, **changed)


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
