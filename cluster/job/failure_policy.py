"""What follows each kind of fault. The policy only decides; the controller acts."""

from dataclasses import dataclass
from enum import Enum, auto


class Cause(Enum):
    """In rising order: of two that meet, the later one counts."""

    PROGRAM_ERROR = auto()
    DEATH = auto()  # of a worker, its node, or the system actor
    FREEZE = auto()
    HANG = auto()
    WORKER_SIGTERM = auto()
    NODE_LOST_AT_START = auto()  # Ray goes on using a dead node until it has found it so
    DRAIN = auto()
    DRIVER_DRAIN = auto()
    DRIVER_SIGTERM = auto()


class Decision(Enum):
    RESTART = auto()  # a new attempt, which uses one of `restarts`
    MOVE = auto()  # a new attempt, which uses none
    FAIL = auto()
    STOP = auto()  # the job ends with the status of a process that SIGTERM ended


@dataclass(frozen=True, slots=True)
class Fault:
    cause: Cause
    error: Exception  # what is raised if the job fails

    @property
    def kind(self) -> str:
        return self.cause.name.lower()

    def __str__(self) -> str:
        return str(self.error)


_DECISIONS = {
    Cause.PROGRAM_ERROR: Decision.FAIL,
    Cause.DEATH: Decision.RESTART,
    Cause.FREEZE: Decision.RESTART,
    Cause.HANG: Decision.RESTART,
    Cause.WORKER_SIGTERM: Decision.RESTART,
    Cause.NODE_LOST_AT_START: Decision.MOVE,
    Cause.DRAIN: Decision.MOVE,
    Cause.DRIVER_DRAIN: Decision.STOP,
    Cause.DRIVER_SIGTERM: Decision.STOP,
}


def decide(cause: Cause, restarts_left: int) -> Decision:
    decision = _DECISIONS[cause]
    return Decision.FAIL if decision is Decision.RESTART and restarts_left <= 0 else decision


def prevailing(*faults: Fault | None) -> Fault | None:
    """The one that explains the others: a host that dies after a drain was announced is no news."""
    return max(filter(None, faults), key=lambda fault: fault.cause.value, default=None)
