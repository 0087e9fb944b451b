"""TensorFlow's bundle: a table of entries that point into data files."""

import math
import sys
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError

from cluster.checkpoint.formats.bundle import strings, table, tensor_slices, variants
from cluster.checkpoint.formats.bundle.entries import Listing
from cluster.checkpoint.formats.bundle.names import data_file, index_file, prefix_of
from cluster.checkpoint.pieces.data_in import (
    Coded,
    Extent,
    Location,
    check_within,
    damaged,
    open_file,
    opened,
)
from cluster.checkpoint.pieces.threads import in_one_round_trip
from cluster.checkpoint.pieces.tiling import Tiling, describe, uncut
from cluster.checkpoint.reader import Needs, Reader, StoredTensor, TensorInfo
from cluster.core import boxes
from cluster.core.dtypes import STRING, Array, Opaque, Shape, from_code
from cluster.core.errors import DataLossError, Error, NotFoundError, UnimplementedError
from cluster.core.protos.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto
from cluster.core.protos.tensor_shape_pb2 import TensorShapeProto
from cluster.core.protos.versions_pb2 import VersionDef
from cluster.storage.base import Files, Source
from cluster.storage.buckets import CONNECTIONS
from cluster.storage.files import is_url, read_range, storage_for

NATIVE_BIG_ENDIAN = sys.byteorder == "big"
_VERSION = 1
_MAX_SHARDS = 1_000_000

Entries: TypeAlias = dict[bytes, bytes]
_shape_proto = lru_cache(maxsize=1 << 12)(tensor_slices.encode_shape)  # to compare with, only


def encode_header(shard_count: int, big_endian: bool) -> bytes:
    return BundleHeaderProto(
        num_shards=shard_count,
        endianness=BundleHeaderProto.BIG if big_endian else BundleHeaderProto.LITTLE,
        version=VersionDef(producer=_VERSION),
    ).SerializeToString()


def encode_index(entries: Mapping[bytes, bytes], shard_count: int, big_endian: bool) -> bytes:
    return table.encode({b"": encode_header(shard_count, big_endian), **entries})


def decode_header(encoded: bytes | None, path: str) -> BundleHeaderProto:
    try:
        header = BundleHeaderProto.FromString(encoded or b"")
    except DecodeError:
        raise damaged(path, "its header does not parse") from None
    if not encoded or not 0 <= header.num_shards <= _MAX_SHARDS or header.endianness not in (0, 1):
        raise damaged(path, "it has no valid bundle header")
    if header.version.min_consumer > _VERSION or _VERSION in header.version.bad_consumers:
        raise UnimplementedError(
            f"{path} needs a reader newer than bundle version {_VERSION}: upgrade podslice"
        )
    return header


def shard_count_in(path: str, source: Source | None = None) -> int | None:
    """That of the index file at `path`. None if it is damaged or has gone."""
    try:
        return decode_header(table.Table(path, source=source).get(b""), path).num_shards
    except (NotFoundError, DataLossError, UnimplementedError):
        return None


class Index:
    """A bundle's index. Every block is checked at once; an entry is parsed when asked for.

    Given an `excerpt` of it, the file is not read.
    """

    def __init__(
        self, prefix: str, excerpt: Entries | None = None, files: Files | None = None
    ) -> None:
        self.prefix, self._way = prefix, files
        self.path = index_file(prefix)
        self.entries = excerpt or table.LoadedTable(self.path).entries
        self.header = self.entries.pop(b"", b"")
        header = decode_header(self.header, self.path)
        self.shard_count = header.num_shards
        self.big_endian = header.endianness == BundleHeaderProto.BIG
        self._excerpted: dict[str, tuple[bytes, bytes, Listing | None]] = {}
        self._shortened: dict[tuple[Listing, tuple[int, ...]], bytes] = {}
        self._files: dict[int, tuple[str, int, Hashable]] = {}
        self._listings: dict[bytes, Listing] = {}

    def listing(self, key: bytes) -> Listing:
        """Tensors that are cut alike get the same one."""
        encoded = self.entries[key]
        if (listing := self._listings.get(encoded)) is None:
            try:
                listing = Listing(encoded)
            except DecodeError:
                raise damaged(self.path, "an entry does not parse") from None
            except ValueError as error:
                raise damaged(self.path, error) from None
            if listing.boxes:  # a whole tensor's entry has its place, and so is like no other
                self._listings[encoded] = listing
        return listing

    def whole(self) -> Entries:
        return {b"": self.header, **self.entries}

    def excerpt(self, needs: Needs) -> Entries:
        """The index of a bundle that holds only those pieces. Their entries are not parsed.

        Each tensor must have been looked up.
        """
        cut, entries = {b"": self.header}, self.entries
        for name, positions in needs.items():
            if name not in self._excerpted:  # finding a listing compares all of its pieces
                key = tensor_slices.encode_name(name)
                listing = self._listings.get(entries[key])
                self._excerpted[name] = key, tensor_slices.piece_stem(key), listing
            key, stem, listing = self._excerpted[name]
            if listing is None:  # it is stored whole
                cut[key] = entries[key]
                continue
            chosen = listing, tuple(positions)
            if chosen not in self._shortened:
                self._shortened[chosen] = listing.only(positions)
            cut[key] = self._shortened[chosen]
            for piece in (stem + listing.suffixes[position] for position in positions):
                if piece in entries:  # else its reader finds the damage
                    cut[piece] = entries[piece]
        return cut

    def entry(self, key: bytes) -> BundleEntryProto:
        try:
            return BundleEntryProto.FromString(self.entries[key])
        except KeyError:
            raise damaged(self.path, "it lists a piece that it does not hold") from None
        except DecodeError:
            raise damaged(self.path, "an entry does not parse") from None

    def extent(self, entry: BundleEntryProto) -> Extent:
        """Where the entry's bytes are, once it is known that the file is long enough."""
        shard, offset, size = entry.shard_id, entry.offset, entry.size
        if not 0 <= shard < self.shard_count or offset < 0 or size < 0:
            raise damaged(self.path, f"an entry claims {size} bytes at {offset} of shard {shard}")
        if shard not in self._files:
            self._look_around(shard)
        path, file_size, version = self._files[shard]
        swapped = self.big_endian != NATIVE_BIG_ENDIAN
        extent = Extent(path, offset, size, entry.crc32c, swapped, version, self._way)
        check_within(extent, file_size)
        return extent

    def _look_around(self, shard: int) -> None:
        """On a store, a look at the shard's neighbours costs no more time, and may save much."""

        def look(at: int) -> None:
            path = data_file(self.prefix, at, self.shard_count)
            with suppress(*() if at == shard else (Error,)), open_file(path, self._way) as source:
                self._files[at] = path, source.size, source.version if is_url(path) else None

        first = shard - shard % CONNECTIONS
        near = range(first, min(first + CONNECTIONS, self.shard_count)) if is_url(self.path) else ()
        shards = {shard, *near} - self._files.keys()
        in_one_round_trip(self.path, [partial(look, at) for at in shards])


