"""The lease that makes one job a directory's only writer. Readers take none.

On a disk it is a file lock, which ends with its process. On an object store it is an object that
its holder keeps rewriting. A rival watches that object, so no two clocks are ever compared.
"""

import json
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from typing import NamedTuple, Protocol

from cluster.core import errors
from cluster.storage.buckets import ABSENT, UnsureError
from cluster.storage.files import DISK, is_url, read_file
from cluster.storage.locks import FileLock
from cluster.storage.object_store import buckets_for
from cluster.storage.posix import explained

log = logging.getLogger("podslice")
LEASE_FILE = "podslice.lease"
RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0
_EXIT_SECONDS = 2.0  # the actors of a killed driver outlive it for a moment
_POLL_SECONDS = 0.5
_MOST_RACES = 100
_MAX_BYTES = 1 << 16


class Holder(NamedTuple):
    """A job, which keeps its `id` across restarts, or a lone checkpointer."""

    id: str
    description: str

    @classmethod
    def here(cls, id: str, what: str) -> "Holder":
        return cls(id, f"{what} (process {os.getpid()} on {socket.gethostname()})")

    def encode(self) -> bytes:
        # S3 derives an object's version from its content, so no two renewals may be alike.
        return json.dumps({**self._asdict(), "nonce": os.urandom(8).hex()}).encode()


class Lease(Protocol):
    def hold(self) -> bool:
        """Takes or confirms the lease, or raises. True if another job may have had it meanwhile."""

    def release(self) -> None:
        """Never raises."""


def lease_on(directory: str, holder: Holder) -> Lease:
    kind = _ObjectLease if is_url(directory) else _FileLease
    return kind(os.path.join(directory, LEASE_FILE), holder)


def _holder_of(path: str) -> Holder:
    with suppress(errors.NotFoundError):
        return _decode(read_file(path, _MAX_BYTES))
    return _decode(b"")


def _decode(content: bytes) -> Holder:
    with suppress(ValueError, TypeError, KeyError):
        stored = json.loads(content)
        return Holder(str(stored["id"]), str(stored["description"]))
    return Holder("", "another job")


def _refusal(path: str) -> errors.Error:
    return errors.FailedPreconditionError(
        f"{_holder_of(path).description} is running and saves to {os.path.dirname(path)}, so this "
        "one cannot: end or close that one, or give this one a directory of its own"
    )


class _FileLease:
    def __init__(self, path: str, holder: Holder) -> None:
        self._path, self._holder = path, holder
        self._lock: FileLock | None = None

    def hold(self) -> bool:
        with explained("lock", self._path):
            if self._lock is not None and self._lock.is_at_path():
                if self._is_taken_over(self._lock):
                    raise _refusal(self._path)
                return False
            self.release()
            DISK.make_directories(os.path.dirname(self._path))
            is_own = _holder_of(self._path).id == self._holder.id  # an attempt that is being killed
            self._lock = FileLock.take(self._path, EXPIRY_SECONDS if is_own else _EXIT_SECONDS)
        if self._lock is None:
            raise _refusal(self._path)
        self._lock.label(self._holder.encode())
        return True

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            is_ours = False  # in a directory that has moved, the path may be another job's lease
            with suppress(OSError):
                is_ours = lock.is_at_path() and not self._is_taken_over(lock)
            lock.release(remove=is_ours)

    def _is_taken_over(self, lock: FileLock) -> bool:
        """Where locks do not reach across nodes, a rival gets in. Then the first job yields."""
        return _decode(lock.read_label(_MAX_BYTES)).id not in ("", self._holder.id)


class _ObjectLease:
    def __init__(self, url: str, holder: Holder) -> None:
        self._url, self._holder = url, holder
        self._writing = threading.Lock()
        self._version: str | None = None
        self._renewed = 0.0
        self._released: threading.Event | None = None

    def hold(self) -> bool:
        with self._writing:
            is_recent = time.monotonic() - self._renewed < EXPIRY_SECONDS / 3
            if self._version is not None and (is_recent or self._renew()):
                return False
            self._acquire()
            if self._released is None:
                self._released = threading.Event()
                threading.Thread(
                    target=self._keep, args=(self._released,), name="podslice-lease", daemon=True
                ).start()
            return True

    def release(self) -> None:
        if self._released is not None:
            self._released.set()
        with self._writing, suppress(errors.Error):
            version, self._version, self._released = self._version, None, None
            if version is not None and version == self._stored_version():
                buckets_for(self._url).delete(self._url)

    def _keep(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS):
            with self._writing, suppress(errors.Error):  # the next save reports an outage
                if self._version is not None:
                    self._renew()

    def _renew(self) -> bool:
        assert self._version is not None
        if self._put(self._version):
            return True
        stored = self._stored_version()  # of our own write, if the answer to one was lost
        if not (_holder_of(self._url).id == self._holder.id and self._put(stored)):
            self._version = None
        return self._version is not None

    def _acquire(self) -> None:
        for _ in range(_MOST_RACES):
            version = self._stored_version()
            if version != ABSENT and _holder_of(self._url).id != self._holder.id:
                version = self._outwait(version)
            if self._put(version):
                return
        raise _refusal(self._url)

    def _outwait(self, version: str) -> str:
        """The version to replace, once its holder has left or proved dead."""
        log.info(
            "%s has a lease on %s: waiting up to %g s to see whether it is alive",
            _holder_of(self._url).description,
            os.path.dirname(self._url),
            EXPIRY_SECONDS,
        )
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if (now := self._stored_version()) == ABSENT:
                return ABSENT
            if now != version:
                raise _refusal(self._url)
        return version

    def _stored_version(self) -> str:
        return stat.version if (stat := buckets_for(self._url).stat(self._url)) else ABSENT

    def _put(self, expected: str) -> bool:
        started = time.monotonic()
        try:
            self._version = buckets_for(self._url).put(self._url, self._holder.encode(), expected)
        except (errors.AlreadyExistsError, UnsureError):
            return False
        self._renewed = started
        return True
