"""Finds NaNs in the arrays that a save writes. An infinity is not one: masks are made of them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.core import dtypes
from cluster.core.dtypes import Array


@functools.cache
def can_be_nan(dtype: np.dtype[Any]) -> bool:
    return dtypes.is_float(dtype) or dtype.kind == "c"


def has_nans(array: Array) -> bool:
    """`array` is flat, contiguous, in native byte order, and of a dtype that can be NaN."""
    if not array.size:
        return False
    if array.dtype.kind == "c":
        array = array.view(array.real.dtype)
    if array.itemsize == 1:
        return bool(np.isnan(array).any())
    if not dtypes.is_half(array.dtype):
        return bool(np.isnan(array.max()))
    # NumPy is slow on 16-bit floats. As integers, NaNs lie above the infinity of their sign.
    infinity = 0x7C00 if array.dtype == np.float16 else 0x7F80
    positive, negative = array.view(np.int16).max(), array.view(np.uint16).max()
    return bool(positive > infinity or negative > 0x8000 | infinity)


def with_nans(arrays: Sequence[Array]) -> list[int]:
    """The positions of those that have any. Small arrays of one dtype share a single look."""
    by_dtype: dict[np.dtype[Any], list[int]] = {}
    for position, array in enumerate(arrays):
        by_dtype.setdefault(array.dtype, []).append(position)
    return [
        position
        for dtype, positions in by_dtype.items()
        if can_be_nan(dtype) and has_nans(np.concatenate([arrays[at] for at in positions], None))
        for position in positions
        if has_nans(arrays[position].ravel())
    ]
