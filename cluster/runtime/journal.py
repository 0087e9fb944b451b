"""One host's events, on their way to the driver.

The program only queues its reports. A thread reads them as the device has them, and sends them in
order with the host's other events.
"""

import logging
import numbers
import reprlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, Protocol, TypeAlias

import numpy as np

from cluster.backends.backend import Backend
from cluster.checkpoint.distributed.observer import Observer
from cluster.checkpoint.distributed.report import SaveReport
from cluster.comm.channel import Channel
from cluster.core.errors import InvalidArgumentError
from cluster.record import events
from cluster.record.bus import flush_period
from cluster.record.events import Event, Use
from cluster.record.metric_lines import MAX_STEP
from cluster.runtime.interrupt import frames_of
from cluster.runtime.scalars import Later, Scalar, Scalars
from cluster.runtime.stopwatch import Stopwatch

log = logging.getLogger("podslice")
MOST_METRICS = 10_000
_STEP = "the step"
_ROWS_AT_ONCE = 5000
_SAMPLE_SECONDS, _SAMPLED_WINDOW_SECONDS = 0.05, 1.0
_POLL_SECONDS = 0.005
_COMMIT_SECONDS = 0.5  # the most that a save waits for the device, and again for the driver

# The names, a row of time, step and values, and whether any of those is a `Later`.
_Report: TypeAlias = tuple[tuple[str, ...], Sequence[Any], bool]


class Outlet(Protocol):
    """The way to the driver's event stream."""

    def send_events(self, batch: Sequence[Event]) -> None: ...

    def wait_until_heard(self, patience: float) -> None:
        """Until the driver has dealt with all that was sent."""


