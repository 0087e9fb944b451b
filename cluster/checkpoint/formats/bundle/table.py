"""LevelDB's sorted table, which holds a bundle's index and the whole of a V1 checkpoint.

table   data blocks, an empty metaindex block, an index block, the footer
block   entries, uint32 restart offsets, uint32 count of those; then, outside the block's size,
        a type byte and the masked CRC of the block and that byte
entry   varints (key bytes shared with the key before, new key bytes, value bytes), the new key
        bytes, the value. An index block maps each data block's last key to its handle
handle  varint offset, varint size
footer  metaindex handle, index handle, zeros up to 40 bytes, the magic number
"""

import bisect
import copy
import functools
import itertools
import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Self

import numpy as np

from cluster.checkpoint.pieces import varint
from cluster.checkpoint.pieces.checksum import crc32c, mask
from cluster.checkpoint.pieces.data_in import open_file, too_large
from cluster.core.dtypes import Array
from cluster.core.errors import DataLossError
from cluster.storage.base import Files, Source
from cluster.storage.files import expect_reads, is_url, read_range

MAX_SNAPPY_RATIO = 32  # Snappy's longest copy makes 64 bytes from 3
MAX_INDEX_BLOCK_BYTES = 256 << 20  # real ones have well under 1 MiB
MAX_TABLE_BYTES = 4 << 30  # of an index that is read whole; 500,000 pieces take 23 MB
MAX_VALUES_BLOCK_BYTES = (2 << 30) + (1 << 20)  # in a V1 file, one proto of at most 2 GiB

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_PLAIN, _SNAPPY = 0, 1
_BLOCK_BYTES = 256 << 10
_RESTART_INTERVAL = 16
_MOST_KEYS, _MOST_SHARED = 4096, 1023  # in a block that we write; keys are compared as a matrix
_MAX_KEY_RATIO = 256  # key bytes per block byte; restarts keep real tables under 16

Handle = tuple[int, int]


def encode(entries: Mapping[bytes, bytes]) -> bytes:
    table = bytearray()

    def append(stored: bytearray) -> bytes:
        handle = varint.encode(len(table)) + varint.encode(len(stored))
        stored.append(_PLAIN)
        table.extend(stored + struct.pack("<I", mask(crc32c(memoryview(stored)))))
        return handle

    keys = sorted(entries)
    index, done = {}, 0
    while done < len(keys):
        block, count = _encode_block(keys[done : done + _MOST_KEYS], entries, _BLOCK_BYTES)
        done += count
        index[keys[done - 1]] = append(block)
    metaindex, blocks = (_encode_block(list(each), each, interval=1)[0] for each in ({}, index))
    handles = append(metaindex) + append(blocks)
    return bytes(table + handles.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC)


def _encode_block(
    keys: list[bytes],
    values: Mapping[bytes, bytes],
    limit: float = math.inf,
    interval: int = _RESTART_INTERVAL,
) -> tuple[bytearray, int]:
    """A block that ends once its keys and values have `limit` bytes, and how many keys it took."""
    held = [values[key] for key in keys]
    key_sizes, sizes = (np.fromiter(map(len, each), np.int64) for each in (keys, held))
    count = min(int(np.cumsum(key_sizes + sizes).searchsorted(limit)) + 1, len(keys))
    shared = _shared_bytes(keys[:count], key_sizes[:count])
    shared[::interval] = 0
    heads = zip(
        shared.tolist(), (key_sizes[:count] - shared).tolist(), sizes.tolist(), strict=False
    )
    parts = [
        _encode_head(head) + key[head[0] :] + value
        for head, key, value in zip(heads, keys, held, strict=False)
    ]
    restarts = list(itertools.accumulate(map(len, parts[:-1]), initial=0))[::interval]
    parts.append(struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts)))
    return bytearray().join(parts), count


def _shared_bytes(keys: list[bytes], sizes: Array) -> Array:
    """How many bytes each key starts with, of the key before it."""
    width = min(int(sizes.max(initial=0)), _MOST_SHARED) + 1
    rows = np.array(keys, f"S{width}").view(np.uint8).reshape(len(keys), width)
    differs = rows[1:] != rows[:-1]
    differs[:, -1] = True
    shared = np.zeros(len(keys), np.int64)
    shared[1:] = np.minimum(differs.argmax(axis=1), np.minimum(sizes[1:], sizes[:-1]))
    return shared


@functools.lru_cache(maxsize=1 << 12)
def _encode_head(sizes: tuple[int, int, int]) -> bytes:
    return b"".join(map(varint.encode, sizes))


