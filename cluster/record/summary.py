"""The story of a run, put together from its record."""

import os
import time
from typing import Any

import msgspec

from cluster.record import events
from cluster.record.events import Event
from cluster.record.goodput import Ledger, Span, goodput
from cluster.record.metric_lines import Series
from cluster.record.reading import Record

_ENDINGS = {
    "lost": "the driver was lost: it was killed, or its machine went away",
    "stopped": "the job was stopped",
    "failed": "the job failed",
}


class AttemptSummary(msgspec.Struct):
    """Attempts count through the whole run."""

    number: int
    job: int
    start: float
    end: float
    ready: float | None = None
    hosts: list[events.HostInfo] = []
    restored_step: int | None = None


class FailureSummary(msgspec.Struct):
    time: float
    attempt: int
    step: int | None
    kind: str
    cause: str
    details: str = ""
    host: int | None = None


class Restart(msgspec.Struct):
    """An attempt that follows a fault, or a job that follows one that did not succeed."""

    time: float
    cause: str
    step: int | None  # that had been reached
    restored_step: int | None = None


class Checkpoint(msgspec.Struct):
    time: float
    name: str
    step: int | None
    bytes: int
    seconds: float


class Summary(msgspec.Struct):
    """A run as `podslice show` tells it."""

    name: str
    record: str
    status: str
    program: str | None
    args: dict[str, Any]
    commit: str | None
    versions: dict[str, str]
    launch: dict[str, Any]
    result: Any
    step: int | None = None
    start: float | None = None
    end: float | None = None
    wall_seconds: float = 0.0  # of its jobs, without the time between them
    goodput: float = 0.0
    seconds: dict[str, float] = {}  # by use
    jobs: list[tuple[float, float]] = []  # the start and the end of each
    attempts: list[AttemptSummary] = []
    restarts: list[Restart] = []
    failures: list[FailureSummary] = []
    checkpoints: list[Checkpoint] = []
    slow_hosts: list[events.SlowHost] = []
    damaged_lines: int = 0
    metrics: dict[str, Series] = {}
    spans: list[Span] = []


def summarize(record: Record) -> Summary:
    status, info = record.status(), record.info()
    summary = Summary(
        info.name,
        record.folder,
        status,
        info.program,
        info.args,
        info.commit,
        info.versions,
        info.launch,
        record.result(),
    )
    story = _Story(summary)
    for event in record.events():
        story.add(event)
    if story.is_live and status == "running":
        story.reach(time.time())
    elif story.is_live:
        story.add(events.JobEnded(record.head.status or "lost", time=record.head.heartbeat))
    seconds = story.ledger.seconds(summary.end or 0.0)
    summary.seconds = {use.value: spent for use, spent in seconds.items()}
    summary.wall_seconds, summary.goodput = sum(seconds.values()), goodput(seconds)
    summary.spans, summary.metrics = story.ledger.spans or [], record.metrics()
    if summary.metrics and (summary.step is None or status != "succeeded"):
        # Progress is stored only now and then.
        most_reported = max(summary.metrics.values(), key=lambda series: len(series.steps))
        summary.step = int(most_reported.steps[-1])
    summary.damaged_lines = record.damaged_lines
    return summary


class _Story:
    def __init__(self, summary: Summary) -> None:
        self.ledger, self.is_live = Ledger(keeps_spans=True), False
        self._summary = summary
        self._unfinished: str | None = None  # why the last job did not succeed
        self._fault: str | None = None
        self._restart: Restart | None = None  # whose program has not yet restored
        self._has_reports = False

    def reach(self, moment: float) -> None:
        summary = self._summary
        summary.start, summary.end = summary.start or moment, max(summary.end or 0, moment)
        summary.jobs[-1] = summary.jobs[-1][0], summary.end
        if summary.attempts and summary.attempts[-1].job == len(summary.jobs):
            summary.attempts[-1].end = summary.end

    def add(self, event: Event) -> None:
        summary = self._summary
        if isinstance(event, events.JobStarted):
            if self.is_live:
                self.add(events.JobEnded("lost", time=summary.end or 0.0))
            self.is_live, self._fault = True, None
            summary.jobs.append((event.time, event.time))
            if self._unfinished is not None:
                self._note_restart(event, self._unfinished)
        if not self.is_live:
            return
        self.reach(event.time)
        if isinstance(event, events.JobEnded):
            event = events.JobEnded(event.status, time=summary.end or event.time)
        self.ledger(event)
        match event:
            case events.AttemptStarted():
                number = len(summary.attempts) + 1
                summary.attempts.append(
                    AttemptSummary(number, len(summary.jobs), event.time, event.time)
                )
            case events.AttemptReady(hosts) if summary.attempts:
                summary.attempts[-1].ready, summary.attempts[-1].hosts = event.time, hosts
            case events.Progress(step):
                summary.step, self._has_reports = step, True
            case events.Saved(prefix, step, size, seconds):
                name = os.path.basename(prefix)
                summary.checkpoints.append(Checkpoint(event.time, name, step, size, seconds))
                summary.step = summary.step if self._has_reports or step is None else step
            case events.Snapshotted(_, step) if not self._has_reports:
                summary.step = step
            case events.Restored(_, int(step)) if summary.attempts:
                self._note_restore(summary.attempts[-1], step)
            case events.Faulted(kind, cause, details, host):
                self._fault = cause
                self._note_failure(event, kind, cause, details, host)
            case events.Restarted(cause):
                self._fault = None
                self._note_restart(event, cause)
            case events.SlowHost():
                summary.slow_hosts.append(event)
            case events.JobEnded(status):
                self._end_job(event, status)

    def _note_restore(self, attempt: AttemptSummary, step: int) -> None:
        if attempt.restored_step is None:
            attempt.restored_step = step
        if self._restart is not None:
            self._restart.restored_step, self._restart = step, None

    def _note_restart(self, event: Event, cause: str) -> None:
        self._restart = Restart(event.time, cause, self._summary.step)
        self._summary.restarts.append(self._restart)

    def _note_failure(self, event: Event, *what: Any) -> None:
        summary = self._summary
        summary.failures.append(
            FailureSummary(event.time, len(summary.attempts), summary.step, *what)
        )

    def _end_job(self, event: Event, status: str) -> None:
        self.is_live, self._unfinished = False, _ENDINGS.get(status)
        if status == "lost":
            self._note_failure(event, "lost", _ENDINGS[status])
        elif self._unfinished and self._fault:
            self._unfinished += f": {self._fault}"
