"""What a job is doing now, as its events leave it."""

from collections import deque

import msgspec

from cluster.record import events
from cluster.record.events import Event

_RATE_SECONDS = 10.0
_MOST_METRICS = 1000
_STATES: dict[type[Event], str] = {
    events.AttemptStarted: "starting",
    events.AttemptReady: "idle",
    events.ProgramStarted: "running",
    events.ProgramReturned: "idle",
    events.Faulted: "idle",
    events.Restarted: "restarting",
    events.Grew: "restarting",
}


class Status(msgspec.Struct):
    name: str
    id: str
    driver_pid: int
    state: str = "starting"
    attempt: int = msgspec.field(default=1, name="generation")  # as `status --json` calls it
    hosts: list[events.HostInfo] = []
    last_checkpoint: str | None = None  # saved or restored
    waiting_for: str | None = None
    restarts: list[str] = []
    step: int | None = None
    steps_per_second: float | None = None
    metrics: dict[str, float] = {}
    record: str | None = None


class StatusTracker:
    def __init__(self, status: Status) -> None:
        self.status = status
        self._recent: deque[events.Row] = deque(maxlen=100)

    def __call__(self, event: Event) -> None:
        status = self.status
        status.state = _STATES.get(type(event), status.state)
        match event:
            case events.AttemptStarted(number):
                status.attempt, status.hosts = number, []
            case events.AttemptReady(hosts):
                status.hosts, status.waiting_for = hosts, None
            case events.ProgramStarted() | events.Faulted():
                self._recent.clear()
                status.steps_per_second = None
            case events.Waiting(what):
                status.waiting_for = what
            case events.Restarted(cause):
                status.restarts.append(cause)
            case events.JobEnded(ending):
                status.state = ending
            case events.Saved(prefix, step) | events.Restored(str(prefix), step):
                status.last_checkpoint = prefix
                if step is not None and (not status.metrics or type(event) is events.Restored):
                    status.step = step
            case events.Snapshotted(_, step) if not status.metrics:
                status.step = step
            case events.Metrics(rows):
                self._note(rows)

    def _note(self, rows: list[events.Row]) -> None:
        status, recent, last = self.status, self._recent, rows[-1]
        for row in rows:
            if len(status.metrics) < _MOST_METRICS or row.metrics.keys() <= status.metrics.keys():
                status.metrics.update(row.metrics)
        if recent and last.step <= recent[-1].step:  # from a late host, or of another counter
            return
        recent.extend([last] if recent else [rows[0], last])
        while len(recent) > 2 and last.time - recent[1].time > _RATE_SECONDS:
            recent.popleft()
        status.step = last.step
        if (seconds := last.time - recent[0].time) > 0:
            status.steps_per_second = (last.step - recent[0].step) / seconds
