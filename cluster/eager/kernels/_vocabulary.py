"""Reads a table's entries from a text file, by TensorFlow's rules."""

from typing import Any, NamedTuple

import numpy as np

from cluster.core.dtypes import STRING, name_of
from cluster.core.errors import InvalidArgumentError, NotFoundError
from cluster.eager.kernels._number_text import parse_number

_LINE_NUMBER = -1
_WHOLE_LINE = -2
_MAX_FILE_BYTES = 4 << 30


class Column(NamedTuple):
    """`place` counts a line's fields from 0, or is -1 for its number, or -2 for all of it."""

    place: int
    dtype: np.dtype[Any]

    def check(self) -> None:
        if self.place == _LINE_NUMBER and self.dtype != np.int64:
            raise InvalidArgumentError(f"line numbers are int64, not {name_of(self.dtype)}")
        if self.place == _WHOLE_LINE and self.dtype.kind not in "Oi":
            raise InvalidArgumentError(f"a whole line is a string or an integer, not {self.dtype}")

    def read(self, number: int, line: bytes, fields: list[bytes], offset: int) -> Any:
        if self.place == _LINE_NUMBER:
            return number + offset
        if self.place >= len(fields):
            raise InvalidArgumentError(f"it has no column {self.place}: check the delimiter")
        text = line if self.place == _WHOLE_LINE else fields[self.place]
        if self.dtype == STRING:
            return text
        value = parse_number(text, self.dtype)
        return value + offset if self.dtype == np.int32 else value  # so TensorFlow does


def read_vocabulary(
    path: str, columns: tuple[Column, Column], size: int, delimiter: str, offset: int
) -> list[tuple[Any, Any]]:
    """The first `size` entries, or with -1 all of them."""
    separator = delimiter.encode(errors="surrogateescape")
    if len(separator) != 1:
        raise InvalidArgumentError(f"the delimiter must be one byte, not {delimiter!r}")
    key, value = columns
    key.check()
    value.check()
    lines = _read_lines(path)
    if len(lines) < size:
        raise InvalidArgumentError(f"{path} has {len(lines)} lines, but vocab_size is {size}")
    pairs = []
    for number, line in enumerate(lines if size == -1 else lines[:size]):
        try:
            if not line:
                raise InvalidArgumentError("it is empty: remove it")
            parts = number, line, line.split(separator), offset
            pairs.append((key.read(*parts), value.read(*parts)))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"line {number + 1} of {path}: {error}") from None
    return pairs


def _read_lines(path: str) -> list[bytes]:
    # Imported here, since few programs need it and every program loads the kernels.
    from cluster.storage.files import read_file, storage_for
    from cluster.storage.paths import as_path

    path = as_path(path)
    if not storage_for(path).is_file(path):
        raise NotFoundError(f"there is no vocabulary file at {path}: check the path")
    lines = (
        read_file(path, _MAX_FILE_BYTES).replace(b"\r\n", b"\n").removesuffix(b"\r").split(b"\n")
    )
    return lines if lines[-1] else lines[:-1]
