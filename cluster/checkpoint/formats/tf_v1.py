"""TensorFlow's V1 checkpoints: tables that hold the values themselves, as protos."""

import copy
import fnmatch
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from cluster.checkpoint.formats.bundle import tensor_slices
from cluster.checkpoint.formats.bundle.table import MAX_SNAPPY_RATIO, MAX_VALUES_BLOCK_BYTES, Table
from cluster.checkpoint.pieces.data_in import Coded, Location, damaged
from cluster.checkpoint.pieces.tiling import Tiling
from cluster.checkpoint.reader import Needs, Reader, StoredTensor, TensorInfo
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, from_code, name_of
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.core.protos.saved_tensor_slice_pb2 import (
    RawSavedTensorSlices,
    SavedSliceMeta,
    SavedTensorSlices,
)
from cluster.storage.base import Files
from cluster.storage.files import storage_for

# The field that holds a dtype's values, and the type of its numbers (None for raw bytes).
_FIELDS: dict[str, tuple[str, Any]] = {
    "float32": ("float_val", None),
    "float64": ("double_val", None),
    "complex64": ("scomplex_val", None),
    "complex128": ("dcomplex_val", None),
    "float16": ("half_val", np.int32),
    "bfloat16": ("half_val", np.int32),
    "int64": ("int64_val", np.int64),
    "uint32": ("uint32_val", np.uint32),
    "uint64": ("uint64_val", np.uint64),
    "bool": ("bool_val", np.bool_),
    "string": ("string_val", object),
    **dict.fromkeys(["int8", "uint8", "int16", "uint16", "int32"], ("int_val", np.int32)),
}
_V1_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})", re.DOTALL)


class _Piece(NamedTuple):
    table: Table
    extents: tensor_slices.Extents
    box: Box


class V1Reader(Reader):
    format = "V1"

    def __init__(self, path: str, files: Sequence[str]) -> None:
        super().__init__(path)
        self._files = list(files)
        self._listed: dict[str, list[tuple[Table, SavedSliceMeta]]] = {}
        for table in (Table(file, MAX_VALUES_BLOCK_BYTES) for file in files):
            try:
                header = SavedTensorSlices.FromString(table.get(b"") or b"")
            except DecodeError:
                header = SavedTensorSlices()
            if not header.HasField("meta"):
                raise damaged(table.path, "it has no V1 checkpoint's list of tensors")
            for tensor in header.meta.tensor:
                self._listed.setdefault(tensor.name, []).append((table, tensor))

    def subset(self, needs: Needs) -> Reader:
        twin = copy.copy(self)
        twin._listed = {name: self._listed[name] for name in needs}
        return twin.through(None)

    def through(self, files: Files | None) -> Reader:
        twin, reached = copy.copy(self), cache(lambda table: table.through(files))
        twin._listed = {
            name: [(reached(table), meta) for table, meta in homes]
            for name, homes in self._listed.items()
        }
        return twin

    def files(self) -> list[str]:
        return list(self._files)

    def keys(self) -> list[str]:
        return sorted(self._listed)

    def _find(self, name: str) -> StoredTensor | None:
        if name not in self._listed:
            return None
        first = self._listed[name][0][1]
        pieces: list[_Piece] = []
        for table, tensor in self._listed[name]:
            if (tensor.shape, tensor.type) != (first.shape, first.type):
                raise damaged(table.path, "another file gives the tensor another shape or dtype")
            try:
                shape = tensor_slices.decode_shape(tensor.shape)
                pieces += [
                    _Piece(table, *tensor_slices.decode_slice(s, shape)) for s in tensor.slice
                ]
            except ValueError as error:
                raise damaged(table.path, error) from None
        dtype = from_code(first.type)
        claimed: Counter[Table] = Counter()
        for piece in pieces:
            claimed[piece.table] += boxes.size_of(piece.box)

        def locate(position: int) -> Location:
            table, extents, box = pieces[position]
            if name_of(dtype) not in _FIELDS:
                raise UnimplementedError(f"{table.path} is a V1 file, which holds no {dtype}")
            if claimed[table] > table.size * MAX_SNAPPY_RATIO:
                raise damaged(table.path, f"it is too short for {claimed[table]:,} values")
            key = tensor_slices.piece_key(name.encode(), extents)
            return Coded(None, partial(_read, table, key, dtype, boxes.size_of(box)))

        tiling = Tiling([piece.box for piece in pieces])
        return StoredTensor(TensorInfo(shape, dtype), tiling, locate)


def _read(table: Table, key: bytes, dtype: Any, count: int) -> Array:
    encoded = table.get(key)
    if encoded is None:
        raise damaged(table.path, "it lists a piece that it does not hold")
    field, number = _FIELDS[name_of(dtype)]
    try:
        stored = getattr(RawSavedTensorSlices.FromString(encoded).data.data, field)
        if number is None:
            values = np.frombuffer(b"".join(stored), dtype.newbyteorder("<"))
        else:
            values = np.fromiter(stored, number, len(stored))
    except (DecodeError, ValueError):
        raise damaged(table.path, "a piece does not parse") from None
    if len(values) != count:
        raise damaged(table.path, f"a piece has {len(values):,} values, not {count:,}")
    if field == "half_val":
        values = values.astype(np.uint16).view(dtype)
    return values.astype(dtype, copy=False)


def find(path: str) -> Reader | None:
    """The V1 file at `path`, or the shards that it matches. Any file that is there is tried."""
    files = [path] if storage_for(path).is_file(path) else _match_v1_shards(path)
    return V1Reader(path, files) if files else None


def _match_v1_shards(path: str) -> list[str]:
    """Only `?` and `*` are wildcards, only in the last component, and only for V1 shards."""
    directory, pattern = os.path.split(path)
    storage = storage_for(path)
    if not {"?", "*"} & set(pattern) or not storage.is_directory(directory):
        return []
    names = fnmatch.filter(storage.names_in(directory), pattern.replace("[", "[[]"))
    shards = [match for name in names if (match := _V1_SHARD.fullmatch(name))]
    saves = {(match[1], int(match[2])) for match in shards}
    if not saves:
        return []
    if len(saves) > 1:
        raise InvalidArgumentError(
            f"{path} matches the files of {len(saves)} checkpoints: narrow it to one"
        )
    ((stem, count),) = saves
    files = [os.path.join(directory, f"{stem}-{n:05d}-of-{count:05d}") for n in range(count)]
    return files  # all of them, so that a missing shard is an error and not fewer tensors
