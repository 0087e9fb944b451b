"""Where the time of a host's program goes, besides its own work."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cluster.record.events import Event, Pace, Spent, Use

_LEAST_SECONDS = 0.02  # shorter spells are added up before they are told
_OPEN_SECONDS = 1.0  # a longer one is told as it goes on, in case the host dies in it
_WINDOW_SECONDS = 0.3


class Stopwatch:
    """For one program, on whose thread it is made. `waited` gives its seconds in collectives."""

    def __init__(
        self, host: int, waited: Callable[[], float], tell: Callable[[Event], None]
    ) -> None:
        self._host, self._waited, self._tell = host, waited, tell
        self._thread, self._lock = threading.get_ident(), threading.Lock()
        self._depth, self._use, self._since = 0, Use.STARTUP, 0.0
        self._born = time.time()
        self._untold: dict[Use, float] = {}
        self._away = self._waited_before = 0.0  # seconds spent on any use, less their collectives
        self._window: tuple[float, float, float] | None = None  # its time, step and waits
        self.window_seconds = _WINDOW_SECONDS
        self.sampled_waits = 0.0  # for a device

    @property
    def is_spending(self) -> bool:
        return self._depth > 0

    @contextmanager
    def spending(self, use: Use) -> Iterator[None]:
        self.enter(use)
        try:
            yield
        finally:
            self.leave()

    def enter(self, use: Use) -> None:
        """Within another use, that one counts. Other threads' time does not."""
        if threading.get_ident() == self._thread:
            with self._lock:
                self._depth += 1
                if self._depth == 1:
                    self._use, self._since, self._waited_before = use, time.time(), self._waited()

    def leave(self) -> None:
        if threading.get_ident() == self._thread and self._depth:
            with self._lock:
                if self._depth == 1:
                    # Else a snapshot at every step would fill a long run's record with these.
                    least = min(
                        max(_LEAST_SECONDS, (time.time() - self._born) / 1000), _OPEN_SECONDS
                    )
                    self._charge(0.0 if self._use is Use.RESTORING else least)
                    self._away -= self._waited() - self._waited_before
                self._depth -= 1

    def tell_if_long(self) -> None:
        with self._lock:
            if self._depth and time.time() - self._since >= _OPEN_SECONDS:
                self._charge(0.0)

    def tell_rest(self) -> None:
        with self._lock:
            for use in list(self._untold):
                self._tell_of(use, time.time())

    def note_step(self, step: float, now: float) -> None:
        """At each report."""
        window = self._window
        if window is not None and (now - window[0] < self.window_seconds or step <= window[1]):
            return
        self._window = now, step, (waits := self._away + self._waited() + self.sampled_waits)
        if window is not None:
            seconds, steps = now - window[0], step - window[1]
            working = max(seconds - (waits - window[2]), 0.0)
            self._tell(Pace(self._host, seconds / steps, working / steps))

    def _charge(self, least: float) -> None:
        now, use = time.time(), self._use
        seconds, self._since = max(now - self._since, 0.0), now
        self._away += seconds
        self._untold[use] = self._untold.get(use, 0.0) + seconds
        if self._untold[use] >= least:
            self._tell_of(use, now)

    def _tell_of(self, use: Use, now: float) -> None:
        seconds = self._untold.pop(use)
        if self._host == 0:
            self._tell(Spent(use, round(seconds, 6), time=now))
