"""Writes one job's events into a record's files."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from cluster.checkpoint.pieces.threads import in_one_round_trip
from cluster.core import errors
from cluster.record import events, layout, metric_lines, tensorboard
from cluster.record.events import Event, Row
from cluster.record.layout import Driver, Head, JobInfo
from cluster.record.parts import GrowingFile, names_in, overwrite
from cluster.record.redaction import Redactor
from cluster.storage.files import DISK, is_url, write_new_file

_LONGEST_LINE = 1 << 20
_ROWS_PER_WRITE = 500
_STORE_SECONDS = 2.0  # between two puts of an object


class RecordWriter:
    """To make one claims the record. It raises AlreadyExistsError if another job just has."""

    def __init__(self, folder: str, info: JobInfo, redact: Redactor) -> None:
        self.folder, self._redact = folder, redact
        names, earlier = names_in(folder), layout.read_head(folder)
        self._head = Head(layout.FORMAT, self._next_job(earlier), Driver.here(), time.time())
        self._claim(info)
        self._documents = {layout.LAUNCH: layout.as_yaml(info.launch)}
        self._events = GrowingFile(self._path(layout.EVENTS), names)
        self._metrics = GrowingFile(self._path(layout.METRICS), names)
        board = self._path(layout.TENSORBOARD, tensorboard.file_name(self._head.job))
        self._board = GrowingFile(board, ())
        self._log_names = names_in(self._path(layout.LOGS))
        self._logs: dict[int, GrowingFile] = {}
        self._unended: dict[tuple[int, int], bytes] = {}
        self._headed: set[int] = set()  # hosts whose logs name this attempt
        self._attempt, self._flushed, self._has_board = 0, 0.0, False
        self._has_rows = layout.METRICS in names
        self._begin_program()
        self._may_redo = False
        if earlier is not None and earlier.status is None:
            self.add(events.JobEnded("lost", time=earlier.heartbeat))

    @property
    def unsent_bytes(self) -> int:
        return sum(file.unsent_bytes for file in self._files())

    def _path(self, *names: str) -> str:
        return os.path.join(self.folder, *names)

    def _next_job(self, earlier: Head | None) -> int:
        stems = (name.removesuffix(".json") for name in names_in(self._path(layout.JOBS)))
        numbers = [int(stem) for stem in stems if stem.isascii() and stem.isdigit()]
        if earlier is not None and earlier.liveness() is layout.DriverLiveness.ALIVE:
            raise errors.AlreadyExistsError(f"another job has begun to write {self.folder}")
        return max([*numbers, earlier.job if earlier else 0]) + 1

    def _claim(self, info: JobInfo) -> None:
        made = not is_url(self.folder) and not os.path.exists(self.folder)
        if not is_url(self.folder):
            DISK.make_directories(self.folder)
        if made:  # so that neither git nor Ray takes it for code
            overwrite(self._path(".gitignore"), b"*\n")
        if self._head.job == 1:
            write_new_file(self._path(layout.HEAD), layout.as_document(self._head))
        for name in () if is_url(self.folder) else (layout.JOBS, layout.LOGS, layout.TENSORBOARD):
            DISK.make_directories(self._path(name))
        write_new_file(layout.job_file(self.folder, self._head.job), layout.as_document(info))
        if self._head.job > 1:
            overwrite(self._path(layout.HEAD), layout.as_document(self._head), durably=True)

    def add(self, event: Event) -> None:
        match event:
            case events.Metrics(rows):
                self._add_rows(rows)
            case events.Printed(host, stream, data):
                self._add_output(host, stream, data)
            case events.Result(values):
                self._documents[layout.RESULT] = layout.as_document(values)
            case events.Logged(level, text, _, host):
                label = "warning: " if level >= logging.WARNING else ""
                self._log(host, f"{label}{text}\n")
            case events.AttemptStarted(number):
                self._end_lines()
                self._attempt, self._headed, self._may_redo = number, set(), True
            case events.ProgramStarted():
                self._begin_program()
            case events.Restored(_, int(step)) if not self._reported:
                self._restored_step = step
            case events.ProgramReturned() if self._reported:
                self._may_redo = False
            case events.JobEnded():
                self._end_lines()
        if event.is_stored:
            self._events.write(events.as_line(events.with_text(event, self._redact)))

    def flush(self, status: events.Ending | None = None) -> bool:
        """Whether anything was stored. With a `status`, it is the last."""
        now = time.time()
        if is_url(self.folder) and status is None and now - self._flushed < _STORE_SECONDS:
            return False
        self._flushed = now
        tasks: list[Callable[[], None]] = [f.flush for f in self._files() if f.unsent_bytes]
        tasks += [partial(self._store, name) for name in self._documents]
        in_one_round_trip(self.folder, tasks)
        if status is not None or now - self._head.heartbeat >= layout.HEARTBEAT_SECONDS:
            head = Head(layout.FORMAT, self._head.job, self._head.driver, now, status)
            overwrite(self._path(layout.HEAD), layout.as_document(head), status is not None)
            self._head = head
            return True
        return bool(tasks)

    def _files(self) -> list[GrowingFile]:
        return [self._metrics, self._events, self._board, *self._logs.values()]

    def _store(self, name: str) -> None:
        overwrite(self._path(name), self._documents[name])
        del self._documents[name]

    def _begin_program(self) -> None:
        self._reported: dict[str, int] = {}  # each metric's latest step
        self._restored_step, self._had_rows, self._has_marked = 0, self._has_rows, False

    def _add_rows(self, rows: list[Row]) -> None:
        if not self._has_board:
            self._board.write(tensorboard.header(rows[0].time))
        self._has_board = self._has_rows = True
        if self._may_redo:
            self._drop_redone(rows)
        lines, scalars, reported = [], [], self._reported
        for row in rows:
            lines.append(metric_lines.as_line(row))
            if reported.get(next(iter(row.metrics))) != row.step:  # else a late host's
                scalars.append(tensorboard.scalars(row))
            reported.update(dict.fromkeys(row.metrics, row.step))
        for start in range(0, len(rows), _ROWS_PER_WRITE):
            self._metrics.write(b"".join(lines[start : start + _ROWS_PER_WRITE]))
        self._board.write(b"".join(scalars))

    def _drop_redone(self, rows: list[Row]) -> None:
        """What an earlier attempt reported of a metric, from this one's first step on, led nowhere.

        A metric that starts before the restored step keeps its past: a program may report step 0
        at each start, or count by epoch.
        """
        new = {name: row.step for row in reversed(rows) for name in row.metrics}
        firsts = {
            name: step
            for name, step in new.items()
            if name not in self._reported and step >= self._restored_step
        }
        if firsts and not self._has_marked:
            self._has_marked = True
            self._board.write(tensorboard.restart(rows[0].time, min(firsts.values())))
        if firsts and self._had_rows:
            with suppress(errors.Error):  # readers take a step's later row in any case
                self._metrics.edit_backwards(partial(metric_lines.without_redone, firsts=firsts))

    def _add_output(self, host: int, stream: int, data: bytes) -> None:
        """By whole lines, so that no secret is cut in two. Of a progress bar, its last state."""
        *lines, rest = (self._unended.get((host, stream), b"") + data).split(b"\n")
        rest = rest[rest.rfind(b"\r", 0, -1) + 1 :]
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        self._unended[host, stream] = rest
        if lines:
            last_states = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines)
            self._log(host, b"\n".join([*last_states, b""]).decode(errors="replace"))

    def _end_lines(self) -> None:
        for host, stream in [key for key, rest in self._unended.items() if rest]:
            self._add_output(host, stream, b"\n")

    def _log(self, host: int, text: str) -> None:
        if host not in self._logs:
            path = self._path(layout.LOGS, layout.log_file(host))
            self._logs[host] = GrowingFile(path, self._log_names)
        if host not in self._headed:
            self._headed.add(host)
            text = f"--- job {self._head.job}, attempt {self._attempt} ---\n{text}"
        self._logs[host].write(self._redact(text).encode())
