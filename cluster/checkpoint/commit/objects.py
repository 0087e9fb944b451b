"""A save to an object store. Data goes straight to its final names; the index is the commit.

1. Claim a shard count N: put a marker for it, then list the prefix. If anything else there has N,
   take the marker back and try another. Of two rivals, at least one sees the other.
2. The parts' writers upload their shards, each on condition that its name is free, and their
   indexes under names of this save's own.
3. Put the merged index, on condition that the one it replaces is still the one that was read.
   So just one writer replaces a given index, and just that one removes the files it named.

    PREFIX.podslice-upload-ID.part-K   a part's index
    PREFIX.podslice-upload-ID.of-N     PREFIX.data-*-of-N may go, unless the index names them

A save writes no name twice. ID is the time and a random number. No lock shows that a writer is
dead, so age does: a save may not commit after half the time at which its files count as debris.
"""

import itertools
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Self

from cluster.checkpoint.commit.debris import live_count
from cluster.checkpoint.commit.merging import MergedIndex
from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.checkpoint.formats.bundle.reader import (
    NATIVE_BIG_ENDIAN,
    Index,
    encode_index,
    shard_count_in,
)
from cluster.checkpoint.formats.bundle.table import MAX_TABLE_BYTES, LoadedTable
from cluster.checkpoint.formats.bundle.writer import Destination
from cluster.checkpoint.pieces.threads import in_one_round_trip
from cluster.core import errors
from cluster.storage.buckets import ABSENT, CONNECTIONS, MISSING, ReplacedError, Stat
from cluster.storage.files import BytesSource, storage_for
from cluster.storage.object_store import ObjectSource, buckets_for

DEBRIS_SECONDS = 24 * 3600
_SWEEP_SECONDS = 3600  # a sweep lists the whole directory, which is too dear for every save
_MOST_RACES = 100
_TAG = ".podslice-upload-"
_OWN_FILE = re.compile(
    r"(?P<stem>(?P<prefix>.+)\.podslice-upload-(?P<time>[0-9a-f]{9})[0-9a-f]{12})"
    r"\.(?:of-(?P<count>[0-9]{1,7})|part-[0-9]+)",
    re.DOTALL,
)
_COUNT = re.compile(r"\.(?:data-[0-9]{5,}-|podslice-upload-[0-9a-f]+\.)of-([0-9]+)")


