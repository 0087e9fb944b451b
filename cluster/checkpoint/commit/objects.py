"""A save to an object store. Data goes straight to its final names; the index is the commit.

1. Claim a shard count N that nothing at the prefix uses, by a conditional put of shard 0 of N.
2. The parts' writers upload their shards, and their indexes under a name of this save's own.
3. Put the merged index, on condition that the one it replaces is still the one that was read.
   So just one writer replaces a given index, and just that one removes the files it named.

    PREFIX.podslice-upload-ID.parts/   the parts' indexes
    PREFIX.podslice-upload-ID.of-N     PREFIX.data-*-of-N may go, unless the index names them

ID is the time and a random number. No lock shows that a writer is dead, so age does: a save may
not commit after half the time at which its files count as debris.
"""

import itertools
import os
import re
import time
from contextlib import suppress
from functools import partial
from typing import Self

from cluster.checkpoint.commit.debris import live_count
from cluster.checkpoint.commit.merging import merge_indexes
from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.checkpoint.formats.bundle.reader import NATIVE_BIG_ENDIAN, encode_index
from cluster.checkpoint.formats.bundle.writer import Destination
from cluster.checkpoint.pieces.threads import run_all
from cluster.core import errors
from cluster.storage.buckets import ABSENT, ReplacedError, UnsureError
from cluster.storage.object_store import ObjectStore, buckets_for

DEBRIS_SECONDS = 24 * 3600
_MOST_RACES = 100
_TAG = ".podslice-upload-"
_MARKER = re.compile(
    r"(?P<stem>(?P<prefix>.+)\.podslice-upload-(?P<time>[0-9a-f]{9})[0-9a-f]{12})"
    r"\.of-(?P<count>[0-9]{1,7})",
    re.DOTALL,
)
_COUNT = re.compile(r"\.(?:data-[0-9]{5,}-|podslice-upload-[0-9a-f]+\.)of-([0-9]+)")
_STORE = ObjectStore()


class Uploading:
    def __init__(self, prefix: str, parts: int) -> None:
        self._prefix, self._buckets, self._started = prefix, buckets_for(prefix), time.time()
        self._stem = f"{prefix}{_TAG}{int(self._started):09x}{os.urandom(6).hex()}"
        names = _STORE.names_in(os.path.dirname(prefix))
        _sweep(os.path.dirname(prefix), names)
        self._count = _claim(prefix, parts or 1, names)
        self._garbage: int | None = self._count  # whose files go at the end; None if in doubt
        self._marked: set[int] = set()
        self.destinations = [
            Destination(data_file(prefix, shard, self._count), f"{self._stem}.parts/{shard}.index")
            for shard in range(parts)
        ]
        try:
            self._mark(self._count)
        except BaseException:
            self.__exit__()
            raise

    def _mark(self, count: int) -> None:
        self._marked.add(count)
        self._buckets.put(f"{self._stem}.of-{count}", b"", None)

    def commit(self) -> None:
        prefix, count, path = self._prefix, self._count, index_file(self._prefix)
        index = encode_index(merge_indexes(self.destinations), count, NATIVE_BIG_ENDIAN)
        unused = (data_file(prefix, n, count) for n in range(len(self.destinations), count))
        run_all([partial(self._buckets.put, file, b"", None) for file in unused])
        for _ in range(_MOST_RACES):
            stat = self._buckets.stat(path)
            try:
                replaced = live_count(_STORE, prefix) if stat else 0
            except ReplacedError:
                continue
            if replaced:
                self._mark(replaced)
            if time.time() - self._started > DEBRIS_SECONDS / 2:
                raise errors.DeadlineExceededError(
                    f"the save to {prefix} took over {DEBRIS_SECONDS // 7200} hours, "
                    "after which its files may pass for debris: save again"
                )
            self._garbage = None  # a put that fails may yet have happened
            try:
                self._buckets.put(path, index, stat.version if stat else ABSENT)
            except errors.AlreadyExistsError:
                self._garbage = count
            else:
                self._garbage = replaced if replaced and replaced != count else 0
                return
        raise errors.UnavailableError(
            f"other writers keep replacing {path}: give each a prefix of its own"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stops at the first failure, and so leaves the rest, and its marker, to a sweep."""
        with suppress(errors.Error):
            run_all([partial(self._buckets.delete, part.index) for part in self.destinations])
            if self._garbage is not None:
                _remove_data(self._prefix, self._garbage)
                for count in self._marked:
                    self._buckets.delete(f"{self._stem}.of-{count}")


def _claim(prefix: str, at_least: int, names: list[str]) -> int:
    name = os.path.basename(prefix)
    found = (_COUNT.fullmatch(each, len(name)) for each in names if each.startswith(name))
    taken = {int(match[1]) for match in found if match}
    with suppress(ReplacedError):  # a new index has its files, so its count cannot be claimed
        taken.add(live_count(_STORE, prefix) or 0)
    free = (count for count in itertools.count(at_least) if count not in taken)
    for count in itertools.islice(free, _MOST_RACES):
        with suppress(errors.AlreadyExistsError, UnsureError):
            _STORE.claim(data_file(prefix, 0, count))
            return count
    raise errors.UnavailableError(
        f"over {_MOST_RACES} writers are saving to {prefix}: give each a prefix of its own"
    )


def _remove_data(prefix: str, count: int) -> None:
    removals = [
        partial(buckets_for(prefix).delete, data_file(prefix, shard, count))
        for shard in range(count)
    ]
    run_all(removals[1:])
    run_all(removals[:1])  # shard 0 is the claim on `count`, so it goes last


def _sweep(directory: str, names: list[str]) -> None:
    for match in filter(None, map(_MARKER.fullmatch, names)):
        if time.time() - int(match["time"], 16) > DEBRIS_SECONDS:
            marker, stem, prefix = (
                os.path.join(directory, name) for name in match.group(0, "stem", "prefix")
            )
            with suppress(errors.Error):
                _clear(prefix, int(match["count"]), marker, f"{stem}.parts")


def _clear(prefix: str, count: int, marker: str, parts: str) -> None:
    buckets = buckets_for(prefix)
    run_all([partial(buckets.delete, f"{parts}/{name}") for name in buckets.names(parts)])
    live = live_count(_STORE, prefix)
    # An index that cannot be read may need the files. Without the marker, `count` is free again.
    if live is not None and _STORE.is_file(marker):
        if live != count:
            _remove_data(prefix, count)
        buckets.delete(marker)
