"""A job's one stream of events. From the hosts' reports it derives metrics and progress."""

import logging
import threading
import time

import numpy as np

from cluster.record import events
from cluster.record.events import Event, Listener
from cluster.record.merging import Merger, table_of
from cluster.record.stragglers import Stragglers

log = logging.getLogger("podslice")
TICK_SECONDS = 0.25
_PROGRESS_SECONDS = 10.0
_PROGRAM_EDGES = (
    events.ProgramStarted,
    events.ProgramReturned,
    events.Faulted,
    events.AttemptStarted,
    events.JobEnded,
)


def flush_period(hosts: int) -> float:
    """How long a host holds its reports back, so that the driver takes about 200 calls a second."""
    return min(max(TICK_SECONDS, hosts / 200), 5.0)


class EventBus:
    """Listeners hear every event in one order, one at a time, on whichever thread published it."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._hosts = 1
        self._begin_program()
        threading.Thread(target=self._tick, name="podslice-events", daemon=True).start()

    def listen(self, listener: Listener) -> None:
        with self._lock:
            self._listeners = [*self._listeners, listener]

    def unlisten(self, listener: Listener) -> None:
        with self._lock:
            self._listeners = [each for each in self._listeners if each != listener]

    def publish(self, event: Event) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._derive_from(event)
            if event.is_stored:
                self._tell_progress()
            self._tell(event)
            if isinstance(event, events.JobEnded):
                self._closed.set()

    def _derive_from(self, event: Event) -> None:
        match event:
            case events.Reports():
                self._merger.add(event, time.monotonic())
                if event.host == 0:
                    self._follow_steps(event)
                if self._merger.is_full:
                    self._tell_metrics()
                    self._tell_metrics(everything=self._merger.is_full)
            case events.Pace():
                self._stragglers.add(event)
            case events.Committing(host):
                self._merger.note_save(host)
                self._tell_metrics()
            case events.Tick():
                self._tell_metrics()
                self._tell(*self._stragglers.found())
                if time.monotonic() - self._progress_told > _PROGRESS_SECONDS:
                    self._tell_progress()
            case events.AttemptReady(hosts):
                self._hosts = len(hosts)
            case _ if isinstance(event, _PROGRAM_EDGES):
                self._tell_metrics(everything=True)
                self._tell(*self._stragglers.found(is_last_look=True))
                self._tell_progress()
                self._begin_program()

    def _begin_program(self) -> None:
        self._merger = Merger(self._hosts, flush_period(self._hosts))
        self._stragglers = Stragglers()
        self._progress: events.Progress | None = None  # not yet told
        self._step, self._steps_seen, self._progress_told = -np.inf, 0, time.monotonic()

    def _follow_steps(self, reports: events.Reports) -> None:
        """The first two are told singly, since they show how long the first took."""
        table = table_of(reports)
        table = table[np.diff(table[:, 1], prepend=self._step) != 0]
        while len(table):
            count = 1 if self._steps_seen < 2 else len(table)
            (when, self._step), table = table[count - 1, :2].tolist(), table[count:]
            earlier = self._progress.count if self._progress else 0
            self._progress = events.Progress(int(self._step), earlier + count, time=when)
            self._steps_seen += count
            if self._steps_seen <= 2:
                self._tell_progress()

    def _tell_progress(self) -> None:
        progress, self._progress = self._progress, None
        if progress is not None:
            self._progress_told = time.monotonic()
            self._tell(progress)

    def _tell_metrics(self, everything: bool = False) -> None:
        for rows in self._merger.rows(time.monotonic(), everything):
            self._tell(events.Metrics(rows))

    def _tell(self, *news: Event) -> None:
        for event in news:
            for listener in self._listeners:
                try:
                    listener(event)
                except Exception:  # whoever only watches must not cost the job
                    log.exception("the job goes on without %r, which has failed", listener)
                    self.unlisten(listener)

    def _tick(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            self.publish(events.Tick())
