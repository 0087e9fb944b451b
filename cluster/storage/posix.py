"""Storage on a mounted POSIX file system."""

import errno
import fcntl
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from cluster.core import errors
from cluster.core.deadlines import note_progress
from cluster.storage import direct, linux, mounts, stale_metadata
from cluster.storage.locks import FileLock

LOCK_SUFFIX = ".podslice-lock"
LOCK_SECONDS = 300.0

_NO_SPACE = (errors.ResourceExhaustedError, "free some space, or save elsewhere")
_NO_RIGHT = (errors.FailedPreconditionError, "check the permissions, or use another directory")
_BAD_PATH = (errors.InvalidArgumentError, "check the path")
_NO_CALL = (errors.FailedPreconditionError, "use another file system, or a bucket's URL")
_FAILURES: dict[int | None, tuple[type[errors.Error], str]] = {
    errno.ENOENT: (errors.NotFoundError, "check the path, and that every file was copied"),
    errno.EEXIST: (errors.AlreadyExistsError, "move it away, or choose another name"),
    errno.EXDEV: (errors.InvalidArgumentError, "keep both on one file system"),
    errno.ESTALE: (errors.UnavailableError, "another node replaced or removed it; try again"),
    errno.EMFILE: (errors.ResourceExhaustedError, "raise `ulimit -n`"),
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], _NO_SPACE),
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], _NO_RIGHT),
    **dict.fromkeys([errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP], _NO_CALL),
    **dict.fromkeys([errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP], _BAD_PATH),
}
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_MAX_BUFFERS = 1024  # IOV_MAX on Linux and macOS
_LARGE_READ_BYTES = 128 << 10


@contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _explain(action, path, error) from error


def _explain(action: str, path: str, error: OSError) -> errors.Error:
    kind, cure = _FAILURES.get(error.errno, (errors.UnavailableError, "check the storage"))
    return kind(f"cannot {action} {path} ({error.strerror}): {cure}")


def is_stale_handle(error: errors.Error) -> bool:
    """Whether it is NFS's or gcsfuse's word that another node has replaced or removed the file."""
    return isinstance(error.__cause__, OSError) and error.__cause__.errno == errno.ESTALE


def _fsync(descriptor: int) -> None:
    if sys.platform == "darwin":  # there, fsync stops at the drive's cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED | {errno.ENOTTY}:
                raise
    os.fsync(descriptor)


def _mode(path: str) -> int:
    """Zero if nothing is there. A path that cannot be looked at is an error, not an absence."""
    with explained("look at", path):
        try:
            return os.stat(path).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return 0


