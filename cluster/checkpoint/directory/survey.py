"""What is really there of a directory's checkpoints, whatever its manifest says."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from cluster.checkpoint.commit.debris import live_count
from cluster.checkpoint.directory.manifest import digest_of
from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.checkpoint.formats.bundle.reader import shard_count_in
from cluster.checkpoint.formats.bundle.table import MAX_TABLE_BYTES
from cluster.checkpoint.pieces.threads import in_one_round_trip
from cluster.storage.files import DISK, BytesSource, is_url, read_file_if_any
from cluster.storage.object_store import buckets_for


class Survey:
    """A disk's, where one listing tells of all. Its methods take the names of checkpoints."""

    def __init__(self, directory: str) -> None:
        self._directory, self.files = directory, set(DISK.names_in(directory))

    def look(self, names: Iterable[str], beside: Sequence[Callable[[], Any]] = ()) -> list[Any]:
        """Prepares for questions about `names`, and gives the results of other small reads."""
        return [read() for read in beside]

    def may_have_index(self, name: str) -> bool:
        return index_file(name) in self.files

    def shards_there(self, name: str, count: int) -> int:
        return sum(data_file(name, shard, count) in self.files for shard in range(count))

    def digest(self, name: str) -> str | None:
        return digest_of(os.path.join(self._directory, name))

    def shard_count(self, name: str) -> int | None:
        return live_count(DISK, os.path.join(self._directory, name))


class StoreSurvey(Survey):
    """Asks only after the checkpoints in question, side by side. The others count as there."""

    def __init__(self, directory: str) -> None:
        self._directory, self.files = directory, set()
        self._indexes: dict[str, tuple[str | None, int | None]] = {}  # digest and shard count

    def look(self, names: Iterable[str], beside: Sequence[Callable[[], Any]] = ()) -> list[Any]:
        new = set(names) - self._indexes.keys()
        looks = [partial(look, name) for name in new for look in (self._list, self._read)]
        return in_one_round_trip(self._directory, [*beside, *looks])[: len(beside)]

    def _list(self, name: str) -> None:
        prefix = os.path.join(self._directory, name)
        urls = buckets_for(prefix).starting_with(f"{prefix}.")
        self.files.update([name + url.removeprefix(prefix) for url in urls])

    def _read(self, name: str) -> None:
        path = index_file(os.path.join(self._directory, name))
        if (content := read_file_if_any(path, MAX_TABLE_BYTES)) is None:
            self._indexes[name] = None, 0
        else:
            digest = hashlib.sha256(content).hexdigest()
            self._indexes[name] = digest, shard_count_in(path, BytesSource(content))

    def may_have_index(self, name: str) -> bool:
        return name not in self._indexes or self.digest(name) is not None

    def shards_there(self, name: str, count: int) -> int:
        self.look([name])
        return super().shards_there(name, count)

    def digest(self, name: str) -> str | None:
        self.look([name])
        return self._indexes[name][0]

    def shard_count(self, name: str) -> int | None:
        self.look([name])
        return self._indexes[name][1]


def survey_of(directory: str) -> Survey:
    return StoreSurvey(directory) if is_url(directory) else Survey(directory)
