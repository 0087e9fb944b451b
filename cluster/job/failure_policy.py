"""What follows each kind of fault. The policy only decides; the controller acts."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

_STRIKES, _STRIKE_SECONDS = 3, 3600.0
_FREE_STALLS, _LONGEST_PAUSE_SECONDS = 2, 60.0
_LONG_RUN_SECONDS = 600.0  # counts as progress, for a program that shows none


class Cause(Enum):
    """In rising order: of two that meet, the later one counts."""

    GROWTH = auto()  # no fault: there is room for more hosts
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
    """What ended an attempt."""

    cause: Cause
    error: Exception  # what is raised if the job fails

    @property
    def kind(self) -> str:
        return self.cause.name.lower()

    def __str__(self) -> str:
        return str(self.error)


_DECISIONS = {
    Cause.GROWTH: Decision.MOVE,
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


class FailureHistory:
    """What the failures so far say about where, and how soon, to start again."""

    def __init__(self) -> None:
        self._strikes: list[tuple[float, str]] = []
        self._stalls = 0  # attempts in a row that failed without progress

    def note(self, now: float, node: str | None, has_progressed: bool, seconds: float) -> None:
        """An attempt has failed after `seconds`, on `node` if that is known."""
        self._strikes += [] if node is None else [(now, node)]
        self._stalls = 0 if has_progressed or seconds >= _LONG_RUN_SECONDS else self._stalls + 1

    @property
    def is_stalled(self) -> bool:
        return self._stalls > _FREE_STALLS

    @property
    def pause(self) -> float:
        doublings = min(self._stalls - _FREE_STALLS - 1, 32)
        return min(2.0**doublings, _LONGEST_PAUSE_SECONDS) if self.is_stalled else 0.0

    def flaky(self, now: float) -> set[str]:
        """The nodes that have lately failed again and again, and twice as often as the rest."""
        self._strikes = [each for each in self._strikes if now - each[0] < _STRIKE_SECONDS]
        counts = Counter(node for _, node in self._strikes)
        fewest = min(counts.values()) if len(counts) > 1 else 0
        return {node for node, count in counts.items() if count >= max(_STRIKES, 2 * fewest)}
