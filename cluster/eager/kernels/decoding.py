"""Tensors from byte strings: raw numbers, base64 and CSV."""

import base64
import re
from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_int
from cluster.eager.kernels._number_text import parse_number
from cluster.eager.table import Namespace, kernel

_BASE64 = re.compile(rb"(?:[\w-]{4})*+(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?")


def _numbers(raw: bytes, shape: Shape, size: int, dtype: Any, little_endian: bool) -> Array:
    """`raw` holds `size` bytes for each element of `shape`."""
    count, rest = divmod(size, dtype.itemsize)
    if rest:
        raise InvalidArgumentError(f"{size} bytes are not a whole number of {dtype} values")
    octets = np.frombuffer(raw, np.uint8)
    if not little_endian:
        octets = octets.reshape(-1, dtype.itemsize // (2 if dtype.kind == "c" else 1))[:, ::-1]
    values = octets != 0 if dtype == np.bool_ else octets.ravel().view(dtype)
    numbers: Array = values.reshape(*shape, count)
    return numbers


@kernel("DecodeRaw", host_only=True)
def decode_raw(xp: Namespace, texts: Array, *, out_type: Any, little_endian: bool) -> Array:
    if len(sizes := sorted(set(map(len, texts.flat)))) > 1:
        raise InvalidArgumentError(
            f"the strings have from {sizes[0]} to {sizes[-1]} bytes: "
            "give them one length, or use DecodePaddedRaw"
        )
    return _numbers(b"".join(texts.flat), texts.shape, sum(sizes), out_type, little_endian)


@kernel("DecodePaddedRaw", host_only=True)
def decode_padded_raw(
    xp: Namespace, texts: Array, fixed_length: Array, *, out_type: Any, little_endian: bool
) -> Array:
    if (size := read_int(fixed_length, "fixed_length")) < 1:
        raise InvalidArgumentError(f"fixed_length must be positive, but is {size}")
    raw = b"".join(text[:size].ljust(size, b"\0") for text in texts.flat)
    return _numbers(raw, texts.shape, size, out_type, little_endian)


@kernel("EncodeBase64", host_only=True)
def encode_base64(xp: Namespace, texts: Array, *, pad: bool) -> Array:
    encoded = [base64.urlsafe_b64encode(text).rstrip(b"" if pad else b"=") for text in texts.flat]
    return np.array(encoded, STRING).reshape(texts.shape)


@kernel("DecodeBase64", host_only=True)
def decode_base64(xp: Namespace, texts: Array) -> Array:
    for text in texts.flat:
        if not _BASE64.fullmatch(text):
            raise InvalidArgumentError(f"{text[:40]!r} is not web-safe base64, which has - and _")
    decoded = [base64.urlsafe_b64decode(text + b"==") for text in texts.flat]
    return np.array(decoded, STRING).reshape(texts.shape)


def _field_pattern(delimiter: bytes, has_quotes: bool) -> re.Pattern[bytes]:
    """One CSV field, quoted or plain, and the delimiter after it."""
    mark = re.escape(delimiter)
    quoted, banned = (rb'"((?:[^"]|"")*+)"', b'"') if has_quotes else (rb"(?!)()", b"")
    return re.compile(rb"(?:%s|([^%s%s\r\n]*+))(%s|\Z)" % (quoted, mark, banned, mark))


def _fields(record: bytes, pattern: re.Pattern[bytes], limit: int | None) -> list[bytes]:
    fields: list[bytes] = []
    position, has_more = 0, bool(record)
    while has_more and len(fields) != limit:
        if (match := pattern.match(record, position)) is None:
            raise InvalidArgumentError(
                f"field {len(fields)} of {record[:80]!r} has a stray quote or line break"
            )
        fields.append(match[2] if match[1] is None else match[1].replace(b'""', b'"'))
        position, has_more = match.end(), bool(match[3])
    return fields


@kernel("DecodeCSV", host_only=True)
def decode_csv(
    xp: Namespace,
    records: Array,
    defaults: list[Array],
    *,
    field_delim: str,
    use_quote_delim: bool,
    na_value: str,
    select_cols: tuple[int, ...],
) -> list[Array]:
    delimiter, absent = (each.encode(errors="surrogateescape") for each in (field_delim, na_value))
    if len(delimiter) != 1:
        raise InvalidArgumentError(f"field_delim must be one byte, not {field_delim!r}")
    chosen = list(select_cols or range(len(defaults)))
    if len(chosen) != len(defaults) or chosen != sorted(set(chosen)) or chosen[0] < 0:
        raise InvalidArgumentError(f"select_cols must be {len(defaults)} rising column numbers")
    if any(default.ndim > 1 or default.size > 1 for default in defaults):
        raise InvalidArgumentError("each default must be one value, or none for a required column")
    pattern, width = _field_pattern(delimiter, use_quote_delim), chosen[-1] + 1
    rows = [_fields(record, pattern, width if select_cols else None) for record in records.flat]
    for at, row in enumerate(rows):
        if len(row) != width:
            raise InvalidArgumentError(f"record {at} has {len(row)} fields, not {width}")

    def value(field: bytes, column: int, default: Array) -> Any:
        if field not in (b"", absent):
            return field if default.dtype == STRING else parse_number(field, default.dtype)
        if not default.size:
            raise InvalidArgumentError(f"a record lacks field {column}: give it a default")
        return default.item()

    return [
        np.array([value(row[at], at, each) for row in rows], each.dtype).reshape(records.shape)
        for at, each in zip(chosen, defaults, strict=True)
    ]