def _decode_block(block: bytes) -> dict[bytes, bytes]:
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    if end < 0:
        raise ValueError("a block is shorter than its list of restarts")
    entries: dict[bytes, bytes] = {}
    key, position, key_budget = b"", 0, _MAX_KEY_RATIO * len(block)
    while position < end:
        shared, fresh, size = block[position : position + 3]
        if (shared | fresh | size) < 0x80:
            position += 3
        else:
            shared, position = varint.decode(block, position)
            fresh, position = varint.decode(block, position)
            size, position = varint.decode(block, position)
        value_at = position + fresh
        key_budget -= shared
        if shared > len(key) or value_at + size > end or key_budget < 0:
            raise ValueError("an entry does not fit its block")
        last_key, key = key, key[:shared] + block[position:value_at]
        if key <= last_key and entries:
            raise ValueError("keys are out of order")
        position = value_at + size
        entries[key] = block[value_at:position]
    return entries


def _decode_handle(data: bytes, position: int = 0) -> tuple[Handle, int]:
    offset, position = varint.decode(data, position)
    size, position = varint.decode(data, position)
    return (offset, size), position


class Table:
    """A table in a file. Blocks are read and checked when they are needed."""

    def __init__(
        self, path: str, max_block_bytes: int = MAX_INDEX_BLOCK_BYTES, source: Source | None = None
    ) -> None:
        """With a `source`, the file is not opened."""
        self.path, self._max_block_bytes, self._source = path, max_block_bytes, source
        self._files: Files | None = None
        self._recent: tuple[Handle, dict[bytes, bytes]] | None = None
        with self._opened() as source:
            self.size = source.size
            self._read_index(source)

    def _read_index(self, source: Source) -> None:
        if self.size < _FOOTER_BYTES:
            raise ValueError(f"it has only {self.size} bytes")
        footer = read_range(source, self.size - _FOOTER_BYTES, _FOOTER_BYTES)
        if not footer.endswith(_MAGIC):
            raise ValueError("it is truncated, or is not a checkpoint")
        metaindex, position = _decode_handle(footer)
        index, position = _decode_handle(footer, position)
        if any(footer[position : -len(_MAGIC)]):
            raise ValueError("its footer has stray bytes")
        self._read_block(source, metaindex, MAX_INDEX_BLOCK_BYTES)
        blocks = self._read_block(source, index, MAX_INDEX_BLOCK_BYTES)
        self._last_keys = list(blocks)
        self._handles = [_decode_handle(value)[0] for value in blocks.values()]
        end = 0
        for offset, size in self._handles:
            if offset < end:
                raise ValueError(f"two blocks overlap at byte {offset:,}")
            end = offset + size + _TRAILER_BYTES

    def through(self, files: Files | None) -> Self:
        twin = copy.copy(self)
        twin._files, twin._recent = files, None
        return twin

    def get(self, key: bytes) -> bytes | None:
        position = bisect.bisect_left(self._last_keys, key)
        if position == len(self._handles):
            return None
        handle, recent = self._handles[position], self._recent
        if recent is None or recent[0] != handle:
            with self._opened() as source:
                recent = handle, self._read_block(source, handle, self._max_block_bytes)
            self._recent = recent if handle[1] <= 4 * _BLOCK_BYTES else None
        return recent[1].get(key)

    @contextmanager
    def _opened(self) -> Iterator[Source]:
        file = nullcontext(self._source) if self._source else open_file(self.path, self._files)
        with file as source, _checked(self.path):
            yield source

    def _read_block(self, source: Source, handle: Handle, limit: int) -> dict[bytes, bytes]:
        offset, size = handle
        if offset + size + _TRAILER_BYTES > self.size - _FOOTER_BYTES:
            raise ValueError(f"the block at byte {offset:,} runs past the end")
        if size > limit:
            raise ValueError(f"the block at byte {offset:,} claims {size:,} bytes, over {limit:,}")
        stored = read_range(source, offset, size + _TRAILER_BYTES)
        if mask(crc32c(memoryview(stored)[:-4])) != int.from_bytes(stored[-4:], "little"):
            raise ValueError(f"the block at byte {offset:,} fails its checksum")
        if stored[size] not in (_PLAIN, _SNAPPY):
            raise ValueError(f"the block at byte {offset:,} has unknown type {stored[size]}")
        block = stored[:size]
        return _decode_block(_decompress(block, limit) if stored[size] == _SNAPPY else block)


class LoadedTable(Table):
    """A table read whole through one open file, so that it may be replaced meanwhile."""

    def _read_index(self, source: Source) -> None:
        super()._read_index(source)
        if is_url(self.path):
            expect_reads(source, 0, self.size)
        self.entries: dict[bytes, bytes] = {}
        for handle in self._handles:
            block = self._read_block(source, handle, self._max_block_bytes)
            if block and self.entries and next(iter(block)) <= next(reversed(self.entries)):
                raise ValueError("keys are out of order")
            self.entries.update(block)


def _decompress(block: bytes, limit: int) -> bytes:
    import cramjam

    if varint.decode(block, 0)[0] > min(MAX_SNAPPY_RATIO * len(block), limit):
        raise ValueError("a compressed block claims an impossible size")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(f"a block does not decompress: {error}") from None


@contextmanager
def _checked(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DataLossError(f"{path} is damaged: {error}. Use another copy") from None
    except MemoryError:
        raise too_large(f"a block of {path}") from None
