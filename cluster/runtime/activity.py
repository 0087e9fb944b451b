"""Whether a process is working, waiting for XLA, idle or frozen."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import psutil

from cluster.runtime.interrupt import frames_of

if TYPE_CHECKING:
    from cluster.backends.backend import Backend

_BUSY_CORES = 0.1  # an idle worker of Ray's takes about 0.03
_SAMPLES_PER_TIMEOUT = 20
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.5, 60.0
_PROBE_SECONDS = 1.0


class Sample(NamedTuple):
    is_busy: bool = False
    xla_wait: int | None = None  # the wait's number


class Activity:
    """Samples this process and its children. That is not free, so a sample stands for a while."""

    def __init__(self, hang_timeout: float, backend: "Backend | None" = None) -> None:
        period = hang_timeout / _SAMPLES_PER_TIMEOUT
        self._period = min(max(period, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        self._backend = backend
        self._time, self._cpu = time.monotonic(), time.process_time()
        self._sample, self._printed = Sample(), _bytes_printed()

    def sample(self, thread: int | None = None) -> Sample:
        """`thread` is the one that runs the program, if any does."""
        if (elapsed := time.monotonic() - self._time) >= self._period:
            own, others = time.process_time(), _cpu_of_children()
            is_busy = own + others - self._cpu > _BUSY_CORES * elapsed
            self._sample = Sample(is_busy)
            if self._backend is not None:
                self._sample = Sample(*self._backend.look(frames_of(thread), is_busy))
            printed, self._printed = self._printed, _bytes_printed()
            if self._printed != printed:  # as an upload does, which needs little CPU
                self._sample = self._sample._replace(is_busy=True)
            self._time, self._cpu = time.monotonic(), time.process_time() + others
        return self._sample


def _bytes_printed() -> int:
    """A worker's stdout and stderr are files."""
    with suppress(OSError):
        return os.fstat(1).st_size + os.fstat(2).st_size
    return 0


def _cpu_of_children() -> float:
    process = psutil.Process()
    own = process.cpu_times()
    seconds = own.children_user + own.children_system
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds


def frozen(pids: Sequence[int]) -> list[int]:
    """Those of this machine's processes in which no thread runs.

    Ray's own threads tick without the GIL, so a process that only holds it is not among them.
    """
    if sys.platform != "linux":
        return [pid for pid in pids if _is_stopped(pid)]
    before = list(map(_cpu_nanoseconds, pids))
    time.sleep(_PROBE_SECONDS)
    return [
        pid
        for pid, then in zip(pids, before, strict=True)
        if (_is_stopped(pid) if then is None else _cpu_nanoseconds(pid) == then)
    ]


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return True


def _cpu_nanoseconds(pid: int) -> int | None:
    with suppress(OSError):
        return time.clock_gettime_ns(~pid << 3 | 2)  # the clock that clock_getcpuclockid gives
    return None
