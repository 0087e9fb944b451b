"""The program's own files, on their way from `worker.output_dir` into the record.

Where the hosts cannot write straight into the record, each node has a *staging* folder, all under
one path. It starts as a copy of what the record has, and the driver collects what changes.
"""

import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from cluster.core import errors
from cluster.record.parts import names_in
from cluster.storage.files import DISK, read_range, storage_for, writing

log = logging.getLogger("podslice")
CHUNK_BYTES = 8 << 20
_PERIOD_SECONDS = 3.0
_REST = 10  # times as long as a round took, before the next
_CLOSE_SECONDS = 1800.0

# Calls one of the functions below on a node, with the staging folder and more arguments.
NodeCaller: TypeAlias = Callable[..., Any]
_Version: TypeAlias = tuple[int, int]


class OutputPlan(NamedTuple):
    folder: str
    is_staged: bool
    earlier: str | None = None  # the record's files


def prepare(plan: OutputPlan) -> None:
    """On a host."""
    DISK.make_directories(plan.folder)
    if not plan.is_staged or plan.earlier is None:
        return
    with DISK.lock(plan.folder):
        if os.path.exists(done := f"{plan.folder}.filled"):
            return
        for name in _files_under(plan.earlier):
            copy, source = os.path.join(plan.folder, name), os.path.join(plan.earlier, name)
            with closing(storage_for(source).open(source)) as old, writing(copy) as new:
                for start in range(0, old.size, CHUNK_BYTES):
                    new.write(read_range(old, start, min(CHUNK_BYTES, old.size - start)))
            os.utime(copy, ns=(0, 0))  # which marks it as unchanged
        Path(done).touch()


def _files_under(folder: str, above: str = "") -> Iterator[str]:
    for name in names_in(folder):
        if storage_for(path := os.path.join(folder, name)).is_file(path):
            yield os.path.join(above, name)
        elif not os.path.islink(path):
            yield from _files_under(path, os.path.join(above, name))


def changed_files(folder: str) -> dict[str, _Version]:
    found = {}
    for path in Path(folder).rglob("*"):
        with suppress(OSError):
            if path.is_file() and (status := path.stat()).st_mtime_ns:
                found[str(path.relative_to(folder))] = status.st_size, status.st_mtime_ns
    return found


def read_chunk(folder: str, name: str, start: int) -> bytes | None:
    """None if the file has gone."""
    with suppress(FileNotFoundError), open(os.path.join(folder, name), "rb") as file:
        file.seek(start)
        return file.read(CHUNK_BYTES)
    return None


def remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    Path(f"{folder}.filled").unlink(missing_ok=True)


class Collector:
    """One attempt's. `target` gives the record's folder for files; with True, once and for all."""

    def __init__(self, staging: str, target: Callable[[bool], str | None]) -> None:
        self._staging, self._target = staging, target
        self._nodes: dict[Hashable, NodeCaller] = {}
        self._copied: dict[Hashable, dict[str, _Version]] = {}
        self._closing, self._starting = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._follow, name="podslice-files", daemon=True)

    def add_node(self, key: Hashable = None, node: NodeCaller | None = None) -> None:
        """By default this one, which an export is committed on."""
        self._nodes.setdefault(key, node or (lambda function, *arguments: function(*arguments)))
        with self._starting:  # hosts that are threads come at once
            if self._thread.ident is None:
                self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.ident is not None:
            self._thread.join(_CLOSE_SECONDS)

    def _follow(self) -> None:
        pause = _PERIOD_SECONDS
        while not self._closing.wait(pause):
            started = time.monotonic()
            if (target := self._target(False)) is not None:
                for key in list(self._nodes):
                    with suppress(errors.Error, OSError):  # the last round says what is wrong
                        self._collect(key, target)
            pause = max(_PERIOD_SECONDS, _REST * (time.monotonic() - started))
        self._finish()

    def _finish(self) -> None:
        target, spare, is_whole = self._target(True), None, True
        for key in self._nodes:
            with suppress(errors.Error, OSError):
                if target is not None:
                    self._collect(key, target)
                    continue
            try:
                if self._nodes[key](changed_files, self._staging):
                    spare = spare or tempfile.mkdtemp(prefix="podslice-output-")
                    self._copied.pop(key, None)
                    self._collect(key, spare)
            except (errors.Error, OSError) as error:
                is_whole = False
                log.warning("the latest files of worker.output_dir may be lost: %s", error)
        if spare is not None:
            why = "its record cannot be written" if target else "it has no record (see `output`)"
            log.warning("the job's worker.output_dir is kept in %s, since %s", spare, why)
        for node in self._nodes.values() if is_whole else ():
            with suppress(errors.Error):
                node(remove, self._staging)

    def _collect(self, key: Hashable, target: str) -> None:
        node, copied = self._nodes[key], self._copied.setdefault(key, {})
        found: dict[str, _Version] = node(changed_files, self._staging)
        for name, version in found.items():
            if not any(each.get(name) == version for each in self._copied.values()):
                with suppress(FileNotFoundError):
                    self._copy(node, name, version[0], os.path.join(target, name))
            copied[name] = version
        for name in copied.keys() - found.keys():  # such as a temporary file
            del copied[name]
            if not any(name in each for each in self._copied.values()):
                storage_for(target).discard(os.path.join(target, name))

    def _copy(self, node: NodeCaller, name: str, size: int, path: str) -> None:
        with writing(path) as file:
            for start in range(0, size, CHUNK_BYTES):
                if (chunk := node(read_chunk, self._staging, name, start)) is None:
                    raise FileNotFoundError(name)
                file.write(chunk)
