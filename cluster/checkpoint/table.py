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
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from cluster.checkpoint import varint
from cluster.checkpoint.checksum import crc32c, mask
from cluster.checkpoint.data_in import open_file
from cluster.checkpoint.storage import Source, read_range
from cluster.core.errors import DataLossError

MAX_SNAPPY_RATIO = 32  # Snappy's longest copy makes 64 bytes from 3

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_PLAIN, _SNAPPY = 0, 1
_BLOCK_BYTES = 256 << 10
_RESTART_INTERVAL = 16
_MAX_KEY_RATIO = 256  # key bytes per block byte; restarts keep real tables under 16

Handle = tuple[int, int]


def encode(entries: Mapping[bytes, bytes]) -> bytes:
    table = bytearray()

    def append(block: _BlockBuilder) -> bytes:
        stored = block.finish()
        handle = varint.encode(len(table)) + varint.encode(len(stored))
        stored.append(_PLAIN)
        table.extend(stored + struct.pack("<I", mask(crc32c(memoryview(stored)))))
        return handle

    index, block = _BlockBuilder(restart_interval=1), _BlockBuilder()
    keys = sorted(entries)
    for key in keys:
        if block.add(key, entries[key]) >= _BLOCK_BYTES or key is keys[-1]:
            index.add(key, append(block))
            block = _BlockBuilder()
    handles = append(_BlockBuilder()) + append(index)
    return bytes(table + handles.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC)


class _BlockBuilder:
    def __init__(self, restart_interval: int = _RESTART_INTERVAL) -> None:
        self._restart_interval = restart_interval
        self._bytes = bytearray()
        self._restarts: list[int] = []
        self._count = 0
        self._last_key = b""

    def add(self, key: bytes, value: bytes) -> int:
        """Returns the block's size so far."""
        block, shared = self._bytes, 0
        if self._count % self._restart_interval:
            # The highest bit in which the keys differ, found without a loop over their bytes.
            length = min(len(key), len(self._last_key))
            difference = int.from_bytes(key[:length]) ^ int.from_bytes(self._last_key[:length])
            shared = length - (difference.bit_length() + 7) // 8
        else:
            self._restarts.append(len(block))
        sizes = (shared, len(key) - shared, len(value))
        block.extend(sizes if max(sizes) < 0x80 else b"".join(map(varint.encode, sizes)))
        block += key[shared:]
        block += value
        self._count += 1
        self._last_key = key
        return len(block)

    def finish(self) -> bytearray:
        restarts = self._restarts or [0]
        return self._bytes + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))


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

    def __init__(self, path: str) -> None:
        self.path = path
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
        self._read_block(source, metaindex)
        blocks = self._read_block(source, index)
        self._last_keys = list(blocks)
        self._handles = [_decode_handle(value)[0] for value in blocks.values()]
        end = 0
        for offset, size in self._handles:
            if offset < end:
                raise ValueError(f"two blocks overlap at byte {offset:,}")
            end = offset + size + _TRAILER_BYTES

    def get(self, key: bytes) -> bytes | None:
        position = bisect.bisect_left(self._last_keys, key)
        if position == len(self._handles):
            return None
        handle, recent = self._handles[position], self._recent
        if recent is None or recent[0] != handle:
            with self._opened() as source:
                recent = handle, self._read_block(source, handle)
            self._recent = recent if handle[1] <= 4 * _BLOCK_BYTES else None
        return recent[1].get(key)

    @contextmanager
    def _opened(self) -> Iterator[Source]:
        with open_file(self.path) as source, _checked(self.path):
            yield source

    def _read_block(self, source: Source, handle: Handle) -> dict[bytes, bytes]:
        offset, size = handle
        if offset + size + _TRAILER_BYTES > self.size - _FOOTER_BYTES:
            raise ValueError(f"the block at byte {offset:,} runs past the end")
        stored = read_range(source, offset, size + _TRAILER_BYTES)
        if mask(crc32c(memoryview(stored)[:-4])) != int.from_bytes(stored[-4:], "little"):
            raise ValueError(f"the block at byte {offset:,} fails its checksum")
        if stored[size] not in (_PLAIN, _SNAPPY):
            raise ValueError(f"the block at byte {offset:,} has unknown type {stored[size]}")
        block = stored[:size]
        return _decode_block(_decompress(block) if stored[size] == _SNAPPY else block)


class LoadedTable(Table):
    """A table read whole through one open file, so that it may be replaced meanwhile."""

    def _read_index(self, source: Source) -> None:
        super()._read_index(source)
        self.entries: dict[bytes, bytes] = {}
        for handle in self._handles:
            block = self._read_block(source, handle)
            if block and self.entries and next(iter(block)) <= next(reversed(self.entries)):
                raise ValueError("keys are out of order")
            self.entries.update(block)


def _decompress(block: bytes) -> bytes:
    import cramjam

    if varint.decode(block, 0)[0] > MAX_SNAPPY_RATIO * len(block):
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
