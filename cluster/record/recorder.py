"""The listener that keeps a job's record, on a thread of its own.

Storage that is slow, full or away costs the job a warning, and at most some of the record.
"""

import logging
import threading
import time
from collections.abc import Callable

from cluster.core import errors
from cluster.record import events, layout
from cluster.record.events import Event
from cluster.record.layout import JobInfo
from cluster.record.placing import Placer, Undecided
from cluster.record.redaction import Redactor
from cluster.record.writer import RecordWriter
from cluster.storage.files import is_url

log = logging.getLogger("podslice")
MOST_ROWS_QUEUED = 50_000  # or as much in text, at _ROW_BYTES a row
MOST_BYTES_UNSENT = 64 << 20
STUCK_SECONDS = 5.0
CLOSE_SECONDS = 20.0
_ROW_BYTES = 500
_IDLE_SECONDS, _RETRY_SECONDS, _COMMIT_SECONDS = 0.5, 2.0, 0.25
_RECORDED = (events.Metrics, events.Printed, events.Result)


class Recorder:
    """The listener that writes a run's record."""

    def __init__(self, placer: Placer, describe: Callable[[], JobInfo], redact: Redactor) -> None:
        self._placer, self._describe, self._redact = placer, describe, redact
        self._writer: RecordWriter | None = None
        self._changed = threading.Condition()
        self._queue: list[Event] = []
        self._queued = self._asked = self._served = 0  # rows; wishes for a pass, and those met
        self._busy_since: float | None = None
        self._ending: events.Ending | None = None
        self._must_choose = self._is_over = self._is_failing = self._has_dropped = False
        self._judged: object = None  # the signs that last left the folder undecided
        self._next_try = 0.0
        self._thread = threading.Thread(target=self._work, name="podslice-record", daemon=True)
        self._thread.start()

    def __repr__(self) -> str:
        return "its record"

    @property
    def folder(self) -> str | None:
        """None until it is chosen and claimed."""
        return self._writer.folder if self._writer else None

    def __call__(self, event: Event) -> None:
        self._placer.note(event)
        if isinstance(event, events.Committing):
            if not is_url(self.folder or ""):
                self.catch_up(_COMMIT_SECONDS)
        elif event.is_stored or isinstance(event, _RECORDED):
            self._enqueue(event)

    def catch_up(self, patience: float, must_choose: bool = False) -> None:
        """Waits until the thread has done what it can with every event so far."""
        with self._changed:
            self._must_choose |= must_choose
            asked = self._asked = self._asked + 1
            self._changed.notify_all()
            if not (self._is_stuck() or self._is_failing):
                self._changed.wait_for(lambda: self._served >= asked or self._is_over, patience)

    def wait_for_folder(self) -> None:
        """At an attempt's end, for its files. A store's first answer can take many seconds."""
        self.catch_up(0, must_choose=True)
        with self._changed:
            self._changed.wait_for(
                lambda: self._writer or self._is_over or self._is_failing, CLOSE_SECONDS
            )

    def close(self) -> None:
        """After `JobEnded`."""
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            log.warning("the run's record lacks its end: its storage does not answer")

    def _is_stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > STUCK_SECONDS

    def _has_room(self) -> bool:
        return self._queued < MOST_ROWS_QUEUED or self._is_over

    def _enqueue(self, event: Event) -> None:
        with self._changed:
            if not self._has_room():
                self.catch_up(STUCK_SECONDS, must_choose=True)
            if self._is_over:
                return
            if isinstance(event, events.JobEnded):
                self._ending, self._must_choose = event.status, True
            elif not self._has_room():
                self._tell_of_gap()
                return
            self._queue.append(event)
            self._queued += _weight(event)
            if self._writer is not None or self._ending:
                self._changed.notify_all()

    def _tell_of_gap(self) -> None:
        if not self._has_dropped:
            self._has_dropped = True
            log.warning("the run's record will have a gap: its storage has fallen too far behind")

    def _work(self) -> None:
        try:
            while not self._is_over:
                self._take_turn()
                with self._changed:
                    if not (self._asked > self._served or self._ending or self._has_work()):
                        self._changed.wait(_IDLE_SECONDS)
        except Exception:
            log.exception("the job goes on without its record")
        finally:
            with self._changed:
                self._is_over, self._queue = True, []
                self._changed.notify_all()

    def _has_work(self) -> bool:
        return bool(self._queue) and self._writer is not None and not self._is_failing

    def _take_turn(self) -> None:
        asked, ending, self._busy_since = self._asked, self._ending, time.monotonic()
        try:
            if ending or not self._is_failing or time.monotonic() >= self._next_try:
                self._write(ending)
        except (errors.Error, OSError) as error:
            self._next_try = time.monotonic() + _RETRY_SECONDS
            if not self._is_failing:
                log.warning("the job goes on, but its record cannot be written: %s", error)
            self._is_failing = True
        with self._changed:
            self._served, self._busy_since = asked, None
            self._is_over |= ending is not None
            self._changed.notify_all()

    def _write(self, ending: events.Ending | None) -> None:
        if (writer := self._writer or self._open()) is None:
            return
        if writer.unsent_bytes > MOST_BYTES_UNSENT:
            writer.flush()
        with self._changed:
            queue, self._queue, self._queued = self._queue, [], 0
        for event in queue:
            writer.add(event)
        if writer.flush(ending) and self._is_failing:
            self._is_failing = False
            log.info("the run's record is being written again")

    def _open(self) -> RecordWriter | None:
        must, signs = self._must_choose, self._placer.signs
        is_waiting = signs == self._judged and time.monotonic() < self._next_try
        while self._writer is None and (must or self._is_failing or not is_waiting):
            if (folder := self._placer.choose(must)) is None:
                self._is_over = True
                break
            if isinstance(folder, Undecided):
                pause = layout.HEARTBEAT_SECONDS if folder is Undecided.FOR_NOW else float("inf")
                self._judged, self._next_try = signs, time.monotonic() + pause
                self._is_failing = False
                break
            try:
                self._writer = RecordWriter(folder, self._describe(), self._redact)
            except errors.AlreadyExistsError:
                if layout.read_head(folder) is None:  # no rival, but a file that is in the way
                    raise
                time.sleep(0.05)
        return self._writer


def _weight(event: Event) -> int:
    if isinstance(event, events.Metrics):
        return sum(1 + len(row.metrics) // 10 for row in event.rows)
    return 1 + (len(event.data) // _ROW_BYTES if isinstance(event, events.Printed) else 0)
