"""The two kinds of file that torch.save writes.

zip      uncompressed: FOLDER/data.pkl, a FOLDER/data/KEY for each storage, and FOLDER/byteorder.
         Each has a CRC32, unless all are 0, as `set_crc32_options(False)` leaves them
legacy   before PyTorch 1.6. Five pickles: a magic number, a version, facts about the machine, the
         object, and the storages' keys. Then the storages in that order, little-endian
"""

import os
import struct
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cluster.checkpoint.formats.torch import pickles, trees
from cluster.checkpoint.formats.torch.ranges import Buffered, Range, merged
from cluster.checkpoint.formats.torch.records import (
    COUNT,
    ZIP_MAGIC,
    LegacyRecord,
    Record,
    ZipRecord,
)
from cluster.checkpoint.pieces.checksum import ZIP_CRC32, crc32
from cluster.checkpoint.pieces.data_in import (
    Extent,
    bad_checksum,
    blame,
    damaged,
    open_file,
    too_large,
)
from cluster.core.errors import DataLossError, Error, ResourceExhaustedError

MAX_PICKLE_BYTES = 256 << 20
MAX_OPCODES = 10_000_000  # a tensor takes about 30
MAX_DIRECTORY_BYTES = 64 << 20  # a storage takes about 70
_END_BYTES = 256 << 10  # at each end of a file, which mostly hold its pickle and its directory
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_PICKLES = 5
_HEAD_BYTES = 64
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class Saved(NamedTuple):
    """What one call of torch.save wrote."""

    tree: trees.Tree
    has_checksums: bool


def read_file(path: str) -> Saved | None:
    """None if the file does not start as torch.save's do."""
    with open_file(path) as source:
        whole = Extent(path, 0, source.size, None, version=source.version)
        file = Buffered(path, source, merged(ends(whole, _END_BYTES)))
        return read(whole, file) if _is_saved(whole, file) else None


def ends(extent: Extent, size: int) -> list[Range]:
    start, stop = extent.offset, extent.offset + extent.size
    return [(start, min(start + size, stop)), (max(stop - size, start), stop)]


def read(extent: Extent, file: Buffered) -> Saved:
    """What torch.save wrote at `extent`."""
    file.check_within(extent.offset + extent.size)
    with parsing(extent.file, MAX_OPCODES):
        return (_read_legacy if _is_legacy(_head(extent, file)) else _read_zip)(extent, file)


def not_saved(path: str) -> DataLossError:
    """The error for a file that `read_file` does not take."""
    with open_file(path) as source:
        head = Buffered(path, source, []).read(0, min(source.size, _HEAD_BYTES))
    if head.startswith(b"version "):
        return DataLossError(f"{path} is a Git LFS pointer: run `git lfs pull` beside it")
    message = (
        f"{path} does not start as torch.save's files do: it is damaged, or is in another format. "
        "If torch.load reads it, save it again with torch.save"
    )
    return blame(DataLossError(message), path)


@contextmanager
def parsing(path: str, max_opcodes: int) -> Iterator[None]:
    """Gives the parsers' errors the file's name."""
    try:
        yield
    except ValueError as error:
        raise damaged(path, error) from None
    except pickles.TooLongError:
        raise _past_limit(path, "pickle", f"{max_opcodes:,} opcodes") from None
    except MemoryError:
        raise too_large(f"the pickle of {path}") from None


def _past_limit(path: str, part: str, limit: str) -> Error:
    return ResourceExhaustedError(
        f"the {part} of {path} is over the limit of {limit}: check that it is the right file, "
        "and save long lists and NumPy arrays as tensors"
    )


def _head(extent: Extent, file: Buffered) -> bytes:
    return file.read(extent.offset, min(extent.size, _HEAD_BYTES))


def _is_saved(extent: Extent, file: Buffered) -> bool:
    head = _head(extent, file)
    return head.startswith(ZIP_MAGIC) or _is_legacy(head)


def _is_legacy(head: bytes) -> bool:
    try:
        return bool(pickles.parse(head, _HEAD_BYTES).root == _LEGACY_MAGIC)
    except (ValueError, pickles.TooLongError):
        return False


class _Window:
    """An extent, as the file object that `zipfile` reads a directory from."""

    def __init__(self, extent: Extent, file: Buffered) -> None:
        self._extent, self._file, self._at = extent, file, 0

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        offset += (0, self._at, self._extent.size)[whence]
        if not 0 <= offset <= self._extent.size:
            raise OSError("an offset is outside the zip")
        self._at = offset
        return offset

    def read(self, size: int = -1, /) -> bytes:
        left = self._extent.size - self._at
        size = left if size < 0 else min(size, left)
        if size > MAX_DIRECTORY_BYTES:
            raise _past_limit(self._extent.file, "zip directory", f"{MAX_DIRECTORY_BYTES:,} bytes")
        self._at += size
        return self._file.read(self._extent.offset + self._at - size, size)


