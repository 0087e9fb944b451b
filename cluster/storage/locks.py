"""Locks on files that exist only while they are held, or after their holder died."""

import errno
import fcntl
import itertools
import os
import time
from contextlib import suppress

_POLL_SECONDS = 0.005
_MOST_RACES = 1000
_HELD: set["FileLock"] = set()


class FileLock:
    """A file rather than its directory, which a network file system locks on one node only."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self.enforced = True  # false on a file system without locks
        self._is_removed = False
        self._descriptor: int | None = descriptor
        _HELD.add(self)

    @classmethod
    def take(cls, path: str, seconds: float = 0.0) -> "FileLock | None":
        """None if a live holder keeps it for `seconds`."""
        deadline = time.monotonic() + seconds
        for races in itertools.count():
            if races > _MOST_RACES and time.monotonic() >= deadline:
                break
            lock = cls(path, _open(path))
            try:
                while not lock._try():
                    if time.monotonic() >= deadline:
                        lock.release(remove=False)
                        return None
                    time.sleep(_POLL_SECONDS)
                if lock.is_at_path():  # else the holder before us removed it
                    return lock
            except BaseException:
                lock.release(remove=False)
                raise
            lock.release(remove=False)
        raise OSError(errno.ESTALE, "the lock's file is never the one that was opened")

    @classmethod
    def is_held(cls, path: str) -> bool:
        """Whether a live process has it. Nothing is made or taken."""
        try:
            with open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def release(self, remove: bool = True) -> None:
        descriptor, self._descriptor = self._descriptor, None
        _HELD.discard(self)
        if descriptor is not None:
            with suppress(OSError):
                if remove:
                    os.unlink(self.path)
            with suppress(OSError):
                os.close(descriptor)

    def label(self, content: bytes) -> None:
        """Tells rivals who has it. On NFS, closing a second descriptor would end the lock."""
        assert self._descriptor is not None
        with suppress(OSError):
            os.ftruncate(self._descriptor, 0)
            os.pwrite(self._descriptor, content, 0)
            os.fsync(self._descriptor)  # or NFS would keep it on this node

    def keeps_others_out(self) -> bool:
        """Some file systems grant every lock. It locks again, in case the test has ended it."""
        return self.enforced and self.is_held(self.path) and self._try()

    def read_label(self, limit: int) -> bytes:
        assert self._descriptor is not None
        return os.pread(self._descriptor, limit, 0)

    def _try(self) -> bool:
        assert self._descriptor is not None
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno == errno.EBADF:
                return self._remove_if_free()
            self._is_removed = error.errno == errno.ESTALE  # on NFS, by its holder
            self.enforced = self._is_removed
        return True

    def _remove_if_free(self) -> bool:
        """On NFS, another user's file takes only a shared lock. Then a new file is made."""
        assert self._descriptor is not None
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if self.is_at_path():
            with suppress(FileNotFoundError):
                os.unlink(self.path)
        self._is_removed = True
        return True

    def is_at_path(self) -> bool:
        assert self._descriptor is not None
        if self._is_removed:
            return False
        try:
            there = os.stat(self.path)
            return not self.enforced or os.path.samestat(there, os.fstat(self._descriptor))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            raise


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except PermissionError:
        if not os.path.exists(path):
            raise
        return os.open(path, os.O_RDONLY)  # another user's


def _let_go_in_child() -> None:
    """A forked data loader must not keep a lock alive after its holder has died."""
    for lock in list(_HELD):
        lock.release(remove=False)


os.register_at_fork(after_in_child=_let_go_in_child)
