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


class Blow(NamedTuple):
    kind: str
    host: int
    step: int  # it follows the first save or snapshot of this step or a later one
    delay: float  # as a share of the time between two of those
    is_settled: bool  # whether that one is whole first


def program(blow: Blow | None, host: Host, worker: Worker) -> list[int]:
    """Gives the steps that it saved or took a snapshot of."""
    is_victim = blow is not None and blow.host % worker.count == worker.index
    saboteur, checkpoints = _Saboteur(blow if is_victim else None, worker), worker.checkpoints
    for name in ("save", "snapshot"):
        setattr(checkpoints, name, partial(saboteur.call, getattr(checkpoints, name)))
    work.program(host, worker)
    saboteur.strike_if_due()
    return sorted(saboteur.steps) if worker.index == 0 else []


class _Saboteur:
    def __init__(self, blow: Blow | None, worker: Worker) -> None:
        self.steps: set[int] = set()
        self._blow, self._run = blow, worker._current.get()
        self._timer: threading.Timer | None = None
        self._last = time.monotonic()

    def call(self, method: Callable[..., Any], step: Any, *rest: Any, **options: Any) -> Any:
        self.strike_if_due()
        result, blow = method(step, *rest, **options), self._blow
        self.steps.add(int(step))
        interval, self._last = time.monotonic() - self._last, time.monotonic()
        if blow is not None and self._timer is None and step >= blow.step:
            if blow.is_settled:
                self._run.saver.drain()
                self._run.snapshotter.drain()
            self._timer = threading.Timer(blow.delay * interval, self._strike)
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
        blow, self._blow = self._blow, None
        if blow is not None:
            os.kill(os.getpid(), SIGNALS[blow.kind])
