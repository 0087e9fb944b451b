"""TensorFlow's bundle: a table of entries that point into data files."""

import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from google.protobuf.message import DecodeError

from cluster.checkpoint.formats.bundle import slices, strings, table, variants
from cluster.checkpoint.formats.bundle.entries import Listing
from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.checkpoint.pieces.data_in import (
    Coded,
    Extent,
    Location,
    check_within,
    damaged,
    open_file,
)
from cluster.checkpoint.pieces.tiling import Tiling, uncut
from cluster.checkpoint.reader import Reader, StoredTensor, TensorInfo
from cluster.core import boxes
from cluster.core.dtypes import STRING, Array, Opaque, Shape, from_code
from cluster.core.errors import UnimplementedError
from cluster.core.protos.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto
from cluster.core.protos.versions_pb2 import VersionDef
from cluster.storage.files import read_range

NATIVE_BIG_ENDIAN = sys.byteorder == "big"
_VERSION = 1
_MAX_SHARDS = 1_000_000

Entries: TypeAlias = dict[bytes, bytes]


def encode_index(entries: Mapping[bytes, bytes], shard_count: int, big_endian: bool) -> bytes:
    header = BundleHeaderProto(
        num_shards=shard_count,
        endianness=BundleHeaderProto.BIG if big_endian else BundleHeaderProto.LITTLE,
        version=VersionDef(producer=_VERSION),
    )
    return table.encode({b"": header.SerializeToString(), **entries})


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


class Index:
    """A bundle's index. Every block is checked at once; an entry is parsed when asked for.

    Given an `excerpt` of it, the file is not read.
    """

    def __init__(self, prefix: str, excerpt: Entries | None = None) -> None:
        self.prefix = prefix
        self.path = index_file(prefix)
        self.entries = excerpt or table.LoadedTable(self.path).entries
        self.header = self.entries.pop(b"", b"")
        header = decode_header(self.header, self.path)
        self.shard_count = header.num_shards
        self.big_endian = header.endianness == BundleHeaderProto.BIG
        self.way_to: Callable[[int, str], str] = lambda _, file: file  # from a shard and its file
        self._files: dict[int, tuple[str, int]] = {}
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

    def sliced_listing(self, key: bytes) -> Listing | None:
        """Of a tensor that has been looked up. None if it is stored whole."""
        return self._listings.get(self.entries[key])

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
            path = self.way_to(shard, data_file(self.prefix, shard, self.shard_count))
            with open_file(path) as source:
                self._files[shard] = path, source.size
        path, file_size = self._files[shard]
        extent = Extent(path, offset, size, entry.crc32c, self.big_endian != NATIVE_BIG_ENDIAN)
        check_within(extent, file_size)
        return extent


class BundleReader(Reader):
    format = "bundle"

    def __init__(self, prefix: str, excerpt: Entries | None = None) -> None:
        super().__init__(prefix)
        self._index = Index(prefix, excerpt)
        self._kinds: dict[Listing, _Kind] = {}

    def files(self) -> list[str]:
        count = self._index.shard_count
        return [self._index.path, *(data_file(self.path, shard, count) for shard in range(count))]

    def keys(self) -> list[str]:
        return [slices.decode_name(key) for key in self._index.entries if key[0]]

    def _find(self, name: str) -> StoredTensor | None:
        try:
            key = slices.encode_name(name)
        except UnicodeEncodeError:
            return None
        if key not in self._index.entries or not key[0]:
            return None
        listing = self._index.listing(key)
        if (kind := self._kinds.get(listing)) is None:
            kind = _Kind(self._index, listing)
            if listing.boxes:
                self._kinds[listing] = kind
        stem = slices.piece_stem(key) if listing.boxes else key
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
        self._expected: dict[int, tuple[Shape, int]] = {}
        self._itemsize, self._decode = 0, None
        if isinstance(dtype, Opaque) or dtype == STRING:
            self._decode = variants.digests if isinstance(dtype, Opaque) else _read_strings
        else:
            self._itemsize = dtype.itemsize

    def locate(self, stem: bytes, position: int) -> Location:
        index, key, box = self._index, stem + self._suffixes[position], self.tiling.pieces[position]
        if position not in self._expected:
            shape = boxes.shape_of(box)
            self._expected[position] = shape, math.prod(shape)
        shape, count = self._expected[position]
        piece = index.entry(key)
        if piece.dtype != self._code:
            raise damaged(index.path, "a piece has another dtype than its tensor")
        plausible = piece.size >= count if self._decode else piece.size == count * self._itemsize
        if not plausible or tuple([dim.size for dim in piece.shape.dim]) != shape:
            raise damaged(index.path, f"{piece.size:,} stored bytes are not {slices.describe(box)}")
        extent = index.extent(piece)
        if self._decode:
            order = ">" if index.big_endian else "<"
            return Coded(extent, partial(self._decode, extent, count, order))
        return extent


def _read_strings(extent: Extent, count: int, byte_order: str) -> Array:
    assert extent.masked_crc is not None
    with open_file(extent.file) as source:
        stored = read_range(source, extent.offset, extent.size)
    try:
        return strings.decode(stored, count, extent.masked_crc, byte_order)
    except ValueError as error:
        raise damaged(extent.file, error) from None
