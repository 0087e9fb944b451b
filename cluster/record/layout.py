"""The files of a record, in format 1. docs/guides/runs.md describes them for users.

podslice.run.json   the format, and the latest job's heartbeat. It is rewritten
jobs/N.json         what job N ran. To make this file is to become the record's writer
launch.yaml, result.json, events.jsonl, metrics.jsonl, logs/host-N.log, tensorboard/, files/
"""

import io
import os
import re
import socket
import time
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import psutil

from cluster.core.errors import DataLossError, UnimplementedError
from cluster.record.events import Ending
from cluster.storage.files import read_file_if_any

T = TypeVar("T")
FORMAT = 1
IN_CHECKPOINTS = "record"  # its folder in a checkpoint directory
HEAD, JOBS, LAUNCH, RESULT = "podslice.run.json", "jobs", "launch.yaml", "result.json"
EVENTS, METRICS = "events.jsonl", "metrics.jsonl"
LOGS, TENSORBOARD, FILES = "logs", "tensorboard", "files"
NAMES = {HEAD, JOBS, LAUNCH, RESULT, EVENTS, METRICS, LOGS, TENSORBOARD, FILES}
LOG_FILE = re.compile(r"host-([0-9]{1,9})[._]")
HEARTBEAT_SECONDS = 2.0
LOST_SECONDS = 30.0  # of silence, from a driver on another machine
MAX_DOCUMENT_BYTES = 64 << 20
BOM = b"\xef\xbb\xbf"


class DriverLiveness(Enum):
    ALIVE = auto()
    RECENT = auto()  # its process is out of sight, and its heartbeat is fresh
    DEAD = auto()


class Driver(msgspec.Struct):
    hostname: str
    machine: str  # within which a process id means one process
    pid: int
    started: float  # the process, in seconds since the machine booted

    @classmethod
    def here(cls) -> Self:
        return cls(socket.gethostname(), _machine(), os.getpid(), _started(psutil.Process()))

    def is_alive(self) -> bool | None:
        """None if that cannot be seen from here."""
        if self.machine != _machine():
            return None
        try:
            process = psutil.Process(self.pid)
            is_same = abs(_started(process) - self.started) < 2
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.AccessDenied:
            return None
        except (psutil.Error, ValueError, OverflowError):
            return False


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _machine() -> str:
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


class _Versioned(msgspec.Struct):
    format: int


class Head(_Versioned):
    job: int
    driver: Driver
    heartbeat: float
    status: Ending | None = None

    def liveness(self) -> DriverLiveness:
        if self.status is None and (is_alive := self.driver.is_alive()) is not False:
            if is_alive:
                return DriverLiveness.ALIVE
            if time.time() - self.heartbeat < LOST_SECONDS:
                return DriverLiveness.RECENT
        return DriverLiveness.DEAD


class JobInfo(msgspec.Struct):
    name: str
    program: str | None
    args: dict[str, Any]
    launch: dict[str, Any]
    versions: dict[str, str] = {}
    commit: str | None = None


def job_file(folder: str, number: int) -> str:
    return os.path.join(folder, JOBS, f"{number}.json")


def log_file(host: int) -> str:
    return f"host-{host}.log"


def read_head(folder: str) -> Head | None:
    path = os.path.join(folder, HEAD)
    if (content := read_file_if_any(path, MAX_DOCUMENT_BYTES)) is None:
        return None
    if (found := _decode(path, content, _Versioned).format) != FORMAT:
        raise UnimplementedError(
            f"{folder} is a record of format {found}, and this podslice knows format {FORMAT}: "
            "upgrade podslice"
        )
    return _decode(path, content, Head)


def read_document(path: str, kind: type[T]) -> T | None:
    content = read_file_if_any(path, MAX_DOCUMENT_BYTES)
    return None if content is None else _decode(path, content, kind)


def _decode(path: str, content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(content.removeprefix(BOM), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataLossError(f"{path} is damaged ({error}): bring back a copy of it") from None


def as_document(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def as_yaml(value: object) -> bytes:
    from ruamel.yaml import YAML

    YAML().dump(value, text := io.BytesIO())
    return text.getvalue()
