"""Tells a job that is stuck from one that is slow, by what its hosts report.

Nothing is wrong until a host has been in one wait for `hang_timeout`. The job then hangs, unless
a host that it waits for has done some work in that time.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.core import wording
from cluster.core.errors import DeadlineExceededError

# A host that spins looks like one that works, so work excuses a wait only for this many timeouts.
BUSY_FACTOR = 10
_LONGEST_TICK_SECONDS = 2.0
_STRAGGLER_SECONDS = 0.9  # a wait that two pulses in a row have shown


class Wait(NamedTuple):
    """One wait of one host. The next one differs, even at the same line."""

    text: str  # follows "host 0"
    number: int
    is_in_xla: bool = False


@dataclass(frozen=True, slots=True)
class Pulse:
    """A host's heartbeat."""

    wait: Wait | None = None
    is_finished: bool = False  # it has left its function, and waits for nothing
    has_returned: bool = False  # it has left its function, though a save may be pending
    is_busy: bool = False
    is_saving: bool = False
    pending_save: int | None = None  # the number of the one that it has joined
    listens: bool = False  # whether its program has called should_stop
    is_terminated: bool = False  # whether its process has had SIGTERM


class Clock:
    """Seconds for which this process has been looking. Time that it spent suspended is left out."""

    def __init__(self) -> None:
        self._last, self._seconds = time.monotonic(), 0.0

    def tick(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - last, _LONGEST_TICK_SECONDS)
        return self._seconds


class HangDetector:
    """Decides from the hosts' heartbeats whether a run is stuck."""

    def __init__(self, hosts: int, timeout: float) -> None:
        self._timeout = timeout
        self._waits: dict[int, tuple[Wait, float]] = {}  # and since when
        self._worked = [-float("inf")] * hosts
        self._finished: set[int] = set()

    def observe(self, host: int, pulse: Pulse, now: float) -> None:
        (self._finished.add if pulse.is_finished else self._finished.discard)(host)
        if pulse.is_busy or pulse.is_saving:  # a save has deadlines of its own
            self._worked[host] = now
        if pulse.wait is None or pulse.is_saving:
            self._waits.pop(host, None)
        elif host not in self._waits or self._waits[host][0] != pulse.wait:
            self._waits[host] = pulse.wait, now

    def waiting_for(self, now: float) -> str | None:
        """The hosts that others have been waiting for, for a while."""
        if self._longest_wait(now) < _STRAGGLER_SECONDS or not (late := self._late()):
            return None
        wait = next(wait for host, (wait, _) in sorted(self._waits.items()) if host not in late)
        return f"{wording.numbered('host', late)}; the others {wait.text}"

    def verdict(self, now: float) -> str | None:
        """What hangs, if anything does. It is said once for each wait."""
        if (waited := self._longest_wait(now)) < self._timeout:
            return None
        late = self._late()
        suspects = late or list(self._waits)
        idle = [host for host in suspects if now - self._worked[host] >= self._timeout]
        if idle != suspects and waited < BUSY_FACTOR * self._timeout:
            return None
        waits = {host: wait.text for host, (wait, _) in self._waits.items() if host not in late}
        self._waits.clear()
        seen = wording.by_host(waits, "{hosts} {text}").replace("\n", "; ")
        limit = f"hang_timeout ({self._timeout:g} s)"
        if idle != suspects:
            limit = f"{BUSY_FACTOR} times {limit}"
        if not late:
            return f"every host has been waiting for {limit}: {seen}"
        return f"{wording.numbered('host', idle or late)} kept the job waiting for {limit}: {seen}"

    def _longest_wait(self, now: float) -> float:
        return now - min((since for _, since in self._waits.values()), default=now)

    def _late(self) -> list[int]:
        """Those that do not wait. If all do, those that never joined the others in XLA."""
        hosts = [host for host in range(len(self._worked)) if host not in self._finished]
        if late := [host for host in hosts if host not in self._waits]:
            return late
        outside = [host for host in hosts if not self._waits[host][0].is_in_xla]
        return outside if len(outside) < len(hosts) else []


def hang_error(verdict: str, stacks: Sequence[str]) -> DeadlineExceededError:
    return DeadlineExceededError(
        f"{verdict}\nIf that is normal for this program, raise hang_timeout. The hosts are here:\n"
        + wording.by_host(dict(enumerate(stacks)), "{hosts}:\n{text}")
    )