class BundleReader(Reader):
    format = "bundle"

    def __init__(
        self, prefix: str, excerpt: Entries | None = None, files: Files | None = None
    ) -> None:
        super().__init__(prefix)
        self._index = Index(prefix, excerpt, files)
        self._kinds: dict[Listing, _Kind] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BundleReader, (self.path, self._index.whole())

    def subset(self, needs: Needs) -> Reader:
        return BundleReader(self.path, self._index.excerpt(needs))

    def through(self, files: Files) -> Reader:
        return BundleReader(self.path, self._index.whole(), files)

    def files(self) -> list[str]:
        count = self._index.shard_count
        return [self._index.path, *(data_file(self.path, shard, count) for shard in range(count))]

    def keys(self) -> list[str]:
        return [tensor_slices.decode_name(key) for key in self._index.entries if key[0]]

    def shard_of(self, name: str, position: int) -> int:
        """The number of the data file with that piece. No data file is opened."""
        key = tensor_slices.encode_name(name)
        if suffixes := self._index.listing(key).suffixes:
            key = tensor_slices.piece_stem(key) + suffixes[position]
        return self._index.entry(key).shard_id

    def _find(self, name: str) -> StoredTensor | None:
        try:
            key = tensor_slices.encode_name(name)
        except UnicodeEncodeError:
            return None
        if key not in self._index.entries or not key[0]:
            return None
        listing = self._index.listing(key)
        if (kind := self._kinds.get(listing)) is None:
            kind = _Kind(self._index, listing)
            if listing.boxes:
                self._kinds[listing] = kind
        stem = tensor_slices.piece_stem(key) if listing.boxes else key
        return StoredTensor(kind.info, kind.tiling, partial(kind.locate, stem))


class _Kind:
    """What the tensors with one listing share."""

    def __init__(self, index: Index, listing: Listing) -> None:
        try:
            dtype = from_code(listing.code)
        except ValueError as error:
            raise damaged(index.path, error) from None
        self.info = TensorInfo(listing.shape, dtype)
        self.tiling = Tiling(listing.boxes) if listing.boxes else uncut(listing.shape)
        self._index, self._code, self._suffixes = index, listing.code, listing.suffixes or [b""]
        self._expected: dict[int, tuple[Shape, TensorShapeProto, int]] = {}
        self._itemsize, self._decode = 0, None
        if isinstance(dtype, Opaque) or dtype == STRING:
            self._decode = variants.digests if isinstance(dtype, Opaque) else _read_strings
        else:
            self._itemsize = dtype.itemsize

    def locate(self, stem: bytes, position: int) -> Location:
        index, box = self._index, self.tiling.pieces[position]
        if (expected := self._expected.get(position)) is None:
            shape = boxes.shape_of(box)
            expected = self._expected[position] = shape, _shape_proto(shape), math.prod(shape)
        shape, usual_form, count = expected
        piece = index.entry(stem + self._suffixes[position])
        if piece.dtype != self._code:
            raise damaged(index.path, "a piece has another dtype than its tensor")
        plausible = piece.size >= count if self._decode else piece.size == count * self._itemsize
        if not plausible or (
            piece.shape != usual_form and tuple([dim.size for dim in piece.shape.dim]) != shape
        ):
            raise damaged(index.path, f"{piece.size:,} stored bytes are not {describe(box)}")
        extent = index.extent(piece)
        if self._decode:
            order = ">" if index.big_endian else "<"
            return Coded(extent, partial(self._decode, extent, count, order))
        return extent


def _read_strings(extent: Extent, count: int, byte_order: str) -> Array:
    assert extent.masked_crc is not None
    with opened(extent) as source:
        stored = read_range(source, extent.offset, extent.size)
    try:
        return strings.decode(stored, count, extent.masked_crc, byte_order)
    except ValueError as error:
        raise damaged(extent.file, error) from None


def find(path: str) -> Reader | None:
    """The bundle that has `path` as its prefix, its index or a data file."""
    for prefix in filter(None, (path, prefix_of(path))):
        if storage_for(prefix).is_file(index_file(prefix)):
            return BundleReader(prefix)
    return None
