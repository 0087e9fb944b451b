"""How one host reaches the copy of a path that counts, which is the one on the driver's node."""

import logging
import os
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

from cluster import checkpoint
from cluster.checkpoint import Reader
from cluster.checkpoint.directory.state_file import STATE_FILE
from cluster.checkpoint.formats.bundle.reader import BundleReader, Entries
from cluster.checkpoint.pieces.replay import Reads, remembering
from cluster.core import wording
from cluster.core.errors import Error, FailedPreconditionError, NotFoundError
from cluster.runtime import probes
from cluster.runtime.file_server import FileServerLink
from cluster.runtime.paths import is_url
from cluster.runtime.remote_disk import RemoteDisk
from cluster.storage.files import size_of_file, storage_for

log = logging.getLogger("podslice")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Copy:
    """What tells one node's copy of a checkpoint from another's."""

    files: list[str]  # those that `fingerprint` covers
    data_sizes: Sequence[int]  # by shard; a host looks only at the files that it reads
    fingerprint: bytes
    on_keeper: bool
    probe: str | None

    def is_here(self) -> bool:
        try:
            return probes.fingerprint(self.files, not self.on_keeper) == self.fingerprint
        except Error:
            return False


class Found(NamedTuple):
    """The checkpoint that a path meant at one moment. A directory's latest may change."""

    path: str
    reads: Reads  # those that opening it took
    copy: _Copy | None = None  # None if all hosts see the same storage


class Disks:
    """`keeper` is None if every host is on the driver's node. `directory` is the launch file's."""

    def __init__(self, keeper: FileServerLink | None, hosts: int, directory: str | None) -> None:
        self._keeper, self._directory = keeper, directory
        self._relay = None if keeper is None else RemoteDisk(keeper, hosts)
        self._warned: set[str] = set()

    def close(self) -> None:
        if self._relay is not None:
            self._relay.unmount()

    def at_keeper(self, path: str, function: Callable[..., T], *arguments: Any) -> T:
        """Call a picklable function on the node whose copy of `path` counts."""
        if self._keeper is None or is_url(path):
            return function(*arguments)
        result: T = self._keeper.call("run", function, *arguments)
        return result

    def relayed(self, path: str) -> str:
        """The path under which this process reaches the keeper's `path`."""
        assert self._relay is not None
        return self._relay.path_to(path)

    @contextmanager
    def find(self, path: str) -> Iterator[tuple[Found, Reader]]:
        """For host 0: what the others need to `open` the same checkpoint, and its own reader."""
        with ExitStack() as cleanup:
            if self._keeper is None or is_url(path):
                found, reader = _resolve(path)
            else:
                found = self._find(path)
                if found.copy and found.copy.probe:
                    cleanup.callback(self._remove_probe, found.copy.probe)
                reader = self.open(found, 0, None)
            # The others get an excerpt of a bundle's index instead.
            yield found._replace(reads={}) if isinstance(reader, BundleReader) else found, reader

    def open(self, found: Found, host: int, excerpt: Entries | None) -> Reader:
        path, reads, copy = found
        if copy is None:
            return _open_again(path, reads, excerpt)
        if not copy.on_keeper:
            if not copy.is_here():
                raise FailedPreconditionError(
                    f"the driver's node has no {path}, and host {host} lacks the copy that "
                    "host 0 has, or has another: put it on the driver's node, or on every host"
                )
            return _open_again(path, reads, excerpt)
        # Even on a shared disk, a node's cache may still hide a file or show the one before.
        if copy.probe is not None and probes.is_seen(copy.probe) and copy.is_here():
            reader = _open_again(path, reads, excerpt)
            if isinstance(reader, BundleReader):
                reader._index.way_to = partial(self._here_or_relayed, copy.data_sizes)
            return reader
        reader = _open_again(self.relayed(path), reads, excerpt)
        reader.path = path
        return reader

    def warn_unshared(self, directory: str, hosts: Collection[int]) -> None:
        if directory not in self._warned:
            self._warned.add(directory)
            log.warning(
                "%s on the driver's node is not shared with %s, so checkpoints are streamed to "
                "that node. It holds the only copy, which is lost with that node: to outlast it, "
                "save to a shared file system or an object store.",
                directory,
                wording.numbered("host", hosts),
            )

    def _find(self, path: str) -> Found:
        try:
            return self.at_keeper(path, _describe, path, True)
        except NotFoundError as absence:
            # What a host has in a directory of checkpoints is left from another job.
            if self._is_configured(path) or self.at_keeper(path, _has_state_file, path):
                raise NotFoundError(f"on the driver's node, {absence}") from None
        try:
            return _describe(path, on_keeper=False)
        except NotFoundError as absence:
            raise NotFoundError(f"on the driver's node and on host 0, {absence}") from None

    def _is_configured(self, path: str) -> bool:
        directory = self._directory
        return directory is not None and any(
            PurePath(spell(path)).is_relative_to(spell(directory))
            for spell in (os.path.normpath, os.path.realpath)
        )

    def _remove_probe(self, probe: str) -> None:
        with suppress(Error):
            self.at_keeper(probe, probes.remove, probe)

    def _here_or_relayed(self, sizes: Sequence[int], shard: int, file: str) -> str:
        with suppress(Error):
            if size_of_file(file) == sizes[shard]:
                return file
        return self.relayed(file)


def _resolve(path: str) -> tuple[Found, Reader]:
    reads: Reads = {}
    with remembering(reads):
        reader = checkpoint.open(path)
    return Found(reader.path, reads), reader


def _open_again(path: str, reads: Reads, excerpt: Entries | None) -> Reader:
    if excerpt is not None:
        return BundleReader(path, excerpt)
    with remembering(dict(reads)):
        return checkpoint.open(path)


def _describe(path: str, on_keeper: bool) -> Found:
    found, reader = _resolve(path)
    files, sizes = probes.files_of(found.path), array("q")
    if on_keeper and isinstance(reader, BundleReader):
        index, *data = reader.files()
        present = set(files)
        sizes.extend(size_of_file(file) if file in present else -1 for file in data)
        files = [index]
    fingerprint = probes.fingerprint(files, not on_keeper)
    probe = probes.place(os.path.dirname(found.path)) if on_keeper else None
    return found._replace(copy=_Copy(files, sizes, fingerprint, on_keeper, probe))


def _has_state_file(path: str) -> bool:
    return storage_for(path).is_file(os.path.join(path, STATE_FILE))
