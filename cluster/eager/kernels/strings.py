"""Ops on tensors of byte strings."""

import re
from functools import lru_cache

import numpy as np

from cluster.core.dtypes import STRING, Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.numerics import require_same_shape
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


@lru_cache(maxsize=256)
def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.ASCII)
    except re.error as error:
        raise InvalidArgumentError(f"{pattern!r} is not a valid pattern: {error}") from None


@kernel("StaticRegexFullMatch", host_only=True)
def regex_full_match(xp: Namespace, texts: Array, *, pattern: str) -> Array:
    match = _compile(pattern).fullmatch
    found = [match(text.decode(errors="surrogateescape")) is not None for text in texts.flat]
    return np.array(found, np.bool_).reshape(texts.shape)
