"""Ops on tensors of byte strings."""

import numpy as np

from cluster.core.dtypes import STRING, Array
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
