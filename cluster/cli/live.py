"""What `podslice run` shows of a job's progress: a live line or plain ones, and then a summary."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from rich.cells import set_cell_size

from cluster.cli import run_text
from cluster.cli.reporting import printable, say
from cluster.job.telemetry import Telemetry
from cluster.record import events
from cluster.record.status import Status

PLAIN_SECONDS = 10.0
_ERASE = "\r\x1b[K"


@contextmanager
def watching(telemetry: Telemetry) -> Iterator[None]:
    """Around a job's whole life."""
    status = telemetry.status
    try:
        with ExitStack() as stack:
            # Both, since what goes through `| tee` would come at any moment.
            if sys.stderr.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
                line = stack.enter_context(_live_line())
                telemetry.events.listen(lambda event: _redraw(line, status, event))
            else:
                telemetry.events.listen(_PlainLines(status))
            yield
    finally:
        if status.hosts or status.restarts:  # else it never started, and the error says it all
            say("\n".join(map(printable, run_text.ending(status, telemetry.ledger.seconds()))))


def _redraw(line: "_LiveLine", status: Status, event: events.Event) -> None:
    if isinstance(event, events.Tick):
        line.show(printable(run_text.live(status)))


class _PlainLines:
    def __init__(self, status: Status) -> None:
        self._status, self._step = status, status.step
        self._due = time.monotonic() + PLAIN_SECONDS

    def __call__(self, event: events.Event) -> None:
        status, now = self._status, time.monotonic()
        if isinstance(event, events.Metrics) and now >= self._due and status.step != self._step:
            self._due, self._step = now + PLAIN_SECONDS, status.step
            say(printable(run_text.live(status)))


class _LiveLine:
    """The terminal's last line. It yields to whatever else is written, such as a progress bar."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal, self._lock = terminal, threading.RLock()
        self._text = self._drawn = ""
        self._is_free, self._is_closed = True, False  # whether the cursor's line is otherwise empty

    def show(self, text: str) -> None:
        with self._lock:
            self._text = "" if self._is_closed else text
            self._draw(self._text)

    def close(self) -> None:
        self._is_closed = True
        self.show("")

    def write_above(self, file: TextIO, text: str) -> int:
        if not text:
            return file.write(text)
        with self._lock:
            self._draw("")
            written = file.write(text)
            file.flush()
            self._is_free = text.endswith("\n")
            self._draw(self._text)
            return written

    def _draw(self, text: str) -> None:
        if self._is_free and text != self._drawn:
            self._drawn = text
            with suppress(OSError, ValueError):  # a closed terminal must not end the training
                width = os.get_terminal_size(self._terminal.fileno()).columns or 80
                self._terminal.write(_ERASE + set_cell_size(text, width - 1).rstrip())
                self._terminal.flush()


class _Above:
    """A terminal's stream, whose text goes above the live line."""

    def __init__(self, file: TextIO, line: _LiveLine) -> None:
        self._file, self._line = file, line

    def write(self, text: str) -> int:
        return self._line.write_above(self._file, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


@contextmanager
def _live_line() -> Iterator[_LiveLine]:
    line = _LiveLine(sys.stderr)
    with ExitStack() as stack:
        stack.callback(line.close)
        stack.enter_context(redirect_stderr(cast(TextIO, _Above(sys.stderr, line))))
        stack.enter_context(redirect_stdout(cast(TextIO, _Above(sys.stdout, line))))
        yield line
