"""Ops that format tensors as TensorFlow does, and print them."""

import logging
import re
import sys
import time
from itertools import count
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.eager.kernels.strings import read_text
from cluster.eager.resources import ResourceManager
from cluster.eager.table import Namespace, kernel

_LEVELS = {
    "log(info)": logging.INFO,
    "log(warning)": logging.WARNING,
    "log(error)": logging.ERROR,
}
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", '"': r"\"", "'": r"\'", "\\": r"\\"}
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"'\\]""")
_COUNTERS = "podslice-print-counters"  # a container


def _float(value: float, is_double: bool) -> str:
    """Few digits if they read back as the same number, and else all that the type has."""
    kind, few, many = (np.float64, 15, 17) if is_double else (np.float32, 6, 9)
    short = f"{value:.{few}g}"
    return short if kind(short) == kind(value) else f"{value:.{many}g}"


def _element(scalar: Array, quote: str) -> str:
    value = scalar.item()
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        return (
            quote + _ESCAPED.sub(lambda m: _ESCAPES.get(m[0], f"\\{ord(m[0]):03o}"), text) + quote
        )
    if isinstance(value, complex):
        return f"({_element(scalar.real, quote)},{_element(scalar.imag, quote)})"
    return _float(value, scalar.dtype == np.float64) if isinstance(value, float) else f"{value:d}"


def _edges(array: Array, limit: int, depth: int = 0) -> str:
    """The first and last `limit` items of each axis, laid out as NumPy does."""
    if not array.ndim:
        return _element(array, '"')
    size = len(array)
    shown = [*range(limit), None, *range(size - limit, size)] if size > 2 * limit else range(size)
    parts = ["..." if at is None else _edges(array[at, ...], limit, depth + 1) for at in shown]
    gap = "\n" * (array.ndim - 1) + " " * (depth + 1) if array.ndim > 1 else " "
    return f"[{gap.join(parts)}]"


def _head(array: Array, limit: int) -> str:
    """The first `limit` elements, with brackets around each inner axis."""
    if array.ndim < 2:
        return " ".join(
            _element(array.reshape(-1)[at, ...], "") for at in range(array.size)[:limit]
        )
    parts, stride = [], max(array[:1].size, 1)
    for row, left in zip(array, range(limit, 0, -stride), strict=False):
        parts.append(f"[{_head(row, left)}{'...' if row.ndim == 1 and left < stride else ''}]")
    return "".join(parts)


@kernel("StringFormat", host_only=True)
def string_format(
    xp: Namespace, inputs: list[Any], *, template: str, placeholder: str, summarize: int
) -> bytes:
    text, *rest = template.split(placeholder)
    if len(rest) != len(inputs):
        raise InvalidArgumentError(f"{template!r} has {len(rest)} placeholders, not {len(inputs)}")
    for value, after in zip(inputs, rest, strict=True):
        if not isinstance(value, np.ndarray):
            text += f"<{type(value).__name__}>{after}"
        else:
            text += _edges(value, value.size if summarize < 0 else summarize) + after
    return text.encode(errors="surrogateescape")


def _write(stream: str, text: str, end: str) -> None:
    raw = (text + end).encode(errors="surrogateescape")
    if stream in ("stdout", "stderr"):
        print(raw.decode(errors="backslashreplace"), end="", file=getattr(sys, stream), flush=True)
    elif stream in _LEVELS:
        logging.getLogger("podslice").log(_LEVELS[stream], "%s", text)
    elif stream.startswith("file://"):
        try:
            with open(stream.removeprefix("file://"), "ab") as file:
                file.write(raw)
        except OSError as error:
            raise FailedPreconditionError(f"cannot print to {stream}: {error.strerror}") from None
    else:
        known = ", ".join(["stdout", "stderr", *_LEVELS])
        raise InvalidArgumentError(f"cannot print to {stream!r}: use {known} or file://PATH")


@kernel("PrintV2", host_only=True)
def print_text(xp: Namespace, text: Array, *, output_stream: str, end: str) -> None:
    _write(output_stream, read_text(text, "input"), end)


@kernel("Print", host_only=True)
def print_and_pass(
    xp: Namespace,
    value: Any,
    data: list[Any],
    *,
    message: str,
    first_n: int,
    summarize: int,
    resource_manager: ResourceManager,
) -> Any:
    """A kernel does not know its node, so nodes with one message and `first_n` share a count."""
    name = f"{first_n} {message}"
    if first_n < 0 or next(resource_manager.lookup_or_create(_COUNTERS, name, count)) < first_n:
        for each in data:
            if not isinstance(each, np.ndarray):
                message += f"[<{type(each).__name__}>]"
                continue
            limit = each.size if summarize < 0 else min(summarize, each.size)
            message += f"[{_head(each, limit)}{'...' if limit < each.size else ''}]"
        _write("stderr", message, "\n")
    return value


@kernel("Timestamp", host_only=True)
def timestamp(xp: Namespace) -> Any:
    return np.float64(time.time())
