"""The two ways to wait for hardware: at an attempt's start, and to grow beside a running one."""

import logging
import time
from collections.abc import Callable
from typing import Protocol

from cluster.config import JobConfig
from cluster.core.errors import DeadlineExceededError, FailedPreconditionError
from cluster.job.connection import connect

log = logging.getLogger("podslice")
GRANT_SECONDS = 2.0  # in which Ray places what there is room for
POLL_SECONDS = 1.0
_NOTICE_SECONDS = 15.0


class HardwareWait(Protocol):
    """Either method ends the wait by raising."""

    def lacking(self, lack: str, needs_nodes: bool) -> None:
        """Hears what is missing, and whether it would be so on an idle cluster too."""

    def pause(self) -> None: ...


class StartWait:
    """Says now and then what is lacking, and raises once waiting is no use."""

    def __init__(self, config: JobConfig, deadline: float, tell: Callable[[str], None]) -> None:
        self._config, self._deadline, self._tell = config, deadline, tell
        self._next_notice = time.monotonic() + GRANT_SECONDS
        with connect() as connection:
            self._can_grow = not connection.is_private

    def lacking(self, lack: str, needs_nodes: bool) -> None:
        platform, now = self._config.platform, time.monotonic()
        if platform != "cpu" and needs_nodes and not self._can_grow:
            raise FailedPreconditionError(
                f"platform: {platform} finds {lack}. This Ray is a private one, on this machine "
                "alone. Give the address of a cluster that has the accelerators, or use "
                "platform=cpu for virtual devices."
            )
        if now >= self._deadline:
            smaller = "another `slice`" if platform == "tpu" else "fewer `hosts` or `resources`"
            if self._config.slice_count > 1:
                smaller = "fewer `slices`"
            raise DeadlineExceededError(
                f"the job did not start within init_timeout ({self._config.init_timeout:g} s): "
                f"{lack}. Add nodes, end other jobs, or ask for {smaller}."
            )
        if now >= self._next_notice:
            self._next_notice = now + _NOTICE_SECONDS
            self._tell(f"resources: {lack}")
            log.warning("waiting for resources: %s", lack)

    def pause(self) -> None:
        time.sleep(POLL_SECONDS)


class GaveUp(Exception):
    """A `GrowthWait` is over."""


class GrowthWait:
    """A silent wait of `seconds` at most. `is_wanted` sleeps for as long as it is told to."""

    def __init__(self, is_wanted: Callable[[float], bool], seconds: float) -> None:
        self._is_wanted, self._deadline = is_wanted, time.monotonic() + seconds

    def lacking(self, lack: str, needs_nodes: bool) -> None:
        self.check(0)

    def pause(self) -> None:
        self.check(POLL_SECONDS)

    def check(self, after: float) -> None:
        if not self._is_wanted(after) or time.monotonic() > self._deadline:
            raise GaveUp