class Uploading:
    def __init__(self, prefix: str, parts: int) -> None:
        self._prefix, self._buckets, self._started = prefix, buckets_for(prefix), time.time()
        self._markers: list[str] = []
        self._garbage: int | None = 0  # the count whose files go at the end; None if in doubt
        self._is_committed = False
        self.destinations: list[Destination] = []
        _sweep(os.path.dirname(prefix), int(self._started // _SWEEP_SECONDS))
        try:
            self._garbage = self._count = self._claim(parts or 1)
        except BaseException:
            self.__exit__()
            raise
        self.destinations = [
            Destination(data_file(prefix, shard, self._count), f"{self._stem}.part-{shard}")
            for shard in range(parts)
        ]

    def _claim(self, at_least: int) -> int:
        prefix, count = self._prefix, at_least
        for race in range(_MOST_RACES):
            self._stem = f"{prefix}{_TAG}{int(self._started):09x}{os.urandom(6).hex()}"
            self._mark(count)
            there = self._buckets.starting_with(f"{prefix}.")
            others = (_COUNT.match(url, len(prefix)) for url in there if url not in self._markers)
            taken = {int(match[1]) for match in others if match}
            self._look(there.get(index_file(prefix)))
            if count not in taken and count != self._live:
                return count
            self._buckets.delete(self._markers[-1])
            self._markers.pop()
            count = next(n for n in itertools.count(at_least) if n not in taken | {self._live})
            time.sleep(secrets.randbelow(1 + 20 * race) / 1000)  # rivals must fall out of step
        raise errors.UnavailableError(
            f"over {_MOST_RACES} writers are saving to {prefix}: give each a prefix of its own"
        )

    def _mark(self, count: int) -> None:
        if (marker := f"{self._stem}.of-{count}") not in self._markers:
            self._markers.append(marker)
            self._buckets.put(marker, b"", None)

    def _look(self, stat: Stat | None) -> None:
        """Notes the index's version and count. If it is gone by now, the commit will notice."""
        path = index_file(self._prefix)
        self._version, self._live = ABSENT if stat is None else stat.version, 0
        if stat is not None:
            with suppress(ReplacedError):
                self._live = shard_count_in(path, ObjectSource(path, stat)) or 0

    def commit(self) -> None:
        prefix, count, path = self._prefix, self._count, index_file(self._prefix)
        index = encode_index(self._merge(), count, NATIVE_BIG_ENDIAN)
        for _ in range(_MOST_RACES):
            if self._live:
                self._mark(self._live)
            if time.time() - self._started > DEBRIS_SECONDS / 2:
                raise errors.DeadlineExceededError(
                    f"the save to {prefix} took over {DEBRIS_SECONDS // 7200} hours, "
                    "after which its files may pass for debris: save again"
                )
            self._garbage = None  # a put that fails may yet have happened
            try:
                self._buckets.put(path, index, self._version)
            except errors.AlreadyExistsError:
                self._garbage = count
                self._look(self._buckets.stat(path))
            else:
                self._garbage, self._is_committed = self._live if self._live != count else 0, True
                return
        raise errors.UnavailableError(
            f"other writers keep replacing {path}: give each a prefix of its own"
        )

    def _merge(self) -> dict[bytes, bytes]:
        """Also makes the shards that only fill up the count."""
        prefix, merged, sizes = self._prefix, MergedIndex(), dict[str, Stat]()
        extras: list[Callable[[], object]] = [
            lambda: sizes.update(self._buckets.starting_with(f"{prefix}.data-")),
            *(
                partial(self._buckets.put, data_file(prefix, shard, self._count), b"", None)
                for shard in range(len(self.destinations), self._count)
            ),
        ]
        for first in range(0, len(self.destinations) or 1, CONNECTIONS):
            batch = self.destinations[first : first + CONNECTIONS]
            reads = [partial(self._read_part, part.index) for part in batch]
            indexes, extras = in_one_round_trip(prefix, [*reads, *extras]), []
            for (data, _), index in zip(batch, indexes, strict=False):
                if data not in sizes:
                    raise MISSING.kind(f"{data} was not written: check the storage, and save again")
                merged.files[data] = len(merged.files)
                merged.add(index, (data, sizes[data].size))
        return merged.finish()

    def _read_part(self, url: str) -> Index:
        content = BytesSource(self._buckets.read(url, MAX_TABLE_BYTES))
        return Index(url, LoadedTable(url, source=content).entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stops at the first failure, and so leaves the rest, and its marker, to a sweep."""
        prefix, files = self._prefix, [part.index for part in self.destinations]
        with suppress(errors.Error):
            if self._garbage and self._is_committed:
                remove_data({prefix: self._garbage})
            elif self._garbage and not _remove_unless_live(prefix, self._garbage):
                self._garbage = None
            _delete(prefix, files if self._garbage is None else files + self._markers)


def remove_data(counts: Mapping[str, int]) -> None:
    """The data files of each prefix, which no index may name any more."""
    files = [data_file(at, shard, count) for at, count in counts.items() for shard in range(count)]
    if files:
        _delete(files[0], files)


def _remove_unless_live(prefix: str, count: int) -> bool:
    """What an unfinished save wrote. False if the index cannot be read, and so may need it."""
    if (live := live_count(storage_for(prefix), prefix)) not in (None, count):
        drop = buckets_for(prefix).drop_uploads
        in_one_round_trip(
            prefix, [partial(drop, data_file(prefix, n, count)) for n in range(count)]
        )
        remove_data({prefix: count})
    return live is not None


def _delete(prefix: str, urls: Iterable[str]) -> None:
    in_one_round_trip(prefix, [partial(buckets_for(prefix).delete, url) for url in urls])


@lru_cache(maxsize=1024)
def _sweep(directory: str, period: int) -> None:
    """Removes what writers left long ago. The cache makes it once in each `period`."""
    found = filter(None, map(_OWN_FILE.fullmatch, storage_for(directory).names_in(directory)))
    old = (each for each in found if time.time() - int(each["time"], 16) > DEBRIS_SECONDS)
    for stem, name in {each["stem"]: each["prefix"] for each in old}.items():
        with suppress(errors.Error):
            _clear(os.path.join(directory, name), os.path.join(directory, stem))


def _clear(prefix: str, stem: str) -> None:
    # Listed anew: once another sweep has removed a marker, its count is free again.
    files = list(buckets_for(prefix).starting_with(f"{stem}."))
    counts = {url: int(match[1]) for url in files if (match := _COUNT.match(url, len(prefix)))}
    _delete(prefix, [url for url in files if url not in counts])
    for marker, count in counts.items():
        if _remove_unless_live(prefix, count):
            buckets_for(prefix).delete(marker)
