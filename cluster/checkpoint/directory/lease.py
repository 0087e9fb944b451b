"""The lease that makes one job a directory's only writer. Readers take none.

Where a file lock reaches every node it is one, and ends with its process. On an object store, a
mounted bucket and any other disk, its holder keeps rewriting it. A rival watches for that, so no
two clocks are ever compared.
"""

import json
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from typing import NamedTuple, Protocol

from cluster.checkpoint.directory.lease_slots import MAX_BYTES, FileSlot, ObjectSlot, Slot
from cluster.core import errors
from cluster.storage import mounts
from cluster.storage.buckets import ABSENT
from cluster.storage.files import DISK, is_url, read_file
from cluster.storage.locks import FileLock
from cluster.storage.posix import explained, is_stale_handle

log = logging.getLogger("podslice")
LEASE_FILE = "podslice.lease"
RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0
_EXIT_SECONDS = 2.0  # the actors of a killed driver outlive it for a moment
_POLL_SECONDS = 0.5
_MOST_RACES = 100
_MOST_REREADS = 10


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
    """A writer's exclusive claim on a checkpoint directory."""

    def hold(self) -> bool:
        """Takes or confirms the lease, or raises. True if another job may have had it meanwhile."""

    def release(self) -> None:
        """Never raises."""


def lease_on(directory: str, holder: Holder) -> Lease:
    path = os.path.join(directory, LEASE_FILE)
    if is_url(directory):
        return _RenewedLease(path, ObjectSlot(path), holder)
    return _FileLease(path, holder)


def _holder_of(path: str) -> Holder:
    for _ in range(_MOST_REREADS):
        try:
            return _decode(read_file(path, MAX_BYTES))
        except errors.NotFoundError:
            break
        except errors.UnavailableError as error:
            if not is_stale_handle(error):  # else it has just been renewed
                raise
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
        self._renewed: _RenewedLease | None = None

    def hold(self) -> bool:
        """Which kind it is shows only now, since the storage may have been mounted late."""
        directory = os.path.dirname(self._path)
        uses_lock = self._lock is not None
        if not uses_lock and self._renewed is None:
            mounts.check_savable(directory)
            uses_lock = not mounts.mount_of(directory).has_local_locks
        if uses_lock:
            is_new = self._hold_lock()
            if self._lock is not None:
                return is_new
        DISK.make_directories(directory)
        if self._renewed is None:
            self._renewed = _RenewedLease(self._path, FileSlot(self._path), self._holder)
        return self._renewed.hold()

    def _hold_lock(self) -> bool:
        """It leaves no lock if the file system turns out to have none that work."""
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
            if self._lock.keeps_others_out():
                self._lock.label(self._holder.encode())
            else:
                lock, self._lock = self._lock, None
                lock.release(remove=not lock.read_label(1))  # a label may be a rival's lease
        return True

    def release(self) -> None:
        renewed, self._renewed = self._renewed, None
        if renewed is not None:
            renewed.release()
        lock, self._lock = self._lock, None
        if lock is not None:
            is_ours = False  # in a directory that has moved, the path may be another job's lease
            with suppress(OSError):
                is_ours = lock.is_at_path() and not self._is_taken_over(lock)
            lock.release(remove=is_ours)

    def _is_taken_over(self, lock: FileLock) -> bool:
        """A rival whose own mount has local locks gets in. Then the first job yields."""
        return _decode(lock.read_label(MAX_BYTES)).id not in ("", self._holder.id)


class _RenewedLease:
    def __init__(self, path: str, slot: Slot, holder: Holder) -> None:
        self._path, self._slot, self._holder = path, slot, holder
        self._writing = threading.Lock()
        self._version: str | None = None
        self._renewed = 0.0
        self._released: threading.Event | None = None

    def hold(self) -> bool:
        with self._writing:
            is_recent = time.monotonic() - self._renewed < EXPIRY_SECONDS / 3
            version = self._version
            if version is not None and (
                (is_recent and self._slot.is_surely(version)) or self._renew()
            ):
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
            if version is not None and version == self._slot.version():
                self._slot.delete()

    def _keep(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS):
            with self._writing, suppress(errors.Error):  # the next save reports an outage
                if self._version is not None:
                    self._renew()

    def _renew(self) -> bool:
        assert self._version is not None
        if self._put(self._version):
            return True
        stored = self._slot.version()  # of our own write, if the answer to one was lost
        if not (_holder_of(self._path).id == self._holder.id and self._put(stored)):
            self._version = None
        return self._version is not None

    def _acquire(self) -> None:
        for _ in range(_MOST_RACES):
            version = self._slot.version()
            if version != ABSENT and _holder_of(self._path).id != self._holder.id:
                version = self._outwait(version)
            if self._put(version):
                return
        raise _refusal(self._path)

    def _outwait(self, version: str) -> str:
        """The version to replace, once its holder has left or proved dead."""
        log.info(
            "%s has a lease on %s: waiting up to %g s to see whether it is alive",
            _holder_of(self._path).description,
            os.path.dirname(self._path),
            EXPIRY_SECONDS,
        )
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if (now := self._slot.version()) == ABSENT:
                return ABSENT
            if now != version:
                raise _refusal(self._path)
        return version

    def _put(self, expected: str) -> bool:
        started = time.monotonic()
        if (version := self._slot.put(self._holder.encode(), expected)) is not None:
            self._version, self._renewed = version, started
        return version is not None
