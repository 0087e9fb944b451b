"""What text models do to strings: cleaning, splitting, hashing and reading numbers."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._fingerprint import fingerprint
from cluster.eager.kernels._hashes import murmur, siphash
from cluster.eager.kernels._indexing import require_scalar, resolve_axis
from cluster.eager.kernels._number_text import parse_number
from cluster.eager.kernels.examples import sparse_rows
from cluster.eager.kernels.nn_inputs import require_rank
from cluster.eager.kernels.numerics import require_same_shape
from cluster.eager.kernels.patterns import compile_pattern
from cluster.eager.kernels.strings import read_text
from cluster.eager.table import Namespace, add_kernels, kernel


def _each(function: Callable[[Any], Any], values: Array, dtype: Any = STRING) -> Array:
    return np.array(list(map(function, values.reshape(-1).tolist())), dtype).reshape(values.shape)


def _decoded(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        raise UnimplementedError(f"{text[:40]!r} is not UTF-8: convert it first") from None


def _change_case(name: str, xp: Namespace, texts: Array, *, encoding: str) -> Array:
    if encoding not in ("", "utf-8"):
        raise InvalidArgumentError(f"the encoding must be empty or 'utf-8', not {encoding!r}")
    if not encoding:
        return _each(getattr(bytes, name), texts)
    change = getattr(str, name)
    # With an encoding, TensorFlow stops at the first NUL.
    return _each(lambda text: change(_decoded(text.partition(b"\0")[0])).encode(), texts)


add_kernels(
    {"StringLower": partial(_change_case, "lower"), "StringUpper": partial(_change_case, "upper")},
    host_only=True,
)


@kernel("StringStrip", host_only=True)
def strip(xp: Namespace, texts: Array) -> Array:
    return _each(bytes.strip, texts)


@kernel("StringLength", host_only=True)
def length(xp: Namespace, texts: Array, *, unit: str) -> Array:
    if unit == "BYTE":
        return _each(len, texts, np.int32)
    return _each(lambda text: sum(byte >> 6 != 2 for byte in text), texts, np.int32)


@kernel("StringToNumber", host_only=True)
def to_number(xp: Namespace, texts: Array, *, out_type: np.dtype[Any]) -> Array:
    return _each(lambda text: parse_number(text, out_type), texts, out_type)


@kernel("StringToHashBucketFast", host_only=True)
def to_bucket(xp: Namespace, texts: Array, *, num_buckets: int) -> Array:
    return _each(lambda text: fingerprint(text) % num_buckets, texts, np.int64)


@kernel("StringToHashBucket", host_only=True)
def to_bucket_by_murmur(xp: Namespace, texts: Array, *, num_buckets: int) -> Array:
    return _each(lambda text: murmur(text) % num_buckets, texts, np.int64)


@kernel("StringToHashBucketStrong", host_only=True)
def to_bucket_by_key(
    xp: Namespace, texts: Array, *, num_buckets: int, key: tuple[int, ...]
) -> Array:
    if len(key) != 2:
        raise InvalidArgumentError(f"the key must have 2 elements, not {len(key)}")
    return _each(lambda text: siphash(key, text) % num_buckets, texts, np.int64)


@kernel("Fingerprint", host_only=True)
def fingerprint_rows(xp: Namespace, data: Array, method: Array) -> Array:
    if read_text(method, "method") != "farmhash64" or not data.ndim:
        raise InvalidArgumentError("the method must be 'farmhash64', and the data not a scalar")
    rows = data.reshape(len(data), math.prod(data.shape[1:]))
    if data.dtype == STRING:
        rows = _each(fingerprint, rows, "<u8")
    if data.dtype != STRING or rows.shape[1] != 1:
        rows = np.array([fingerprint(row.tobytes()) for row in rows], "<u8")
    return rows.view(np.uint8).reshape(len(data), 8)


@kernel("StringSplit", host_only=True)
def split(xp: Namespace, texts: Array, delimiter: Array, *, skip_empty: bool) -> Any:
    require_rank(1, input=texts)
    require_scalar(delimiter, "delimiter")
    if not (marks := delimiter.item()):
        return sparse_rows([[bytes([byte]) for byte in text] for text in texts], STRING)
    rows = [re.split(b"[%s]" % re.escape(marks), text) if text else [] for text in texts]
    return sparse_rows([[*filter(None, row)] for row in rows] if skip_empty else rows, STRING)


@kernel("StringSplitV2", host_only=True)
def split_v2(xp: Namespace, texts: Array, sep: Array, *, maxsplit: int) -> Any:
    require_rank(1, input=texts)
    require_scalar(sep, "sep")
    rows = [text.split(sep.item() or None, maxsplit) if maxsplit else [text] for text in texts]
    if not sep.item() and maxsplit:  # unlike Python, TensorFlow keeps a rest that is empty
        rows = [[*row, b""] if len(row) == maxsplit else row for row in rows]
    return sparse_rows(rows, STRING)


@kernel("ReduceJoin", host_only=True)
def reduce_join(
    xp: Namespace, texts: Array, indices: Array, *, keep_dims: bool, separator: str
) -> Array:
    axes = [resolve_axis(axis, texts.ndim) for axis in indices.reshape(-1).tolist()]
    kept = [1 if axis in axes else size for axis, size in enumerate(texts.shape)]
    moved = np.moveaxis(texts, axes[::-1], range(-len(axes), 0))  # the first axis varies fastest
    rows = moved.reshape(math.prod(kept), math.prod(texts.shape[axis] for axis in axes))
    joined = np.array(
        [separator.encode(errors="surrogateescape").join(row) for row in rows], STRING
    )
    return joined.reshape(kept if keep_dims else moved.shape[: texts.ndim - len(axes)])


@kernel("StaticRegexReplace", host_only=True)
def regex_replace(
    xp: Namespace, texts: Array, *, pattern: str, rewrite: str, replace_global: bool
) -> Array:
    compiled, parts = compile_pattern(pattern), re.split(r"\\(.?)", rewrite)
    if not set(parts[1::2]) <= {"\\", *map(str, range(min(compiled.groups, 9) + 1))}:
        raise InvalidArgumentError(f"in {rewrite!r}, a backslash must precede a group or another")

    def replace(encoded: bytes) -> bytes:
        text, pieces, start, done = _decoded(encoded), [], 0, -1
        while start <= len(text) and (match := compiled.search(text, start)):
            if match.end() == done:  # unlike Python, RE2 takes no empty match right after a match
                start += 1
                continue
            pieces.append(text[max(done, 0) : match.start()])
            for at, part in enumerate(parts):
                pieces.append(match[int(part)] or "" if at % 2 and part != "\\" else part)
            start = done = match.end()
            if not replace_global:
                break
        return "".join([*pieces, text[max(done, 0) :]]).encode(errors="surrogateescape")

    return _each(replace, texts)


@kernel("RegexReplace", host_only=True)
def regex_replace_by_inputs(
    xp: Namespace, texts: Array, pattern: Array, rewrite: Array, *, replace_global: bool
) -> Array:
    old, new = read_text(pattern, "pattern"), read_text(rewrite, "rewrite")
    return regex_replace(np, texts, pattern=old, rewrite=new, replace_global=replace_global)


@kernel("AsString", host_only=True)
def as_string(
    xp: Namespace,
    values: Array,
    *,
    precision: int,
    scientific: bool,
    shortest: bool,
    width: int,
    fill: str,
) -> Array:
    if not isinstance(values, np.ndarray) or values.dtype.kind in "cO":
        raise UnimplementedError("only real numbers and booleans can be made strings")
    is_float = values.dtype.kind not in "biu"
    if (scientific and shortest) or (not is_float and (scientific or shortest or precision >= 0)):
        raise InvalidArgumentError("only floats take a precision, and 'scientific' or 'shortest'")
    if fill not in ("", " ", "+", "-", "0", "#"):
        raise InvalidArgumentError(f"fill must be one of printf's flags, ' +-0#', not {fill!r}")
    if values.dtype == np.bool_:
        return _each(lambda value: b"true" if value else b"false", values)
    digits = (str(width) if width >= 0 else "") + (f".{precision}" if precision >= 0 else "")
    letter = "g" if shortest else "e" if scientific else "f" if is_float else "d"

    def show(value: Any) -> bytes:
        unused = "0" if not math.isfinite(value) else " +" if values.dtype.kind == "u" else ""
        shown: bytes = f"%{fill.strip(unused)}{digits}{letter}".encode() % value
        return shown

    return _each(show, values.astype(np.float64) if is_float else values)


@kernel("Substr", host_only=True)
def substring(xp: Namespace, texts: Array, starts: Array, lengths: Array, *, unit: str) -> Array:
    require_same_shape(starts, lengths)
    pieces, triples = [], np.broadcast(texts, starts, lengths)
    for encoded, start, count in triples:
        text = encoded if unit == "BYTE" else _decoded(encoded)
        if abs(start) > len(text):
            raise InvalidArgumentError(f"position {start} is outside {encoded[:40]!r}")
        piece = text[start:][: count if count >= 0 else None]
        pieces.append(piece if unit == "BYTE" else piece.encode())
    return np.array(pieces, STRING).reshape(triples.shape)
