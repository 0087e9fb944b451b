"""Joins the indexes of several bundles into one, and checks that they fit."""

from collections.abc import Sequence

from cluster.checkpoint.formats.bundle import tensor_slices
from cluster.checkpoint.formats.bundle.entries import Listing, head
from cluster.checkpoint.formats.bundle.reader import NATIVE_BIG_ENDIAN, Index
from cluster.checkpoint.pieces.tiling import describe, find_overlap
from cluster.core.errors import DataLossError, Error, InvalidArgumentError
from cluster.storage.files import size_of_file


def merge_indexes(parts: Sequence[tuple[str, str]]) -> dict[bytes, bytes]:
    """The entries of a bundle whose shard i is the data file of `parts[i]`. No file changes.

    A part is its data file, under any name, and its one-shard index. One that is short or
    missing is refused.
    """
    merged = MergedIndex()
    for shard, (data, index) in enumerate(parts):
        merged.files[data] = shard
        merged.add(Index(index.removesuffix(".index")), (data, size_of_file(data)))
    return merged.finish()


class MergedIndex:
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
                stem = tensor_slices.piece_stem(key)  # pieces are reached through their tensor
                for suffix in listing.suffixes:
                    if (piece := stem + suffix) in self._entries:
                        box = describe(listing.boxes[listing.suffixes.index(suffix)])
                        raise InvalidArgumentError(
                            f"{index.prefix} repeats its piece {box}: save it once"
                        )
                    self._add_data(index, piece)
        except Error as error:
            name = tensor_slices.decode_name(key)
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
            f"cannot merge tensor {tensor_slices.decode_name(key)!r}: its pieces "
            f"{describe(pair[0])} and {describe(pair[1])} overlap. "
            "Merge only the parts of one save"
        )
    return head(listings[0].code, listings[0].shape) + b"".join(each.listed for each in listings)
