"""The listener that gives a job's metrics to Ray, for its dashboard and for Prometheus."""

import time

from ray.util.metrics import Gauge

from cluster.record import events
from cluster.record.goodput import Ledger, goodput
from cluster.record.status import Status

_PERIOD_SECONDS = 1.0


class RayMetrics:
    def __init__(self, status: Status, ledger: Ledger) -> None:
        self._status, self._ledger, self._due = status, ledger, 0.0
        self._metric = self._gauge("metric", "The latest value of a reported metric.", "metric")
        self._step = self._gauge("step", "The latest step.")
        self._goodput = self._gauge("goodput", "The productive share of the job's time.")
        self._restarts = self._gauge("restarts", "The job's attempts after its first.")
        self._seconds = self._gauge("seconds", "The job's time, by what it went to.", "use")

    def __repr__(self) -> str:
        return "Ray's metrics"

    def __call__(self, event: events.Event) -> None:
        is_due = isinstance(event, events.Tick) and time.monotonic() >= self._due
        if not (is_due or isinstance(event, events.ProgramReturned)):
            return
        self._due = time.monotonic() + _PERIOD_SECONDS
        status, seconds = self._status, self._ledger.seconds(event.time)
        for name, value in status.metrics.items():
            self._metric.set(value, {"metric": name})
        for use, spent in seconds.items():
            self._seconds.set(spent, {"use": use.name.lower()})
        if status.step is not None:
            self._step.set(status.step)
        self._goodput.set(goodput(seconds))
        self._restarts.set(len(status.restarts))

    def _gauge(self, name: str, description: str, *tags: str) -> Gauge:
        gauge = Gauge(f"podslice_{name}", description, ("run", "id", *tags))
        gauge.set_default_tags({"run": self._status.name, "id": self._status.id})
        return gauge
