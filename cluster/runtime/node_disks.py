"""How the hosts of a job on several nodes reach the copy of a path that counts: the driver's."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

from cluster import checkpoint
from cluster.checkpoint.directory.state_file import STATE_FILE
from cluster.checkpoint.directory.steps import has_checkpoints
from cluster.checkpoint.distributed.disks import Disks
from cluster.checkpoint.reader import Reader
from cluster.comm.failure import Failure
from cluster.comm.group import Group
from cluster.core import wording
from cluster.core.errors import Error, FailedPreconditionError, NotFoundError
from cluster.runtime import probes
from cluster.runtime.file_server import FileServerLink
from cluster.runtime.remote_disk import MOST_WRITING_HOSTS, RemoteDisk
from cluster.storage.base import Files
from cluster.storage.files import DISK, is_url
from cluster.storage.paths import files_to_write

log = logging.getLogger("podslice")
T = TypeVar("T")
_PROBE, _TURN = "probe()", "write_in_turn()"


class _SaveRoute(NamedTuple):
    directory: str
    streaming: list[int] | None  # the hosts that do not share it; None until they have been asked
    folder: str  # of the parts


@dataclass(frozen=True, slots=True)
class _ServedCopy:
    """The checkpoint is on the driver's node. A host that sees `probe` shares its directory."""

    probe: str | None


@dataclass(frozen=True, slots=True)
class _OwnCopies:
    """The checkpoint is only on the hosts, as a download cache may be."""

    path: str
    files: list[str]
    fingerprint: bytes

    def open(self, host: int) -> Reader:
        with suppress(Error):
            if probes.fingerprint(self.files) == self.fingerprint:
                return checkpoint.open(self.path)
        raise FailedPreconditionError(
            f"the driver's node has no {self.path}, and host {host} lacks the copy that host 0 "
            "has, or has another: put it on the driver's node, or on every host"
        )


class NodeDisks(Disks):
    """`directory` is the launch file's. With a URL, every host goes straight to the store."""

    def __init__(self, server: FileServerLink, hosts: int, directory: str | None) -> None:
        self._server, self._hosts, self._directory = server, hosts, directory
        self._streaming: dict[str, list[int]] = {}  # on host 0, by directory
        self._warned: set[str] = set()

    def at_home(self, path: str, function: Callable[..., T], *arguments: Any) -> T:
        if is_url(path):
            return function(*arguments)
        result: T = self._server.call("run", function, *arguments)
        return result

    def route_save(self, prefix: str, folder: str) -> object:
        directory = os.path.dirname(prefix)
        return (
            None
            if is_url(prefix)
            else _SaveRoute(directory, self._streaming.get(directory), folder)
        )

    def forget_routes(self) -> None:
        self._streaming.clear()

    def write(
        self, group: Group, route: Any, paths: Sequence[str], work: Callable[[Files | None], T]
    ) -> T | Failure:
        """Hosts that do not share the directory stream to it, a few at a time."""
        if route is None:
            return super().write(group, route, paths, work)
        streaming = self._probe(group, route) if route.streaming is None else route.streaming
        turn = streaming.index(group.rank) // MOST_WRITING_HOSTS if group.rank in streaming else 0
        for _ in range(turn):
            group.barrier(_TURN)
        if group.rank in streaming and paths:
            outcome = group.attempt(lambda: self._stream(paths, work))
        else:
            outcome = group.attempt(lambda: work(files_to_write(route.folder)))
        for _ in range(turn, (len(streaming) - 1) // MOST_WRITING_HOSTS):
            group.barrier(_TURN)
        return outcome

    @contextmanager
    def find(self, path: str) -> Iterator[tuple[Reader, object]]:
        if is_url(path):
            yield checkpoint.open(path), None
            return
        with ExitStack() as cleanup:
            try:
                reader, probe = self.at_home(path, _open_and_probe, path)
            except NotFoundError as absence:
                found: tuple[Reader, object] = self._find_on_hosts(path, absence)
            else:
                if probe is not None:
                    cleanup.callback(self._remove_probe, probe)
                route = _ServedCopy(probe)
                found = reader.through(self._way(route)), route
            yield found

    @contextmanager
    def read(self, reader: Reader, route: Any, rank: int) -> Iterator[Reader]:
        if rank != 0 and isinstance(route, _ServedCopy):
            reader = reader.through(self._way(route))
        elif rank != 0 and isinstance(route, _OwnCopies):
            reader = route.open(rank)
        yield reader

    def strays(self, group: Group, directory: str) -> list[int]:
        if is_url(directory):
            return []
        has_some = False
        with suppress(Error):  # a host need not be able to read the path
            has_some = has_checkpoints(directory)
        seen = group.gather("strays()", has_some)
        return group.broadcast("strays()", [host for host, has in enumerate(seen) if has])

    def _probe(self, group: Group, route: _SaveRoute) -> list[int]:
        """The hosts whose files would not appear on the driver's node. Asked once a directory."""
        probe = group.on_first(_PROBE, lambda: self.at_home("/", probes.place, route.folder))
        if probe is not None:
            probes.answer(probe, group.rank)
        group.gather(_PROBE, None)

        def judge() -> list[int]:
            streaming = self.at_home("/", probes.unanswered, probe, group.size)
            self._streaming[route.directory] = streaming
            if streaming and route.directory not in self._warned:
                self._warned.add(route.directory)
                log.warning(
                    "%s on the driver's node is not shared with %s, so checkpoints are streamed "
                    "to that node. It holds the only copy, which is lost with that node: to "
                    "outlast it, save to a shared file system or an object store.",
                    route.directory,
                    wording.numbered("host", streaming),
                )
            return streaming

        return group.on_first(_PROBE, judge)

    def _stream(self, paths: Sequence[str], work: Callable[[Files | None], T]) -> T:
        takes_any_order = self._server.call("expect", paths)
        try:
            hosts = min(self._hosts, MOST_WRITING_HOSTS)
            return work(RemoteDisk(self._server, hosts, takes_any_order=takes_any_order))
        finally:
            with suppress(Error):  # a dead server has nothing open
                self._server.call("dismiss", paths)

    def _way(self, route: _ServedCopy) -> Files:
        is_shared = route.probe is not None and probes.is_seen(route.probe)
        return RemoteDisk(self._server, self._hosts, is_shared)

    def _find_on_hosts(self, path: str, absence: NotFoundError) -> tuple[Reader, object]:
        # What a host has in a directory of checkpoints is left from another job.
        has_state = self.at_home(path, DISK.is_file, os.path.join(path, STATE_FILE))
        if has_state or self._is_configured(path):
            raise NotFoundError(f"on the driver's node, {absence}") from None
        try:
            reader = checkpoint.open(path)
        except NotFoundError as error:
            raise NotFoundError(f"on the driver's node and on host 0, {error}") from None
        files = list(filter(DISK.is_file, reader.files()))
        exact = files[0] if reader.format == "bundle" else reader.path
        return reader, _OwnCopies(exact, files, probes.fingerprint(files))

    def _is_configured(self, path: str) -> bool:
        directory = self._directory
        return directory is not None and any(
            PurePath(spell(path)).is_relative_to(spell(directory))
            for spell in (os.path.normpath, os.path.realpath)
        )

    def _remove_probe(self, probe: str) -> None:
        with suppress(Error):
            self.at_home(probe, probes.remove, probe)


def _open_and_probe(path: str) -> tuple[Reader, str | None]:
    reader = checkpoint.open(path)
    return reader, probes.place(os.path.dirname(reader.path))
