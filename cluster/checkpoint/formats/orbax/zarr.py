"""A Zarr array as Orbax writes it: a JSON description, and a regular grid of chunks.

A chunk is the row-major bytes of the full chunk shape, even at the array's edge, and may be
compressed with Zstandard. Its key is its place in the grid: `1.0` in Zarr 2, `c/1/0` in Zarr 3.
In Zarr 3 it may be a shard of inner chunks:

    each inner chunk | for each, its offset and size as uint64 | the CRC32C of those
"""

import itertools
import math
import struct
import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cramjam
import numpy as np

from cluster.checkpoint.formats.bundle.tensor_slices import check_shape
from cluster.checkpoint.pieces.checksum import crc32c
from cluster.checkpoint.pieces.data_in import swap_bytes
from cluster.checkpoint.pieces.tiling import Tiling
from cluster.core import boxes, dtypes
from cluster.core.dtypes import STRING, Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.core.limits import check_fits

MAX_CHUNKS = 1 << 20  # of one array; Orbax writes about one for each device
_BEST_RATIO = 1 << 15  # of Zstandard: a block of 128 KiB takes at least 4 bytes
_INDEX_ENTRY = struct.Struct("<QQ")
_LEFT_OUT = (2**64 - 1, 2**64 - 1)
_INDEX_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_ZEROS = (0, [0, 0])  # as fill values, with 0.0 and False


class UnsupportedError(Exception):
    """Valid Zarr, perhaps, but nothing that Orbax writes. Damage is a ValueError."""


