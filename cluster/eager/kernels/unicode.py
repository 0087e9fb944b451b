"""Conversion between encoded strings and Unicode code points."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._sparse import ragged_rows, row_splits
from cluster.eager.table import Namespace, kernel

_CODECS = {
    "UTF8": "utf-8",
    "UTF16BE": "utf-16-be",
    "UTF16LE": "utf-16-le",
    "UTF32BE": "utf-32-be",
    "UTF32LE": "utf-32-le",
}
_MALFORMED = -1


def _codec(encoding: str) -> str:
    if (codec := _CODECS.get(encoding.upper().replace("-", "").replace("_", ""))) is None:
        known = ", ".join(map(str.upper, _CODECS.values()))
        raise UnimplementedError(f"cannot read the encoding {encoding!r}: use one of {known}")
    return codec


def _scan(text: bytes, codec: str) -> Iterator[tuple[int, int]]:
    """Each code point, or malformed sequence, and its length in bytes."""
    rest = memoryview(text)
    while rest:
        try:
            valid, bad, rest = str(rest, codec), 0, rest[:0]
        except UnicodeDecodeError as error:
            valid, bad = str(rest[: error.start], codec), error.end - error.start
            rest = rest[error.end :]
        yield from ((ord(character), len(character.encode(codec))) for character in valid)
        if bad:
            yield _MALFORMED, bad


def _characters(
    text: bytes, codec: str, errors: str, replacement: int, replaces_controls: bool
) -> Iterator[tuple[int, int]]:
    """Each code point and its offset."""
    offset = 0
    for point, size in _scan(text, codec):
        is_bad = point == _MALFORMED or (replaces_controls and point < 0x20)
        if point == _MALFORMED and errors == "strict":
            raise InvalidArgumentError(f"byte {offset} of {text[:40]!r} starts no valid character")
        if not is_bad or errors != "ignore":
            yield replacement if is_bad else point, offset
        offset += size


def _is_character(point: int) -> bool:
    return 0 <= point < 0xD800 or 0xDFFF < point <= 0x10FFFF


def _require_character(replacement: int) -> None:
    if not _is_character(replacement):
        raise InvalidArgumentError(f"replacement_char {replacement} is not a Unicode character")


@kernel("UnicodeDecodeWithOffsets", host_only=True)
def decode_with_offsets(
    xp: Namespace,
    texts: Array,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: Any,
) -> tuple[Array, Array, Array]:
    _require_character(replacement_char)
    policy = _codec(input_encoding), errors, replacement_char, replace_control_characters
    rows = [list(_characters(text, *policy)) for text in texts.flat]
    points, offsets = np.array([pair for row in rows for pair in row], np.int64).reshape(-1, 2).T
    return row_splits(list(map(len, rows)), Tsplits), points.astype(np.int32), offsets


@kernel("UnicodeDecode", host_only=True)
def decode(
    xp: Namespace,
    texts: Array,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: Any,
) -> tuple[Array, Array]:
    return decode_with_offsets(
        np,
        texts,
        input_encoding=input_encoding,
        errors=errors,
        replacement_char=replacement_char,
        replace_control_characters=replace_control_characters,
        Tsplits=Tsplits,
    )[:2]


@kernel("UnicodeEncode", host_only=True)
def encode(
    xp: Namespace,
    points: Array,
    splits: Array,
    *,
    errors: str,
    output_encoding: str,
    replacement_char: int,
) -> Array:
    _require_character(replacement_char)

    def spell(point: int) -> str:
        if _is_character(point):
            return chr(point)
        if errors == "strict":
            raise InvalidArgumentError(f"{point} is not a Unicode character")
        return chr(replacement_char) if errors == "replace" else ""

    rows, codec = ragged_rows(points, splits), _codec(output_encoding)
    return np.array(["".join(map(spell, row)).encode(codec) for row in rows], STRING)


@kernel("UnicodeTranscode", host_only=True)
def transcode(
    xp: Namespace,
    texts: Array,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Array:
    _require_character(replacement_char)
    policy = _codec(input_encoding), errors, replacement_char, replace_control_characters
    if errors == "strict" and replace_control_characters:  # only this op then refuses them
        for text in texts.flat:
            if any(point < 0x20 for point, _ in _scan(text, policy[0])):
                raise InvalidArgumentError(f"{text[:40]!r} has a control or malformed character")
    decoded = ["".join(chr(point) for point, _ in _characters(t, *policy)) for t in texts.flat]
    codec = _codec(output_encoding)
    return np.array([text.encode(codec) for text in decoded], STRING).reshape(texts.shape)
