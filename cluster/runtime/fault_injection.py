"""Runs the launch file's program with one planned fault, for `podslice chaos`.

The victim signals itself between two of the program's checkpoints, so that a fault comes at the
same step however fast the program is, and can hit no other process.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cluster.runtime import work
from cluster.runtime.host import Host
from cluster.runtime.worker import Worker

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "preemption": signal.SIGTERM}
_NOTICE_SECONDS = 30.0


class PlannedFault(NamedTuple):
    kind: str
    host: int
    step: int  # it follows the first save or snapshot of this step or a later one
    delay: float  # as a share of the time between two of those
    is_settled: bool  # whether that one is whole first


def program(fault: PlannedFault | None, host: Host, worker: Worker) -> list[int]:
    """Gives the steps that it saved or took a snapshot of."""
    is_victim = fault is not None and fault.host % worker.count == worker.index
    injector, checkpoints = _Injector(fault if is_victim else None, worker), worker.checkpoints
    for name in ("save", "snapshot"):
        setattr(checkpoints, name, partial(injector.call, getattr(checkpoints, name)))
    work.program(host, worker)
    injector.strike_if_due()
    return sorted(injector.steps) if worker.index == 0 else []


class _Injector:
    def __init__(self, fault: PlannedFault | None, worker: Worker) -> None:
        self.steps: set[int] = set()
        self._fault, self._run = fault, worker._current.get()
        self._timer: threading.Timer | None = None
        self._last = time.monotonic()

    def call(self, method: Callable[..., Any], step: Any, *rest: Any, **options: Any) -> Any:
        self.strike_if_due()
        result, fault = method(step, *rest, **options), self._fault
        self.steps.add(int(step))
        interval, self._last = time.monotonic() - self._last, time.monotonic()
        if fault is not None and self._timer is None and step >= fault.step:
            if fault.is_settled:
                self._run.saver.drain()
                self._run.snapshotter.drain()
            self._timer = threading.Timer(fault.delay * interval, self._strike)
            self._timer.start()
        return result

    def strike_if_due(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        self._timer.join()
        self._strike()
        # A quick program that does not call should_stop() would end before its notice runs out.
        deadline = time.monotonic() + _NOTICE_SECONDS
        while not self._run.listens and time.monotonic() < deadline:
            time.sleep(0.01)

    def _strike(self) -> None:
        fault, self._fault = self._fault, None
        if fault is not None:
            os.kill(os.getpid(), SIGNALS[fault.kind])