@dataclass(frozen=True, slots=True)
class Zarr:
    shape: Shape
    dtype: np.dtype[Any]
    chunk_shape: Shape
    inner_shape: Shape | None  # None if a chunk is no shard
    is_compressed: bool
    is_swapped: bool
    fills_with_zeros: bool
    key_start: tuple[str, ...]
    separator: str

    def __post_init__(self) -> None:
        for part in (self.chunk_shape, self.inner_shape or self.chunk_shape):
            if len(part) != len(self.shape) or 0 in part:
                raise ValueError(f"the shape {self.shape} cannot be cut in chunks of {part}")
        inner = self.inner_shape
        if inner is not None and (
            len(inner) != len(self.shape) or any(map(int.__mod__, self.chunk_shape, inner))
        ):
            raise ValueError(f"the shape {self.chunk_shape} is no multiple of {inner}")
        if (count := self.count * self._inner_count) > MAX_CHUNKS:
            raise ValueError(f"it claims {count:,} chunks, and the limit is {MAX_CHUNKS:,}")

    @property
    def count(self) -> int:
        return _count(self.shape, self.chunk_shape)

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    @property
    def tiling(self) -> Tiling:
        return _grid(self.shape, self.chunk_shape)

    @property
    def _inner_count(self) -> int:
        return _count(self.chunk_shape, self.inner_shape or self.chunk_shape)

    def key(self, position: int) -> str:
        starts = (start for start, _ in self.tiling.pieces[position])
        place = (str(start // size) for start, size in zip(starts, self.chunk_shape, strict=True))
        return self.separator.join((*self.key_start, *place)) or "0"

    def is_raw(self, position: int) -> bool:
        """Whether the chunk is stored as just the row-major bytes of its piece."""
        is_whole = boxes.shape_of(self.tiling.pieces[position]) == self.chunk_shape
        return is_whole and not self.is_compressed and self.inner_shape is None

    def check_size(self, size: int, may_lack: bool) -> None:
        """Refuses a stored size that cannot be a chunk's, so that a false shape costs no memory."""
        needed = self.chunk_bytes
        if self.inner_shape is not None:
            if may_lack:
                return
            size -= self._inner_count * _INDEX_ENTRY.size + 4
        if size * _BEST_RATIO < needed if self.is_compressed else size != needed:
            raise ValueError(f"it has {max(size, 0):,} bytes for {needed:,} bytes of values")

    def decode(self, position: int, stored: memoryview, may_lack: bool) -> Array:
        """The piece's values, flat. With `may_lack`, an inner chunk that is not there is zeros."""
        self.check_size(len(stored), may_lack)
        if self.inner_shape is None:
            values = self._decode_plain(stored, self.chunk_shape)
        else:
            values = self._decode_shard(stored, self.inner_shape, may_lack)
        piece = boxes.whole(boxes.shape_of(self.tiling.pieces[position]))
        return values[boxes.index(piece)].reshape(-1)

    def _decode_shard(self, stored: memoryview, shape: Shape, may_lack: bool) -> Array:
        end = len(stored) - self._inner_count * _INDEX_ENTRY.size - 4
        if end < 0 or crc32c(stored[end:-4]) != int.from_bytes(stored[-4:], "little"):
            raise ValueError("its index fails its checksum")
        places = list(_INDEX_ENTRY.iter_unpack(stored[end:-4]))
        if any(sum(each) > end and not (may_lack and each == _LEFT_OUT) for each in places):
            raise ValueError("it lacks a part of its values")
        parts = [None if (at, n) == _LEFT_OUT else stored[at : at + n] for at, n in places]
        if len(parts) == 1 and parts[0] is not None:
            return self._decode_plain(parts[0], shape)
        check_fits(self.chunk_bytes)
        values = np.zeros(self.chunk_shape, self.dtype)
        for box, part in zip(_grid(self.chunk_shape, shape).pieces, parts, strict=True):
            if part is not None:
                values[boxes.index(box)] = self._decode_plain(part, shape)
        return values

    def _decode_plain(self, stored: memoryview, shape: Shape) -> Array:
        needed, found = math.prod(shape) * self.dtype.itemsize, len(stored)
        content = np.frombuffer(stored, np.uint8)
        if self.is_compressed:
            check_fits(needed)
            content = np.empty(needed, np.uint8)
            try:
                found = cramjam.zstd.decompress_into(stored, content.data)
            except cramjam.DecompressionError as error:
                raise ValueError(f"it does not decompress to {needed:,} bytes ({error})") from None
        if found != needed:
            raise ValueError(f"it has {found:,} bytes of values, and needs {needed:,}")
        values = content.view(self.dtype)
        if self.is_swapped:
            swap_bytes(values := values.copy())
        return values.reshape(shape)


def parse_zarr(document: Any) -> Zarr:
    match document:
        case {"zarr_format": 2}:
            return _parse_2(document)
        case {"zarr_format": 3}:
            return _parse_3(document)
    raise ValueError("it describes no Zarr array")


def _parse_2(document: dict[str, Any]) -> Zarr:
    match document:
        case {"dtype": str(dtype), "order": "C" | "F", "compressor": None | {"id": str()}}:
            pass
        case _:
            raise ValueError("its dtype, order or compressor is malformed")
    if (separator := document.get("dimension_separator", ".")) not in (".", "/"):
        raise ValueError("its dimension_separator is malformed")
    if document["order"] != "C" or document.get("filters"):
        raise UnsupportedError("filters or column-major order")
    compressors = [document["compressor"]["id"]] if document["compressor"] else []
    return Zarr(
        _shape(document.get("shape")),
        _dtype(dtype.lstrip("<>|")),
        _shape(document.get("chunks")),
        None,
        _is_compressed(compressors),
        dtype.startswith(">") != (sys.byteorder == "big"),
        # With a fill value of null, TensorStore leaves no chunk out.
        document.get("fill_value") in _ZEROS,
        (),
        separator,
    )


def _parse_3(document: dict[str, Any]) -> Zarr:
    grid_kind, grid = _named(document.get("chunk_grid"))
    encoding, keys = _named(document.get("chunk_key_encoding"))
    codecs, inner = _codecs(document.get("codecs")), None
    if len(codecs) == 1 and codecs[0][0] == "sharding_indexed":
        shard = codecs[0][1]
        codecs, inner = _codecs(shard.get("codecs")), _shape(shard.get("chunk_shape"))
        if (shard.get("index_codecs"), shard.get("index_location", "end")) != (
            _INDEX_CODECS,
            "end",
        ):
            raise UnsupportedError("another index of shards")
    (layout, options), separator = codecs[0], keys.get("separator", "/")
    endian, dtype = options.get("endian", "little"), document.get("data_type")
    if endian not in ("little", "big") or separator not in (".", "/") or type(dtype) is not str:
        raise ValueError("its data_type, endian or separator is malformed")
    if (grid_kind, encoding, layout) != ("regular", "default", "bytes"):
        raise UnsupportedError(f"the grid {grid_kind!a}, keys {encoding!a} and codec {layout!a}")
    if document.get("storage_transformers"):
        raise UnsupportedError("storage transformers")
    return Zarr(
        _shape(document.get("shape")),
        _dtype(dtype),
        _shape(grid.get("chunk_shape")),
        inner,
        _is_compressed([name for name, _ in codecs[1:]]),
        endian != sys.byteorder,
        document.get("fill_value") in _ZEROS,
        ("c",),
        separator,
    )


def _named(value: Any) -> tuple[str, dict[str, Any]]:
    match value:
        case {"name": str(name)} if isinstance(options := value.get("configuration", {}), dict):
            return name, options
    raise ValueError("its grid, its keys or a codec is malformed")


def _codecs(value: Any) -> list[tuple[str, dict[str, Any]]]:
    if not (value and isinstance(value, list)):
        raise ValueError("it has no codecs")
    return list(map(_named, value))


def _is_compressed(compressors: list[str]) -> bool:
    if compressors not in ([], ["zstd"]):
        raise UnsupportedError(f"the codecs {compressors!a}")
    return bool(compressors)


def _shape(value: Any) -> Shape:
    if not (isinstance(value, list) and all(type(size) is int for size in value)):
        raise ValueError("a shape is malformed")
    return check_shape(tuple(value))


def _dtype(name: str) -> np.dtype[Any]:
    try:
        if name.isidentifier() and (dtype := dtypes.as_array_dtype(name)) != STRING:
            return dtype
    except InvalidArgumentError:
        pass
    raise UnsupportedError(f"the dtype {name[:40]!a}")


def _count(shape: Shape, chunk_shape: Shape) -> int:
    return math.prod(-(-size // step) for size, step in zip(shape, chunk_shape, strict=True))


@lru_cache(maxsize=256)  # arrays that share a tiling share a restore's plan
def _grid(shape: Shape, chunk_shape: Shape) -> Tiling:
    if 0 in shape:
        return Tiling([])
    cuts = (
        [(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, chunk_shape, strict=True)
    )
    return Tiling(list(itertools.product(*cuts)))
