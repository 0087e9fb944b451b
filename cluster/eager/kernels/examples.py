"""Parses serialized tf.train.Example records into tensors."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from cluster.core.dtypes import Array, Shape, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager.table import Namespace, kernel

_Dtypes = tuple[np.dtype[Any], ...]
_Record = dict[bytes, Any]
_LISTS = {"string": "Strings", "float32": "Floats", "int64": "Ints"}
# Each message's fields, numbered from 1. A star marks a repeated one.
_MESSAGES = {
    "Strings": ["*value:bytes"],
    "Floats": ["*value:float"],
    "Ints": ["*value:int64"],
    "Feature": [f"{dtype}:{message}" for dtype, message in _LISTS.items()],
    "Entry": ["key:bytes", "feature:Feature"],
    "Features": ["*entries:Entry"],
    "Example": ["features:Features"],
}


@cache
def _example_class() -> Any:
    file: Any = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, text in enumerate(fields, 1):
            field, kind = text.lstrip("*").split(":")
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if text[0] == "*" else "LABEL_OPTIONAL"
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _record(serialized: bytes) -> _Record:
    try:
        example = _example_class().FromString(serialized)
    except DecodeError:
        raise InvalidArgumentError(f"{serialized[:40]!r} is not a serialized Example") from None
    return {entry.key: entry.feature for entry in example.features.entries}


def _column(records: list[_Record], key: bytes, dtype: np.dtype[Any]) -> list[list[Any] | None]:
    """Each record's values, or None where it lacks the feature."""
    column: list[list[Any] | None] = []
    for record in records:
        lists = record[key].ListFields() if key in record else []
        if any(field.name != name_of(dtype) for field, _ in lists):
            raise InvalidArgumentError(
                f"feature {key!r} holds {lists[-1][0].name}, not {name_of(dtype)}"
            )
        column.append(list(lists[0][1].value) if lists else None)
    return column


def _dense(records: list[_Record], key: bytes, default: Array, shape: Shape) -> Array:
    column = _column(records, key, default.dtype)
    if shape and shape[0] == -1:
        stride, rows = max(math.prod(shape[1:]), 1), [values or [] for values in column]
        if default.size != 1 or any(len(row) % stride for row in rows):
            raise InvalidArgumentError(
                f"feature {key!r} needs one value to pad with, and a multiple of {stride} values"
            )
        width = max(map(len, rows), default=0)
        rows = [row + [default.item()] * (width - len(row)) for row in rows]
        return np.array(rows, default.dtype).reshape(len(rows), width // stride, *shape[1:])
    if default.size and default.shape != shape:
        raise InvalidArgumentError(f"the default of {key!r} has shape {default.shape}, not {shape}")
    if not default.size and None in column:
        raise InvalidArgumentError(f"example {column.index(None)} lacks {key!r}: give it a default")
    rows = [default.reshape(-1).tolist() if values is None else values for values in column]
    if any(len(row) != math.prod(shape) for row in rows):
        raise InvalidArgumentError(f"each example needs {math.prod(shape)} values of {key!r}")
    return np.array(rows, default.dtype).reshape(len(rows), *shape)


def sparse_rows(rows: Sequence[Sequence[Any]], dtype: np.dtype[Any]) -> tuple[Array, Array, Array]:
    """The indices, values and shape of a sparse matrix with these rows."""
    places = [(at, column) for at, row in enumerate(rows) for column in range(len(row))]
    values = np.array([value for row in rows for value in row], dtype)
    shape = np.array([len(rows), max(map(len, rows), default=0)], np.int64)
    return np.array(places, np.int64).reshape(-1, 2), values, shape


@kernel("ParseExampleV2", host_only=True)
def parse_v2(
    xp: Namespace,
    serialized: Array,
    names: Array,
    sparse_keys: Array,
    dense_keys: Array,
    ragged_keys: Array,
    defaults: list[Array],
    *,
    sparse_types: _Dtypes,
    dense_shapes: tuple[Shape, ...],
    ragged_value_types: _Dtypes = (),
    ragged_split_types: _Dtypes = (),
) -> tuple[list[Array], ...]:
    if serialized.ndim > 1:
        raise InvalidArgumentError("the examples must be a scalar or a vector")
    records = list(map(_record, serialized.flat))
    indices, values, shapes, ragged, splits = [], [], [], [], []
    for key, dtype in zip(sparse_keys.flat, sparse_types, strict=True):
        parts = sparse_rows([row or [] for row in _column(records, key, dtype)], dtype)
        indices.append(parts[0][:, 1 - serialized.ndim :])
        values.append(parts[1])
        shapes.append(parts[2][1 - serialized.ndim :])
    dense = [
        _dense(records, *each)[... if serialized.ndim else (0, ...)]
        for each in zip(dense_keys.flat, defaults, dense_shapes, strict=True)
    ]
    for key, dtype, split in zip(
        ragged_keys.flat, ragged_value_types, ragged_split_types, strict=True
    ):
        rows = [row or [] for row in _column(records, key, dtype)]
        ragged.append(np.array([value for row in rows for value in row], dtype))
        splits.append(
            np.cumsum([0, *map(len, rows)], dtype=split)[: None if serialized.ndim else 0]
        )
    return indices, values, shapes, dense, ragged, splits


@kernel("ParseExample", host_only=True)
def parse(
    xp: Namespace,
    serialized: Array,
    names: Array,
    sparse_keys: list[Array],
    dense_keys: list[Array],
    defaults: list[Array],
    *,
    sparse_types: _Dtypes,
    dense_shapes: tuple[Shape, ...],
) -> tuple[list[Array], ...]:
    if serialized.ndim != 1:
        raise InvalidArgumentError("the examples must be a vector")
    sparse, dense, ragged = (
        np.array([key.item() for key in keys], object) for keys in (sparse_keys, dense_keys, [])
    )
    inputs = serialized, names, sparse, dense, ragged, defaults
    return parse_v2(xp, *inputs, sparse_types=sparse_types, dense_shapes=dense_shapes)[:4]


@kernel("ParseSingleExample", host_only=True)
def parse_single(
    xp: Namespace,
    serialized: Array,
    defaults: list[Array],
    *,
    sparse_keys: tuple[str, ...],
    dense_keys: tuple[str, ...],
    sparse_types: _Dtypes,
    dense_shapes: tuple[Shape, ...],
) -> tuple[list[Array], ...]:
    if serialized.ndim:
        raise InvalidArgumentError("the example must be a scalar")
    sparse, dense, nothing = (
        np.array([key.encode(errors="surrogateescape") for key in keys], object)
        for keys in (sparse_keys, dense_keys, ())
    )
    inputs = serialized, nothing, sparse, dense, nothing, defaults
    return parse_v2(xp, *inputs, sparse_types=sparse_types, dense_shapes=dense_shapes)[:4]
