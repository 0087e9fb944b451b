"""Reads a record, also while its job writes it."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from cluster.checkpoint.pieces.threads import in_one_round_trip
from cluster.core.collector import no_full_collections
from cluster.core.errors import NotFoundError
from cluster.record import events, layout, metric_lines
from cluster.record.events import Ending, Event
from cluster.record.layout import DriverLiveness, Head, JobInfo
from cluster.record.metric_lines import Series
from cluster.record.parts import names_in, parts_of, read_from
from cluster.storage.files import is_url, storage_for
from cluster.storage.paths import PathLike, as_path

_OBJECTS_AT_ONCE = 32


class Record:
    """`path` is a record, or a checkpoint directory that holds one."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path).rstrip("/") or "/"
        self.folder, self.head = _find(self.path)
        self.damaged_lines = 0

    def status(self) -> Ending | Literal["running"]:
        """It reads the head anew."""
        if (head := self.head).status is None:
            liveness = head.liveness()  # first: a job that ends writes its status before it dies
            self.head = layout.read_head(self.folder) or head
            if self.head != head:
                liveness = self.head.liveness()
            if self.head.status is None and liveness is not DriverLiveness.DEAD:
                return "running"
        return self.head.status or "lost"

    def info(self) -> JobInfo:
        """The latest job's. One that was killed as it began has none."""
        for number in range(self.head.job, max(self.head.job - 100, 0), -1):
            if info := layout.read_document(layout.job_file(self.folder, number), JobInfo):
                return info
        return JobInfo(os.path.basename(self.path), None, {}, {})

    def result(self) -> Any:
        return layout.read_document(os.path.join(self.folder, layout.RESULT), list[Any])

    def events(self) -> Iterator[Event]:
        for content in self._contents(layout.EVENTS):
            found, damaged = metric_lines.decoded(events.DECODER, content)
            self.damaged_lines += damaged
            yield from found

    @no_full_collections()
    def metrics(self) -> dict[str, Series]:
        series, damaged = metric_lines.read_series(self._contents(layout.METRICS))
        self.damaged_lines += damaged
        return series

    def _contents(self, name: str) -> Iterator[bytes]:
        paths = list(parts_of(os.path.join(self.folder, name), names_in(self.folder)).values())
        batch = _OBJECTS_AT_ONCE if is_url(self.folder) else 1
        for start in range(0, len(paths), batch):
            reads = [partial(read_from, path, 0) for path in paths[start : start + batch]]
            yield from in_one_round_trip(self.folder, reads)


def _find(path: str) -> tuple[str, Head]:
    if not storage_for(path).is_directory(path):
        raise NotFoundError(f"{path} is not a folder: give a run's record or checkpoint directory")
    for folder in (path, os.path.join(path, layout.IN_CHECKPOINTS)):
        if storage_for(folder).is_directory(folder) and (head := layout.read_head(folder)):
            return folder, head
    raise NotFoundError(
        f"{path} holds no record of a run. A job keeps one in its launch file's `output`; else in "
        "its checkpoint directory, from its first restore, report or save; else in runs/NAME"
    )


class LogReader:
    """Gives each line of the hosts' logs once."""

    def __init__(self, record: Record) -> None:
        self._folder = os.path.join(record.folder, layout.LOGS)
        self._places: dict[int, tuple[int, int]] = {}  # each host's part, and the offset in it

    def hosts(self) -> list[int]:
        found = map(layout.LOG_FILE.match, names_in(self._folder))
        return sorted({int(match[1]) for match in found if match})

    def new_lines(self, hosts: list[int]) -> Iterator[tuple[int, list[str]]]:
        names = names_in(self._folder)
        for host in hosts:
            last, offset = self._places.get(host, (0, 0))
            path = os.path.join(self._folder, layout.log_file(host))
            for number, part in parts_of(path, names).items():
                if number >= last:
                    start = offset if number == last else 0
                    whole, end, _ = read_from(part, start).rpartition(b"\n")
                    self._places[host] = number, start + len(whole + end)
                    if end:
                        yield host, whole.decode(errors="replace").split("\n")
