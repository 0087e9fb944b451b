"""safetensors: a uint64 length, a JSON header of that length, then each tensor's raw bytes.

The header is parsed here because the library does not tell where a tensor's bytes are, and they
go straight from the file into the caller's array. The format has no checksums.
"""

import copy
import json
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from cluster.checkpoint.formats.bundle.tensor_slices import check_shape
from cluster.checkpoint.pieces.data_in import Extent, check_within, damaged, open_file, too_large
from cluster.checkpoint.pieces.tiling import uncut
from cluster.checkpoint.reader import Needs, Reader, StoredTensor, TensorInfo
from cluster.core.dtypes import Opaque, Shape, as_dtype
from cluster.core.errors import DataLossError, UnimplementedError
from cluster.storage.base import Files
from cluster.storage.files import read_file, read_range, storage_for

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
METADATA = "__metadata__"
MAX_JSON_BYTES = 100_000_000  # the format's own limit for a header
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class _Entry(NamedTuple):
    start: int
    stop: int
    dtype: str
    shape: Shape


class _File:
    def __init__(self, path: str, files: Files | None = None) -> None:
        self.path = path
        with open_file(path, files) as source:
            self._size = source.size
            self._version: Hashable = source.version
            head = read_range(source, 0, min(8, source.size))
            if head == b"version ":
                raise DataLossError(f"{path} is a Git LFS pointer: run `git lfs pull` beside it")
            length = int.from_bytes(head, "little")
            if length > source.size - 8:
                raise damaged(path, "it is truncated, or is not a safetensors file")
            if length > MAX_JSON_BYTES:
                raise damaged(path, f"its header claims {length:,} bytes, over {MAX_JSON_BYTES:,}")
            header = _parse_object(read_range(source, 8, length), path)
        self.metadata = header.pop(METADATA, None)
        self._data_start = 8 + length
        self.entries = {name: self._entry(name, fields) for name, fields in header.items()}
        end = 0
        for entry in sorted(self.entries.values()):
            if entry.start != end or entry.stop < entry.start:
                raise damaged(path, f"its tensors leave a gap or overlap at byte {end:,} of data")
            end = entry.stop
        if self._data_start + end < self._size:
            raise damaged(path, "it has bytes after its last tensor")

    def _entry(self, name: str, fields: Any) -> _Entry:
        match fields:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]} if all(
                type(number) is int for number in (*shape, start, stop)
            ):
                return _Entry(start, stop, dtype, tuple(shape))
        raise damaged(self.path, f"the header's entry for tensor {name!r} is malformed")

    def only(self, names: Iterable[str]) -> "_File":
        twin = copy.copy(self)
        twin.entries = {name: self.entries[name] for name in names}
        return twin

    def tensor(self, name: str, files: Files | None) -> StoredTensor:
        if name not in self.entries:
            raise damaged(self.path, "it lacks this tensor, which its index says it holds")
        start, stop, code, shape = self.entries[name]
        if code not in DTYPES:
            raise UnimplementedError(
                f"{self.path} stores it as {code}: convert it to one of {', '.join(DTYPES)}"
            )
        dtype = as_dtype(DTYPES[code])
        assert not isinstance(dtype, Opaque)
        try:
            size = math.prod(check_shape(shape)) * dtype.itemsize
        except ValueError as error:
            raise damaged(self.path, error) from None
        if size != stop - start:
            raise damaged(self.path, f"{stop - start:,} bytes are not {code} of shape {shape}")
        swapped = sys.byteorder == "big"
        offset = self._data_start + start
        extent = Extent(self.path, offset, size, None, swapped, self._version, files)

        def locate(position: int) -> Extent:
            check_within(extent, self._size)
            return extent

        return StoredTensor(TensorInfo(shape, dtype), uncut(shape), locate)


class SafetensorsReader(Reader):
    """Reads one file, or the files that an index names."""

    format = "safetensors"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._way: Files | None = None
        self._files: dict[str, _File] = {}
        self._damage: dict[str, DataLossError] = {}  # or each tensor would parse the header again
        if path.endswith(INDEX_SUFFIX):
            self._homes = _read_weight_map(path)
        else:
            self._files[path] = _File(path)
            self._homes = dict.fromkeys(self._files[path].entries, path)

    def subset(self, needs: Needs) -> Reader:
        twin, by_file = copy.copy(self), defaultdict(list)
        twin._homes, twin._damage, twin._way = {name: self._homes[name] for name in needs}, {}, None
        for name, path in twin._homes.items():
            self.info(name)  # which reads its file's header
            by_file[path].append(name)
        twin._files = {path: self._files[path].only(names) for path, names in by_file.items()}
        return twin

    def through(self, files: Files) -> Reader:
        twin = copy.copy(self)
        twin._way = files
        return twin

    def files(self) -> list[str]:
        return list(dict.fromkeys([self.path, *self._homes.values()]))

    def metadata(self) -> dict[str, str]:
        """The notes in the headers of the files that have been looked into."""
        notes = [file.metadata for file in self._files.values() if isinstance(file.metadata, dict)]
        return {key: text for each in notes for key, text in each.items() if isinstance(text, str)}

    def keys(self) -> list[str]:
        return sorted(self._homes)

    def _find(self, name: str) -> StoredTensor | None:
        if (path := self._homes.get(name)) is None:
            return None
        if path in self._damage:
            raise self._damage[path].with_traceback(None)
        if path not in self._files:
            try:
                self._files[path] = _File(path, self._way)
            except DataLossError as error:
                self._damage[path] = error
                raise
        return self._files[path].tensor(name, self._way)


def find(path: str) -> Reader | None:
    is_there = path.endswith((SUFFIX, INDEX_SUFFIX)) and storage_for(path).is_file(path)
    return SafetensorsReader(path) if is_there else None


def _read_weight_map(path: str) -> dict[str, str]:
    weight_map = _parse_object(read_file(path, MAX_JSON_BYTES), path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise damaged(path, "it has no weight_map")
    for name, file in weight_map.items():
        if not _is_file_name(file):
            raise damaged(path, f"it puts tensor {name!r} in {file!r}, not a file in its directory")
    # Links are not resolved: in Hugging Face's cache only the links have these names.
    directory = os.path.dirname(path)
    return {name: os.path.join(directory, file) for name, file in weight_map.items()}


def _is_file_name(file: object) -> bool:
    if not isinstance(file, str) or re.search("[\0\ud800-\udfff]", file):
        return False
    parts = file.encode().split(b"/")
    return not {b"", b".."} & set(parts) and parts[-1] != b"." and max(map(len, parts)) < 256


def _parse_object(text: bytes, path: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its JSON does not parse ({error})") from None
    except MemoryError:
        raise too_large(f"the JSON of {path}") from None
    if not isinstance(parsed, dict):
        raise damaged(path, "its JSON is not an object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    parsed = dict(pairs)
    if len(parsed) < len(pairs):
        raise ValueError("a key is repeated")
    return parsed