class DiskSource:
    def __init__(self, path: str) -> None:
        self._path = path
        with explained("open", path):
            if not stale_metadata.refresh(path, will_read=True):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            # O_NONBLOCK, or opening a named pipe would wait forever.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            status = os.fstat(self._descriptor)
        self.size = status.st_size
        self.version = (status.st_size, status.st_mtime_ns)
        self._past_cache = False

    def expect(self, offset: int, size: int) -> None:
        is_large = self.size >= direct.LEAST_BYTES and size >= _LARGE_READ_BYTES
        self._past_cache = is_large and linux.is_uncached(self._descriptor, offset + size // 2)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        note_progress()
        end = offset + len(buffer)
        if self._past_cache:
            offset += direct.read_into(self._descriptor, offset, buffer)
        while offset < end:
            try:  # for each chunk of a restore, where `explained` would cost too much
                count = os.preadv(self._descriptor, [buffer[offset - end :]], offset)
            except OSError as error:
                raise _explain("read", self._path, error) from error
            if not count:
                raise errors.DataLossError(
                    f"{self._path} is truncated: it ends before byte {end:,}. Use another copy"
                )
            offset += count

    def close(self) -> None:
        with suppress(OSError):  # what was read is read, even if the file has gone since
            os.close(self._descriptor)


class _Sink:
    def __init__(self, path: str) -> None:
        self._path = path
        with explained("create", path):
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._direct: direct.DirectFile | None = None
        # A mounted bucket streams plain writes. Any other kind has it stage the file on a disk.
        self._is_plain = mounts.fuse_mount_of(path) is not None

    def expect(self, total: int) -> None:
        if not self._is_plain:
            with explained("write", self._path):
                self._direct = direct.DirectFile.over(self._descriptor, total)

    def write_at(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None:
        note_progress()
        end = offset
        with explained("write", self._path):
            if self._direct is not None:
                self._direct.write_at(offset, buffers)
                return
            for first in range(0, len(buffers), _MAX_BUFFERS):
                end = self._write_all(end, buffers[first : first + _MAX_BUFFERS])
        if end > offset and not self._is_plain:
            linux.start_writeback(self._descriptor, offset, end - offset)

    def _write_all(self, offset: int, buffers: Sequence[bytes | memoryview]) -> int:
        end = offset + sum(map(len, buffers))
        written = offset + os.pwritev(self._descriptor, buffers, offset)
        if written < end:
            for buffer in buffers:
                offset += len(buffer)
                while written < offset:
                    rest = memoryview(buffer)[written - offset :]
                    written += os.pwrite(self._descriptor, rest, written)
        return end

    def sync(self) -> None:
        with explained("write", self._path):
            if self._direct is not None:
                self._direct.finish()
            _fsync(self._descriptor)
            self._close()  # a mounted bucket uploads only now, and NFS may report only now

    def close(self) -> None:
        with suppress(OSError):  # of a file that was given up before `sync`
            self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1  # it is gone even if `close` fails
        if descriptor != -1:
            os.close(descriptor)


class LocalDisk:
    """`Storage` for a POSIX file system, with its renames, links, syncs and locks."""

    def __init__(self, takes_any_order: bool = True) -> None:
        self.takes_any_order = takes_any_order

    def open(self, path: str) -> DiskSource:
        return DiskSource(path)

    def create(self, path: str) -> _Sink:
        return _Sink(path)

    def create_empty(self, path: str) -> None:
        """Like `create`. A mounted bucket makes the file, or finds it taken, only at `close`."""
        with explained("create", path):
            try:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
            except OSError as error:
                if error.errno != errno.ESTALE or not mounts.mount_of(path).is_fuse:
                    raise
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from error

    def is_file(self, path: str) -> bool:
        return stale_metadata.refresh(path) and stat.S_ISREG(_mode(path))

    def is_directory(self, path: str) -> bool:
        return stat.S_ISDIR(_mode(path))

    def names_in(self, directory: str) -> list[str]:
        with explained("list", directory):
            return sorted(stale_metadata.names_in(directory))

    def canonical(self, path: str) -> str:
        return os.path.realpath(path)

    def make_directories(self, path: str) -> None:
        if self.is_directory(path):
            return
        parent = os.path.dirname(path)
        self.make_directories(parent)
        with explained("make the directory", path):
            os.makedirs(path, exist_ok=True)
        self.sync(parent)

    def rename(self, source: str, target: str) -> None:
        with explained(f"rename {source} to", target):
            os.replace(source, target)

    def link(self, source: str, target: str) -> bool:
        with explained(f"move {source} to", target):
            try:
                # A symbolic link may be relative, and would dangle in another directory.
                os.link(os.path.realpath(source) if os.path.islink(source) else source, target)
            except OSError as error:
                if error.errno in _UNSUPPORTED | {errno.EPERM, errno.EMLINK}:
                    return False
                raise
        return True

    def sync(self, path: str) -> None:
        with explained("sync", path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                _fsync(descriptor)
            except OSError as error:
                # Some network and FUSE file systems have no sync for directories.
                if error.errno not in _UNSUPPORTED or not os.path.isdir(path):
                    raise
            finally:
                os.close(descriptor)

    def discard(self, path: str) -> None:
        with suppress(OSError):
            os.unlink(path)

    def discard_if_empty(self, directory: str) -> None:
        with suppress(OSError):
            if not os.path.samefile(directory, os.curdir):
                os.rmdir(directory)

    @contextmanager
    def lock(self, path: str) -> Iterator[None]:
        with explained("lock", path):
            lock = FileLock.take(path + LOCK_SUFFIX, LOCK_SECONDS)
        if lock is None:
            raise errors.DeadlineExceededError(
                f"another process has held {path}{LOCK_SUFFIX} for {LOCK_SECONDS:g} s: "
                "end that process if it is stuck, or save elsewhere"
            )
        try:
            yield
        finally:
            lock.release()
