"""TensorFlow's bundle: a table of entries that point into data files."""

import math
import sys
from collections.abc import Mapping
from functools import partial

from google.protobuf.message import DecodeError

from cluster.checkpoint import slices, strings, table, variants
from cluster.checkpoint.data_in import Coded, Extent, Location, check_within, damaged, open_file
from cluster.checkpoint.paths import data_file, index_file
from cluster.checkpoint.reader import Reader, StoredTensor, TensorInfo
from cluster.checkpoint.storage import read_range
from cluster.checkpoint.tiling import Tiling
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import STRING, Array, Opaque, from_code
from cluster.core.errors import UnimplementedError
from cluster.core.protos.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto
from cluster.core.protos.versions_pb2 import VersionDef

NATIVE_BIG_ENDIAN = sys.byteorder == "big"
_VERSION = 1
_MAX_SHARDS = 1_000_000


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
    """A bundle's index. Every block is checked at once; an entry is parsed when asked for."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.path = index_file(prefix)
        self.entries = table.LoadedTable(self.path).entries
        header = decode_header(self.entries.pop(b"", None), self.path)
        self.shard_count = header.num_shards
        self.big_endian = header.endianness == BundleHeaderProto.BIG
        self._files: dict[int, tuple[str, int]] = {}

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
            path = data_file(self.prefix, shard, self.shard_count)
            with open_file(path) as source:
                self._files[shard] = path, source.size
        path, file_size = self._files[shard]
        extent = Extent(path, offset, size, entry.crc32c, self.big_endian != NATIVE_BIG_ENDIAN)
        check_within(extent, file_size)
        return extent


class BundleReader(Reader):
    format = "bundle"

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self._index = Index(prefix)
        self._tilings: dict[tuple[Box, ...], Tiling] = {}  # shared by tensors that are cut alike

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
        entry = self._index.entry(key)
        try:
            info = TensorInfo(slices.decode_shape(entry.shape), from_code(entry.dtype))
            pieces = [slices.decode_slice(piece, info.shape) for piece in entry.slices]
        except ValueError as error:
            raise damaged(self._index.path, error) from None
        cuts = tuple([box for _, box in pieces]) or (boxes.whole(info.shape),)
        if (tiling := self._tilings.get(cuts)) is None:
            tiling = self._tilings[cuts] = Tiling(list(cuts))
        index, code = self._index, entry.dtype

        def locate(position: int) -> Location:
            piece = index.entry(slices.piece_key(key, pieces[position][0]) if pieces else key)
            if piece.dtype != code:
                raise damaged(index.path, "a piece has another dtype than its tensor")
            return _locate(index, piece, info, tiling.pieces[position])

        return StoredTensor(info, tiling, locate)


def _locate(index: Index, piece: BundleEntryProto, info: TensorInfo, box: Box) -> Location:
    shape, dtype = boxes.shape_of(box), info.dtype
    count = math.prod(shape)
    if isinstance(dtype, Opaque) or dtype == STRING:
        decode = variants.digests if isinstance(dtype, Opaque) else _read_strings
        plausible = piece.size >= count
    else:
        decode, plausible = None, piece.size == count * dtype.itemsize
    if not plausible or tuple([dim.size for dim in piece.shape.dim]) != shape:
        raise damaged(index.path, f"{piece.size:,} stored bytes are not {slices.describe(box)}")
    extent = index.extent(piece)
    if decode:
        return Coded(extent, partial(decode, extent, count, ">" if index.big_endian else "<"))
    return extent


def _read_strings(extent: Extent, count: int, byte_order: str) -> Array:
    assert extent.masked_crc is not None
    with open_file(extent.file) as source:
        stored = read_range(source, extent.offset, extent.size)
    try:
        return strings.decode(stored, count, extent.masked_crc, byte_order)
    except ValueError as error:
        raise damaged(extent.file, error) from None
