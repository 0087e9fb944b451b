"""Any other fsspec file system, through those of its calls that expand no wildcards."""

import errno
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import fsspec
from fsspec.asyn import sync
from fsspec.spec import AbstractBufferedFile

from cluster.core import errors
from cluster.storage import buckets
from cluster.storage.buckets import ABSENT, Stat, StoreFailure, retried
from cluster.storage.parts import PART_BYTES, Part

T = TypeVar("T")

_VERSION_KEYS = ("generation", "etag", "ETag", "mtime", "last_modified", "created", "size")
_BY_CLASS: list[tuple[Any, StoreFailure]] = [
    (FileNotFoundError, buckets.MISSING),
    (FileExistsError, buckets.CONFLICT),
    (PermissionError, buckets.NO_RIGHT),
    (TimeoutError, buckets.TOO_SLOW),
    (NotImplementedError, StoreFailure(errors.UnimplementedError, "use a store that can do this")),
    ((ValueError, TypeError), buckets.REFUSED),
]


def _diagnose(error: Exception) -> StoreFailure:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return buckets.NO_SPACE
    if getattr(error, "code", None) in (401, 403):
        return buckets.NO_RIGHT
    known = (failure for kind, failure in _BY_CLASS if isinstance(error, kind))
    return next(known, buckets.UNREACHABLE)


def _request(action: str, url: str, request: Callable[[], T], attempts: int | None = None) -> T:
    return retried(action, url, request, _diagnose, attempts)


def _stat_of(info: dict[str, Any]) -> Stat:
    return Stat(info["size"] or 0, repr([info.get(key) for key in _VERSION_KEYS]))


class FsspecBuckets:
    def __init__(self, root: str) -> None:
        """`root` is a scheme and a bucket or host, such as az://container."""
        kind = fsspec.get_filesystem_class(root.partition("://")[0])
        options = {"use_listings_cache": False, **kind._get_kwargs_from_urls(root)}
        self._root = root
        self._fs = _request("reach", root, lambda: kind(skip_instance_cache=True, **options))
        self._conditional_writes = threading.Lock()

    def _once(self, method: str, url: str, *args: Any, **options: Any) -> Any:
        fs, path = self._fs, self._fs._strip_protocol(url)
        if fs.async_impl:
            call = getattr(fs, f"_{method}")
            return sync(fs.loop, call, path, *args, timeout=buckets.REQUEST_SECONDS, **options)
        return getattr(fs, method)(path, *args, **options)

    def stat(self, url: str) -> Stat | None:
        try:
            info = _request("look at", url, lambda: self._once("info", url))
        except errors.NotFoundError:
            self._check_bucket()
            return None
        return _stat_of(info) if info["type"] == "file" else None

    def _check_bucket(self) -> None:
        if self._root.startswith(("memory://", "http://", "https://")):  # these have no buckets
            return
        try:
            _request("look at", self._root, lambda: self._once("info", self._root))
        except errors.NotFoundError:
            raise buckets.NO_BUCKET.kind(
                f"{self._root} does not exist: {buckets.NO_BUCKET.cure}"
            ) from None

    def get(self, url: str, start: int, stop: int, version: str) -> bytes:
        content = _request("read", url, lambda: self._once("cat_file", url, start=start, end=stop))
        if len(content) > stop - start:
            raise errors.UnimplementedError(f"{url} cannot be read in ranges: download it first")
        if self._version(url) != version:
            raise buckets.replaced(url)
        return bytes(content)

    def read(self, url: str, limit: int) -> bytes:
        if (stat := self.stat(url)) is None:
            raise buckets.MISSING.kind(f"cannot read {url} (no such file): {buckets.MISSING.cure}")
        buckets.check_limit(url, stat.size, limit)
        return bytes(_request("read", url, lambda: self._once("cat_file", url)))

    def check(self, url: str, expected: str | None) -> None:
        """fsspec has no conditional replacement, so this look comes just before one."""
        if expected is not None and self._version(url) != expected:
            raise errors.AlreadyExistsError(f"cannot write {url}: {buckets.CONFLICT.cure}")

    def _version(self, url: str) -> str:
        return stat.version if (stat := self.stat(url)) else ABSENT

    def put(self, url: str, content: bytes | Part, expected: str | None) -> str:
        body = content.read_at(0, content.size) if isinstance(content, Part) else content
        mode = "create" if expected == ABSENT else "overwrite"
        attempts = 0

        def attempt() -> None:
            nonlocal attempts
            attempts += 1
            try:
                self.check(url, expected)
                self._once("pipe_file", url, body, mode=mode)
            except (errors.AlreadyExistsError, FileExistsError):
                if attempts == 1:
                    raise
                if self._once("cat_file", url) != body:
                    raise buckets.UnsureError(
                        f"cannot tell whether {url} was written: save again"
                    ) from None

        with self._conditional_writes:
            _request("write", url, attempt)
            return self._version(url)

    def start(self, url: str, expected: str | None) -> "_Stream":
        file = _request("write", url, lambda: self._fs.open(url, "wb", block_size=PART_BYTES))
        return _Stream(self, url, expected, file)

    def names(self, directory: str, first_only: bool = False) -> list[str]:
        try:
            paths = _request("list", directory, lambda: self._once("ls", directory, detail=False))
        except errors.NotFoundError:
            self._check_bucket()
            return []
        itself = self._fs._strip_protocol(directory).rstrip("/")
        names = {
            path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != itself
        }
        return sorted(names)

    def starting_with(self, start: str) -> dict[str, Stat]:
        directory, _, wanted = start.rpartition("/")
        urls = (f"{directory}/{name}" for name in self.names(directory) if name.startswith(wanted))
        return {url: stat for url in urls if (stat := self.stat(url))}

    def delete(self, url: str) -> None:
        with suppress(errors.NotFoundError):
            _request("remove", url, lambda: self._once("rm_file", url), buckets.CLEANUP_ATTEMPTS)

    def drop_uploads(self, url: str) -> None:
        """fsspec has no way to find them."""


class _Stream:
    """The file system does its own retries here, since a write to a stream cannot be repeated."""

    parallel = False

    def __init__(self, store: FsspecBuckets, url: str, expected: str | None, file: Any) -> None:
        self._store, self._url, self._file = store, url, file
        # Other kinds of file take the object's place as they are opened.
        self._is_hidden = isinstance(file, AbstractBufferedFile)
        self._expected = expected if self._is_hidden else None

    def send(self, number: int, part: Part) -> None:
        def write() -> None:
            for chunk in part.chunks():
                self._file.write(chunk)

        _request("write", self._url, write, attempts=1)

    def complete(self) -> None:
        self._store.check(self._url, self._expected)
        _request("write", self._url, self._file.close, attempts=1)

    def abort(self) -> None:
        if self._is_hidden:
            self._file.closed = True  # or collecting it would publish half an object
            _request("remove", self._url, self._file.discard, attempts=1)
        else:
            _request("remove", self._url, self._file.close, attempts=1)
            self._store.delete(self._url)
