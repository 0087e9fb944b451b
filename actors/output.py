"""A worker's output goes to files that the driver reads, since Ray's forwarding drops lines.

The files outlast the process, so even the last words before a crash arrive.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import ray

# Marks a line of stdout as a log record: the mark, a level, a space, and the text with its line
# breaks as form feeds. Sharing the file keeps records and prints in order.
RECORD_MARK = b"\x1epodslice\x1e"
Offsets: TypeAlias = tuple[int, int]
Record: TypeAlias = tuple[int, str]  # a log record's level and text
_STREAMS = ("out", "err")
MOST_BYTES_PER_READ = 1 << 20
_POLL_SECONDS = 0.05
_filtering = threading.Lock()


class _RecordHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = f"{record.levelno} {self.format(record)}".replace("\n", "\f")
        os.write(1, RECORD_MARK + text.encode(errors="backslashreplace") + b"\n")


def capture(stem: str) -> None:
    """Redirect the descriptors, so that C libraries and child processes are heard too."""
    for descriptor, stream in enumerate(_STREAMS, 1):
        file = os.open(f"{stem}.{stream}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(file, descriptor)
        os.close(file)
    sys.stdout, sys.stderr = (
        open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )
    log = logging.getLogger("podslice")
    log.setLevel(logging.INFO)
    log.addHandler(_RecordHandler())
    log.propagate = False


@contextmanager
def recording() -> Iterator[list[Record]]:
    """What this thread logs, in a process whose output the driver does not read."""
    records: list[Record] = []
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


def replay(records: list[Record]) -> None:
    for level, text in records:
        logging.getLogger("podslice").log(level, "%s", text)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()


def sizes(stem: str) -> Offsets:
    out, err = (os.path.getsize(f"{stem}.{stream}") for stream in _STREAMS)
    return out, err


def read(stem: str, offsets: Offsets, patience: float) -> list[bytes]:
    """What each stream holds past its offset, waiting up to `patience` seconds for anything."""
    deadline = time.monotonic() + patience
    while sizes(stem) == offsets and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    chunks = []
    for stream, offset in zip(_STREAMS, offsets, strict=True):
        with open(f"{stem}.{stream}", "rb") as file:
            file.seek(offset)
            chunks.append(file.read(MOST_BYTES_PER_READ))
    return chunks


read_left_behind = ray.remote(num_cpus=0, max_retries=0)(read)
