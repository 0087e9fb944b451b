"""Rides out storage that has worked, and is away for a while."""

import logging
import threading
import time

from cluster.comm.failure import LostError, ReleasedError
from cluster.core.errors import DeadlineExceededError, Error, UnavailableError

log = logging.getLogger("podslice")
FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0


def is_transient(error: BaseException) -> bool:
    is_about_hosts = isinstance(error, LostError | ReleasedError)
    return isinstance(error, UnavailableError | DeadlineExceededError) and not is_about_hosts


class Outage:
    """Paces the tries, and ends them `timeout` seconds after the first that failed began."""

    def __init__(self, timeout: float, setting: str, began: float) -> None:
        self._setting = setting
        self._timeout, self._began = timeout, began
        self._pause = FIRST_PAUSE_SECONDS

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def wait(self, what: str, error: Error, cut_short: threading.Event) -> None:
        """Warns and pauses before the next try, or raises once the time is up."""
        left = self._timeout - self.seconds
        if left <= 0:
            raise UnavailableError(
                f"gave up {what}, since its storage has been away for {self._setting} "
                f"({self._timeout:g} s): {error}"
            ) from None
        log.warning(
            "STORAGE IS AWAY: %s has to wait, and fails if that lasts %.0f s more: %s",
            what,
            left,
            error,
        )
        cut_short.wait(min(self._pause, left, self._timeout / 4))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
