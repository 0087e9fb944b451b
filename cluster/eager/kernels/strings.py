"""Ops on tensors of byte strings."""

import numpy as np

from cluster.core.dtypes import STRING, Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import require_scalar
from cluster.eager.kernels._sparse import ragged_rows, row_splits
from cluster.eager.kernels.numerics import require_same_shape
from cluster.eager.kernels.patterns import compile_pattern
from cluster.eager.table import Namespace, kernel


@kernel("StringJoin", host_only=True)
def string_join(xp: Namespace, inputs: list[Array], *, separator: str) -> Array:
    require_same_shape(*(each for each in inputs if each.ndim))
    if not inputs:
        return np.array(b"", STRING)
    columns = np.broadcast_arrays(*inputs)
    join = separator.encode(errors="surrogateescape").join
    joined = [join(parts) for parts in zip(*(each.flat for each in columns), strict=True)]
    return np.array(joined, STRING).reshape(columns[0].shape)


@kernel("StaticRegexFullMatch", host_only=True)
def regex_full_match(xp: Namespace, texts: Array, *, pattern: str) -> Array:
    compiled = compile_pattern(pattern)

    def matches(text: bytes) -> bool:
        try:
            return compiled.fullmatch(text.decode()) is not None
        except UnicodeDecodeError:  # as in RE2, no pattern matches bytes that are not UTF-8
            return False

    return np.array([matches(text) for text in texts.flat], np.bool_).reshape(texts.shape)


@kernel("RegexFullMatch", host_only=True)
def regex_full_match_by_input(xp: Namespace, texts: Array, pattern: Array) -> Array:
    return regex_full_match(np, texts, pattern=read_text(pattern, "pattern"))


def read_text(value: Array, name: str) -> str:
    """A scalar input, in the form that a string attribute has."""
    require_scalar(value, name)
    text: str = value.item().decode(errors="surrogateescape")
    return text


@kernel("StringNGrams", host_only=True)
def n_grams(
    xp: Namespace,
    data: Array,
    splits: Array,
    *,
    separator: str,
    ngram_widths: tuple[int, ...],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Array, Array]:
    if min(ngram_widths, default=1) < 1:
        raise InvalidArgumentError(f"ngram_widths must be positive, not {list(ngram_widths)}")
    if data.shape == (0,) and not splits.any():  # TensorFlow then pads no row
        return data, np.zeros_like(splits)
    glue, left, right = (
        s.encode(errors="surrogateescape") for s in (separator, left_pad, right_pad)
    )
    grams: list[bytes] = []
    lengths = []
    for row in ragged_rows(data, splits):
        before = len(grams)
        for width in ngram_widths:
            margin = width - 1 if pad_width < 0 else min(pad_width, width - 1)
            padded = [left] * margin + row + [right] * margin
            grams += [glue.join(padded[at : at + width]) for at in range(len(padded) - width + 1)]
        if preserve_short_sequences and row and len(grams) == before:
            if pad_width < 0:
                raise InvalidArgumentError("to keep a short row, pad_width cannot be negative")
            grams.append(glue.join([left] * pad_width + row + [right] * pad_width))
        lengths.append(len(grams) - before)
    return np.array(grams, STRING), row_splits(lengths, splits.dtype)
