"""A worker's output and events go to files that the driver reads. Ray's forwarding drops lines.

The files outlast the process, so even the last words before a crash arrive.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

import ray

from cluster.record.events import Event, Logged, as_line

Offsets: TypeAlias = tuple[int, ...]  # in each of the files
LogLine: TypeAlias = tuple[int, str]  # a log record's level and text
_FILES = ("out", "err", "events")
START: Offsets = (0, 0, 0)
MOST_BYTES_PER_READ = 1 << 20
_POLL_SECONDS = 0.05
_filtering = threading.Lock()


class FileTails(NamedTuple):
    data: list[bytes]  # of each file
    clock: float  # of the node, as it was read


class EventFile(logging.Handler):
    """A worker's outlet. It also takes podslice's log records."""

    def __init__(self, stem: str) -> None:
        super().__init__()
        self._stem, self._descriptor = stem, _append_to(f"{stem}.events")
        self._changed, self._written, self._heard = threading.Condition(), 0, 0

    def emit(self, record: logging.LogRecord) -> None:
        self.send_events([Logged(record.levelno, self.format(record), os.fstat(1).st_size)])

    def send_events(self, batch: Sequence[Event]) -> None:
        lines = b"".join(map(as_line, batch))
        with self._changed, suppress(OSError):  # a full disk must not end the job over this
            self._written += os.write(self._descriptor, lines)
            self._changed.notify_all()

    def wait_until_heard(self, patience: float) -> None:
        with self._changed:
            written = self._written
            self._changed.wait_for(lambda: self._heard >= written, patience)

    def read(self, offsets: Offsets, patience: float) -> FileTails:
        """Waits for anything past `offsets`, up to which the driver has dealt with everything."""
        deadline = time.monotonic() + patience
        with self._changed:
            self._heard = max(self._heard, offsets[-1])
            self._changed.notify_all()
            while sizes(self._stem) == offsets and time.monotonic() < deadline:
                self._changed.wait(_POLL_SECONDS)
        return read(self._stem, offsets)


def _append_to(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def capture(stem: str) -> EventFile:
    """Redirect the descriptors, so that C libraries and child processes are heard too."""
    for descriptor, stream in enumerate(_FILES[:2], 1):
        file = _append_to(f"{stem}.{stream}")
        os.dup2(file, descriptor)
        os.close(file)
    sys.stdout, sys.stderr = (
        open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )
    log = logging.getLogger("podslice")
    log.setLevel(logging.INFO)
    log.addHandler(outlet := EventFile(stem))
    log.propagate = False
    return outlet


@contextmanager
def recording() -> Iterator[list[LogLine]]:
    """What this thread logs, in a process whose output the driver does not read."""
    records: list[LogLine] = []
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            records.append((record.levelno, record.getMessage()))
        return record.thread != thread

    log = logging.getLogger("podslice")
    if log.level != logging.INFO:
        log.setLevel(logging.INFO)
    with _filtering:  # a new list each time, since another thread may be going through the old
        log.filters = [*log.filters, keep]
    try:
        yield records
    finally:
        with _filtering:
            log.filters = [each for each in log.filters if each is not keep]


def replay(records: list[LogLine]) -> None:
    for level, text in records:
        logging.getLogger("podslice").log(level, "%s", text)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()


def sizes(stem: str) -> Offsets:
    return tuple(os.path.getsize(f"{stem}.{name}") for name in _FILES)


def read(stem: str, offsets: Offsets) -> FileTails:
    """The events come last, so that they include each one that precedes the output."""
    data = []
    for name, offset in zip(_FILES, offsets, strict=True):
        with open(f"{stem}.{name}", "rb") as file:
            file.seek(offset)
            data.append(file.read(MOST_BYTES_PER_READ))
    return FileTails(data, time.time())


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


call_on_node: Any = ray.remote(num_cpus=0, max_retries=0)(_call)  # for what a dead host left
