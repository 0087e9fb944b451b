"""Storage for URLs. Objects appear whole and never move; a directory is any start of a key."""

import functools
import os
from contextlib import suppress

from cluster.core import errors
from cluster.storage.buckets import ABSENT, Buckets, Stat
from cluster.storage.uploads import Upload

RANGE_BYTES = 8 << 20  # the most that one request asks for
WINDOW_BYTES = 4 << 20  # the most that is read ahead, by each of the readers
READERS = 16  # threads that read one checkpoint
_SMALL_BYTES = 256 << 10  # an object that costs less to read whole than to ask for twice
_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def buckets_for(url: str) -> Buckets:
    scheme, _, rest = url.partition("://")
    # A client reads its settings once, so other settings, like another process, need another.
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith(_SETTINGS))
    return _connect(scheme, rest.partition("/")[0], os.getpid(), settings)


@functools.lru_cache(maxsize=16)
def _connect(scheme: str, bucket: str, *_: object) -> Buckets:
    import fsspec

    root = f"{scheme}://{bucket}"
    if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
        raise errors.InvalidArgumentError(
            f"{root} is on no storage that fsspec knows: give a path, or a URL such as s3://bucket/a"
        )
    try:
        if _EXTRAS.get(scheme) == "s3":
            from cluster.storage.s3 import S3

            return S3()
        if _EXTRAS.get(scheme) == "gcs":
            from cluster.storage.gcs import Gcs

            return Gcs(root)
        from cluster.storage.fsspec_buckets import FsspecBuckets

        return FsspecBuckets(root)
    except ImportError as error:
        cure = f"pip install 'podslice[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else str(error)
        raise errors.FailedPreconditionError(
            f"{root} needs a package that is not installed. On every host: {cure}"
        ) from None


class ObjectSource:
    """One version of an object. Making it costs no request."""

    def __init__(self, url: str, stat: Stat) -> None:
        self._buckets, self._url = buckets_for(url), url
        self.size, self.version = stat.size, stat
        self._expected = range(0)
        self._window = 0, b""

    def expect(self, offset: int, size: int) -> None:
        self._expected = range(offset, min(offset + size, self.size))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        while offset < end:
            start, content = self._window
            if not start <= offset < start + len(content):
                self._window = start, content = offset, b""  # frees the last before the next comes
                start = 0 if self.size <= _SMALL_BYTES and not self._expected else offset
                self._window = start, content = start, self._fetch(start, end)
            found = memoryview(content)[offset - start : end - start]
            buffer[offset - end :][: len(found)] = found
            offset += len(found)
            del found

    def _fetch(self, offset: int, end: int) -> bytes:
        stop = min(end, offset + RANGE_BYTES)
        if self.size <= _SMALL_BYTES and not self._expected:
            stop = self.size
        elif offset in self._expected:
            stop = max(stop, min(self._expected.stop, offset + WINDOW_BYTES))
        content = b""
        if end <= self.size:
            content = self._buckets.get(self._url, offset, stop, self.version.version)
        if len(content) != stop - offset:
            raise errors.DataLossError(
                f"{self._url} is truncated: it ends before byte {end:,}. Use another copy"
            )
        return content

    def close(self) -> None:
        self._window = 0, b""


class ObjectStore:
    """`Storage` for the URLs of a bucket."""

    takes_any_order = False

    def open(self, path: str) -> ObjectSource:
        if (stat := buckets_for(path).stat(path)) is None:
            raise errors.NotFoundError(
                f"cannot open {path} (no such object): "
                "check the path, and that every file was copied"
            )
        return ObjectSource(path, stat)

    def create(self, path: str) -> Upload:
        """It is the upload's `sync` that finds the name taken."""
        return Upload(buckets_for(path), path, ABSENT)

    def replace(self, path: str) -> Upload:
        """Whatever is at `path` stays until the upload's `sync`."""
        return Upload(buckets_for(path), path, None)

    def is_file(self, path: str) -> bool:
        return buckets_for(path).stat(path) is not None

    def is_directory(self, path: str) -> bool:
        if "://" not in path:  # the parent of a bucket
            return False
        is_bucket = "/" not in path.partition("://")[2].rstrip("/")
        return bool(buckets_for(path).names(path, first_only=True)) or is_bucket

    def names_in(self, directory: str) -> list[str]:
        return buckets_for(directory).names(directory)

    def canonical(self, path: str) -> str:
        return path.rstrip("/")

    def discard(self, path: str) -> None:
        with suppress(errors.Error):
            buckets_for(path).delete(path)
