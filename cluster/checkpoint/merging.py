"""Joins bundles into one. Their data is copied only where there are no hard links."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial

from cluster.checkpoint import slices
from cluster.checkpoint.bundle import NATIVE_BIG_ENDIAN, Index
from cluster.checkpoint.commit import install
from cluster.checkpoint.debris import Workspace, discard_data
from cluster.checkpoint.destinations import check_bundle_prefix, check_empty_save
from cluster.checkpoint.entries import Listing, head
from cluster.checkpoint.paths import PathLike, as_destination, as_path, index_file
from cluster.checkpoint.storage import Storage, size_of_file, storage_for
from cluster.checkpoint.threads import run_all
from cluster.checkpoint.tiling import find_overlap
from cluster.core.errors import DataLossError, Error, InvalidArgumentError, UnimplementedError


def merge(parts: Iterable[PathLike], prefix: PathLike) -> None:
    """Moves the bundles at `parts` into one at `prefix`, durably. A failure changes nothing."""
    if isinstance(parts, str | os.PathLike):
        raise InvalidArgumentError(f"merge takes a list of prefixes: try [{parts!r}]")
    prefix = as_destination(prefix)
    check_bundle_prefix(prefix)
    storage = storage_for(prefix)
    sources = list(map(as_path, parts))
    for path in (prefix, *sources):
        if not storage_for(path).can_rename:
            raise UnimplementedError(
                f"merge moves files, and the storage of {path} cannot: merge on a disk, then upload"
            )
    merged = _Merged()
    for part in sources:
        merged.add(Index(part))
    entries = merged.finish()
    if not entries:
        check_empty_save(prefix)
    run_all([partial(storage.sync, file) for file in merged.files])  # TensorFlow's writer does not
    with closing(Workspace(prefix)) as space:
        install(space, list(merged.files), entries, merged.big_endian)
    _discard_parts(storage, merged.shard_counts, prefix)


def merge_indexes(parts: Sequence[tuple[str, str]]) -> dict[bytes, bytes]:
    """The entries of a bundle whose shard i is the data file of `parts[i]`. No file changes.

    A part is its data file, under any name, and its one-shard index. One that is short or
    missing is refused.
    """
    merged = _Merged()
    for shard, (data, index) in enumerate(parts):
        merged.files[data] = shard
        merged.add(Index(index.removesuffix(".index")), (data, size_of_file(data)))
    return merged.finish()


def _discard_parts(storage: Storage, shard_counts: dict[str, int], prefix: str) -> None:
    name, home = os.path.basename(prefix), storage.canonical(os.path.dirname(prefix))
    directories = {
        each: storage.canonical(each) for each in set(map(os.path.dirname, shard_counts))
    }
    for part, count in shard_counts.items():
        if (directories[os.path.dirname(part)], os.path.basename(part)) != (home, name):
            storage.discard(index_file(part))
            discard_data(storage, part, count)
    for directory in directories:
        storage.discard_if_empty(directory)


class _Merged:
    def __init__(self) -> None:
        self.files: dict[str, int] = {}  # only those that an entry uses, with their new shard ids
        self.shard_counts: dict[str, int] = {}
        self.big_endian = NATIVE_BIG_ENDIAN
        self._entries: dict[bytes, bytes] = {}
        self._tensors: dict[bytes, tuple[str, list[Listing]]] = {}  # and its first part
        self._data: tuple[str, int] | None = None

    def add(self, index: Index, data: tuple[str, int] | None = None) -> None:
        """`data` is the path and size of the one data file, if the index does not imply it."""
        self._data = data
        if self.files and index.entries and index.big_endian != self.big_endian:
            raise InvalidArgumentError(
                f"{index.prefix} has another byte order than the parts before it: "
                "read it and write it again on this machine"
            )
        if index.entries:
            self.big_endian = index.big_endian
        self.shard_counts[index.prefix] = index.shard_count
        key = b""
        try:
            for key in [key for key in index.entries if key[0]]:
                listing = index.listing(key)
                self._add_listing(index.prefix, key, listing)
                if not listing.boxes:
                    self._add_data(index, key)
                stem = slices.piece_stem(key)  # pieces are reached through their tensor
                for suffix in listing.suffixes:
                    if (piece := stem + suffix) in self._entries:
                        box = slices.describe(listing.boxes[listing.suffixes.index(suffix)])
                        raise InvalidArgumentError(
                            f"{index.prefix} repeats its piece {box}: save it once"
                        )
                    self._add_data(index, piece)
        except Error as error:
            name = slices.decode_name(key)
            raise type(error)(f"cannot merge tensor {name!r}: {error}") from error.__cause__

    def _add_listing(self, part: str, key: bytes, listing: Listing) -> None:
        if (known := self._tensors.get(key)) is None:
            self._tensors[key] = part, [listing]
            return
        rival, listings = known
        first = listings[0]
        if not (first.boxes and listing.boxes):
            raise InvalidArgumentError(f"both {rival} and {part} hold it: save it once")
        if listing.code != first.code or listing.shape != first.shape:
            raise InvalidArgumentError(
                f"{rival} and {part} give it different shapes or dtypes: "
                "merge only the parts of one save"
            )
        listings.append(listing)

    def _add_data(self, index: Index, key: bytes) -> None:
        entry = index.entry(key)
        if self._data is None:
            file = index.extent(entry).file
        else:
            file, size = self._data
            if (end := entry.offset + entry.size) > size:
                raise DataLossError(
                    f"{file} has {size:,} bytes, but {end:,} were written: "
                    "check the storage, and save again"
                )
        entry.shard_id = self.files.setdefault(file, len(self.files))
        self._entries[key] = entry.SerializeToString()

    def finish(self) -> dict[bytes, bytes]:
        joined: dict[tuple[Listing, ...], bytes] = {}
        for key, (_, listings) in self._tensors.items():
            if listings[0].boxes:
                if (alike := tuple(listings)) not in joined:
                    joined[alike] = _join(key, listings)
                self._entries[key] = joined[alike]
        return self._entries


def _join(key: bytes, listings: list[Listing]) -> bytes:
    if pair := find_overlap([box for listing in listings for box in listing.boxes]):
        raise InvalidArgumentError(
            f"cannot merge tensor {slices.decode_name(key)!r}: its pieces "
            f"{slices.describe(pair[0])} and {slices.describe(pair[1])} overlap. "
            "Merge only the parts of one save"
        )
    return head(listings[0].code, listings[0].shape) + b"".join(each.listed for each in listings)
