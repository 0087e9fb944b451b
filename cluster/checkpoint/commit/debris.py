"""The files that a save under way keeps beside its prefix, and their removal after a crash.

    PREFIX.podslice-save-ID          locked for as long as the writer lives
    PREFIX.podslice-save-ID.parts/   whatever is not yet under its final name
    PREFIX.podslice-save-ID.of-N     PREFIX.data-*-of-N are this writer's to remove, unless the
                                     index names them

ID is the machine, the time and a random number.
"""

import os
import re
import shutil
import socket
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress

from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.checkpoint.formats.bundle.reader import decode_header
from cluster.checkpoint.formats.bundle.table import Table
from cluster.core import errors
from cluster.storage.base import Storage
from cluster.storage.files import DISK, storage_for
from cluster.storage.locks import FileLock
from cluster.storage.posix import LOCK_SUFFIX, explained

_TAG = ".podslice-save-"
_NAME = re.compile(
    r"(?P<stem>(?P<prefix>.+)\.podslice-save-(?P<machine>[0-9a-f]{8})(?P<time>[0-9a-f]{9})"
    r"[0-9a-f]{8})(?:\.parts|\.of-(?P<count>[0-9]{1,7}))?",
    re.DOTALL,
)
# Some mounts keep locks within a node, so a free lock alone does not prove a far writer dead.
_FAR_WRITER_SECONDS = 3600


class Workspace:
    """One writer's files. Making one first clears what dead writers left in the directory."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.storage = prefix, DISK
        self._counts: set[int] = set()
        self.storage.make_directories(os.path.dirname(prefix))
        sweep(os.path.dirname(prefix))
        lock = None
        while lock is None:  # a sweep can take the file in the instant before it is locked
            stem = f"{prefix}{_TAG}{_machine()}{int(time.time()):09x}{os.urandom(4).hex()}"
            with explained("save to", prefix):
                lock = FileLock.take(stem)
        self._lock, self.folder = lock, f"{lock.path}.parts"
        try:
            with explained("save to", prefix):
                os.mkdir(self.folder)
        except BaseException:
            lock.release()
            raise

    def own(self, count: int) -> None:
        self.storage.create_empty(_marker(self._lock.path, count))
        self._counts.add(count)

    def disown(self, count: int) -> None:
        self.storage.discard(_marker(self._lock.path, count))
        self._counts.discard(count)

    def close(self) -> None:
        """Never raises. What cannot be removed now is left to a later sweep."""
        _clear(self.prefix, self._lock, self._counts)


def sweep(directory: str) -> None:
    """Removes what dead writers left, as far as that is possible."""
    with suppress(errors.Error):
        names = storage_for(directory).names_in(directory)
        found = (_NAME.fullmatch(name) for name in names if _TAG in name)
        for stem, match in {match["stem"]: match for match in found if match}.items():
            age = time.time() - int(match["time"], 16)
            if match["machine"] == _machine() or age > _FAR_WRITER_SECONDS:
                with suppress(OSError):
                    _clear_if_dead(directory, stem, match["prefix"])


def _clear_if_dead(directory: str, stem: str, name: str) -> None:
    lock = FileLock.take(os.path.join(directory, stem))
    if lock is None:
        return
    try:
        if lock.enforced:
            # Listed anew, since the writer may have gone on between the first listing and its end.
            found = (_NAME.fullmatch(each) for each in os.listdir(directory) if stem in each)
            counts = [int(each["count"]) for each in found if each and each["count"]]
            prefix = os.path.join(directory, name)
            if left := FileLock.take(prefix + LOCK_SUFFIX):
                left.release()
                _clear(prefix, lock, counts)
    finally:
        lock.release(remove=False)


def _clear(prefix: str, lock: FileLock, counts: Iterable[int]) -> None:
    storage, cleared = DISK, False
    try:
        shutil.rmtree(f"{lock.path}.parts", ignore_errors=True)
        with suppress(errors.Error):
            for count in counts:
                with storage.lock(prefix):
                    live = live_count(storage, prefix)
                    if live is None:  # an index that cannot be read may need these files
                        return
                    if live != count:
                        storage.sync(os.path.dirname(prefix))  # the index that made them garbage
                        discard_data(storage, prefix, count)
                    storage.discard(_marker(lock.path, count))
            cleared = True
    finally:
        lock.release(remove=cleared)


def discard_data(storage: Storage, prefix: str, count: int) -> None:
    for shard in reversed(range(count)):  # shard 0 is the claim on `count`, so it goes last
        storage.discard(data_file(prefix, shard, count))


def live_count(storage: Storage, prefix: str) -> int | None:
    """The shard count of the index at `prefix`: 0 if there is none, None if it is damaged."""
    path = index_file(prefix)
    if not storage.is_file(path):
        return 0
    try:
        return decode_header(Table(path).get(b""), path).num_shards
    except (errors.NotFoundError, errors.DataLossError, errors.UnimplementedError):
        return None


def _marker(stem: str, count: int) -> str:
    return f"{stem}.of-{count}"


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