def _read_zip(extent: Extent, file: Buffered) -> Saved:
    try:
        with zipfile.ZipFile(_Window(extent, file)) as archive:
            entries, end = archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error):
        at = f" at byte {extent.offset:,}" if extent.offset else ""
        raise ValueError(f"the zip{at} is truncated, or its directory is unreadable") from None
    has_checksums = any(entry.CRC for entry in entries)
    records: dict[str, ZipRecord | Error] = {}
    for entry in sorted(entries, key=lambda entry: -entry.header_offset):
        if not 0 <= entry.header_offset < end:
            raise ValueError(f"its zip puts {entry.filename!r} where it cannot be")
        name = entry.filename.partition("/")[2]
        records[name] = _zip_record(extent, entry, end, has_checksums)
        end = entry.header_offset
    if "data.pkl" not in records:
        raise ValueError("it is a zip with no data.pkl, unlike those of torch.save")
    order = _content(records["byteorder"], file) if "byteorder" in records else b"little"
    if order not in (b"little", b"big"):
        raise ValueError("its byte order is neither little nor big")
    data = _content(records["data.pkl"], file)
    swapped = order.decode() != sys.byteorder
    storages: dict[str, Record | Error] = {
        name.removeprefix("data/"): _swapped(record) if swapped else record
        for name, record in records.items()
        if name.startswith("data/")
    }
    root = pickles.parse(data, MAX_OPCODES).root
    return Saved(trees.tree_of(root, len(data), extent.file, storages), has_checksums)


def _zip_record(
    archive: Extent, entry: zipfile.ZipInfo, end: int, has_checksums: bool
) -> ZipRecord | Error:
    if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & _ENCRYPTED:
        cure = "load it and save it again with PyTorch, which does not compress"
        return trees.unread(archive.file, "a compressed record", cure)
    extent = archive._replace(
        offset=archive.offset + entry.header_offset,
        size=entry.file_size,
        masked_crc=entry.CRC if has_checksums else None,
        crc_kind=ZIP_CRC32,
    )
    name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")
    if entry.header_offset + entry.file_size > end:
        return damaged(archive.file, f"its zip has no room for {entry.filename!r}")
    return ZipRecord(extent, name, archive.offset + end)


def _swapped(record: ZipRecord | Error) -> ZipRecord | Error:
    if isinstance(record, Error):
        return record
    return ZipRecord(record.extent._replace(swapped=True), record.name, record.end)


def _content(record: ZipRecord | Error, file: Buffered) -> bytes:
    if isinstance(record, Error):
        raise record
    extent = record.locate(file)
    if extent.size > MAX_PICKLE_BYTES:
        raise _past_limit(extent.file, "pickle", f"{MAX_PICKLE_BYTES:,} bytes")
    data = file.read(extent.offset, extent.size)
    if extent.masked_crc not in (None, crc32(data)):
        raise bad_checksum(extent)
    return data


def _read_legacy(extent: Extent, file: Buffered) -> Saved:
    *_, main, keys = _legacy_pickles(extent, file)
    listed: dict[str, trees.StorageId] = {}
    for reference in main.persistent:
        if pickles.kind_of(reference) == "torch.Storage":
            storage = trees.storage_id(reference)
            listed.setdefault(storage.key, storage)
    if not isinstance(keys.root, list):
        raise ValueError("it has no list of storages")
    records: dict[str, Record | Error] = {}
    offset, swapped = extent.offset + keys.end, sys.byteorder == "big"
    for key in keys.root:
        if not isinstance(key, str) or key not in listed or key in records:
            raise ValueError("its list of storages does not match its pickle")
        _, dtype, count, _ = listed[key]
        place = extent._replace(offset=offset, size=count * dtype.itemsize, swapped=swapped)
        records[key] = LegacyRecord(place, count)
        offset += COUNT.size + place.size
    if offset > extent.offset + extent.size:
        raise ValueError(f"it is truncated to {file.size:,} bytes, and needs {offset:,}")
    return Saved(trees.tree_of(main.root, main.end, extent.file, records), False)


def _legacy_pickles(extent: Extent, file: Buffered) -> list[pickles.Parsed]:
    """Nothing says how long they are, so this reads more of the file until they end."""
    size, parsed = _END_BYTES, list[pickles.Parsed]()
    while True:
        data = file.read(extent.offset, min(size, extent.size))
        try:
            while len(parsed) < _LEGACY_PICKLES:
                parsed.append(pickles.parse(data, MAX_OPCODES, parsed[-1].end if parsed else 0))
        except pickles.TruncatedError:
            if size >= extent.size:
                raise
            if size >= MAX_PICKLE_BYTES:
                raise _past_limit(extent.file, "pickle", f"{MAX_PICKLE_BYTES:,} bytes") from None
            size *= 4
        else:
            return parsed