class Journal(Observer):
    """Turns what a host's program does into events for the driver."""

    def __init__(self, host: int, hosts: int, outlet: Outlet, backend: Backend) -> None:
        self._host, self._hosts, self._outlet, self._backend = host, hosts, outlet, backend
        self._queue: deque[_Report | Event] = deque()
        self._flushing, self._ended = threading.Lock(), threading.Event()
        self._scalars, self._names = Scalars(), dict[tuple[str, ...], tuple[str, ...]]()
        self._stopwatch = Stopwatch(host, float, self._queue.append)
        self._has_news = False  # reports since the last save
        self._unread: set[str] = set()

    def begin_program(self, channel: Channel) -> None:
        """On the program's thread."""
        self._ended.set()
        self._ended, self._has_news = threading.Event(), True
        watch = self._stopwatch = Stopwatch(self._host, lambda: channel.waited, self._queue.append)
        self._backend.on_compile(lambda: watch.enter(Use.COMPILING), watch.leave)
        arguments = (self._ended, watch, channel, threading.get_ident())
        threading.Thread(target=self._follow, args=arguments, daemon=True).start()

    def end_program(self, patience: float) -> None:
        self._stopwatch.tell_rest()
        self._backend.on_compile(None, None)
        self._flush_until(lambda: not self._queue, patience)
        self._ended.set()

    def report(self, step: Any, metrics: dict[str, Any]) -> None:
        now, names, has_later = time.time(), tuple(metrics), False
        if (known := self._names.get(names)) is None:
            known = self._learn(names)
        is_plain = type(step) is int and -MAX_STEP <= step <= MAX_STEP
        row: list[Any] = [now, step if is_plain else self._step(step), *metrics.values()]
        for at, name in enumerate(names, 2):
            if type(row[at]) is not float:
                taken = row[at] = self._scalars.take(name, row[at])
                has_later = has_later or type(taken) is Later
        is_step_later = type(row[1]) is Later
        self._queue.append((known, row, has_later or is_step_later))
        self._has_news = True
        if self._hosts > 1 and not is_step_later:
            self._stopwatch.note_step(row[1], now)

    def tell(self, event: Event) -> None:
        """At once, and so maybe before earlier reports."""
        self._outlet.send_events([event])

    def saving(self) -> AbstractContextManager[None]:
        return self._stopwatch.spending(Use.SAVING)

    def restoring(self) -> AbstractContextManager[None]:
        return self._stopwatch.spending(Use.RESTORING)

    def save_started(self, prefix: str, step: int | None) -> None:
        if self._host == 0:
            self._queue.append(events.SaveStarted(prefix, step))

    def shards_written(self) -> None:
        """The steps that a checkpoint holds are not redone, so the record needs them first."""
        if self._hosts > events.MOST_HOSTS_SYNCED or not self._has_news:
            self._flush()
            return
        self._has_news = False
        self._queue.append(marker := events.Committing(self._host))
        self._flush_until(
            lambda: all(each is not marker for each in list(self._queue)), _COMMIT_SECONDS
        )
        self._outlet.wait_until_heard(_COMMIT_SECONDS)

    def saved(self, report: SaveReport, step: int | None) -> None:
        if self._host == 0:
            size = sum(device.size for device in report.devices)
            self.tell(events.Saved(report.prefix, step, size, round(report.seconds, 6)))

    def restored(self, prefix: str | None, step: int | None) -> None:
        if self._host == 0:
            self._queue.append(events.Restored(prefix, step))
            self._flush()

    def watching(self, directory: str) -> None:
        if self._host == 0:
            self.tell(events.Watching(directory))

    def _learn(self, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(self._names) >= MOST_METRICS or len(names) > MOST_METRICS:
            raise InvalidArgumentError(
                f"a host may report {MOST_METRICS:,} metrics in as many combinations: "
                "keep the step, and whatever else changes, out of their names"
            )
        return self._names.setdefault(names, tuple(map(events.printable, names)))

    def _step(self, step: Any) -> Scalar:
        is_whole = isinstance(step, numbers.Integral) and not isinstance(step, bool)
        if is_whole or "int" in str(getattr(step, "dtype", "")):
            taken = self._scalars.take(_STEP, step)
            if isinstance(taken, Later) or abs(taken) < MAX_STEP:
                return taken
        raise InvalidArgumentError(
            f"report takes a step, which is a whole number below 2**53, and then metrics by name, "
            f"as in report(step, loss=loss) or report(step, **metrics). It got {reprlib.repr(step)}"
        )

    def _follow(
        self, ended: threading.Event, watch: Stopwatch, channel: Channel, thread: int
    ) -> None:
        period, flushed = flush_period(self._hosts), time.monotonic()
        looked, samples = flushed, self._hosts > 1 and self._backend.has_hidden_waits
        if samples:
            watch.window_seconds = _SAMPLED_WINDOW_SECONDS
        while not ended.wait(_SAMPLE_SECONDS if samples and self._names else period):
            elapsed, looked = time.monotonic() - looked, time.monotonic()
            is_counted = watch.is_spending or channel.waiting_in is not None
            if samples and not is_counted and self._backend.is_waiting(frames_of(thread)):
                watch.sampled_waits += elapsed
            if looked - flushed >= period:
                flushed = looked
                watch.tell_if_long()
                self._flush()

    def _flush_until(self, is_done: Callable[[], bool], patience: float) -> None:
        deadline = time.monotonic() + patience
        self._flush()
        while not is_done() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._flush()

    def _flush(self) -> None:
        """Up to the first report that the device has not finished."""
        with self._flushing:
            ready: list[Any] = []
            for _ in range(len(self._queue)):
                entry: Any = self._queue[0]
                if type(entry) is tuple and entry[2]:
                    if not all(map(_is_ready, entry[1])):
                        break
                    entry = self._read(*entry[:2])
                self._queue.popleft()
                if entry is not None:
                    ready.append(entry)
            batch: list[Event] = []
            for is_report, group in groupby(ready, lambda entry: type(entry) is tuple):
                entries = list(group)
                batch += self._tables(entries) if is_report else entries
            if batch:
                self._outlet.send_events(batch)

    def _read(self, names: tuple[str, ...], row: Sequence[Any]) -> _Report | None:
        numbers = {}
        for at, value in enumerate(row):
            try:
                numbers[at] = value.read() if type(value) is Later else value
            except Exception as error:
                if (name := names[at - 2] if at > 1 else _STEP) not in self._unread:
                    self._unread.add(name)
                    log.warning("a report of %s is left out: %s", name, error)
        kept = tuple(name for at, name in enumerate(names, 2) if at in numbers)
        return (kept, list(numbers.values()), False) if 1 in numbers else None

    def _tables(self, reports: list[_Report]) -> list[Event]:
        tables: list[Event] = []
        for names, alike in groupby(reports, lambda report: report[0]):
            rows = [report[1] for report in alike]
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                table = np.array(rows[start : start + _ROWS_AT_ONCE], "<f8").tobytes()
                tables.append(events.Reports(self._host, list(names), table))
        return tables


class SnapshotObserver(Observer):
    """A snapshot's time counts as a save's, but it waits for no record."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def saving(self) -> AbstractContextManager[None]:
        return self._journal.saving()

    def shards_written(self) -> None:
        self._journal._flush()  # the steps that it holds are not redone


def _is_ready(value: Any) -> bool:
    try:
        return type(value) is not Later or value.is_ready()
    except RuntimeError:  # reading it will say why
        return True
