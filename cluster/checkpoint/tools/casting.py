"""Casts floats on their way into a file. Rounding is asked for; an overflow is refused."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from cluster.checkpoint.formats.safetensors.reader import DTYPES
from cluster.checkpoint.reader import TensorInfo
from cluster.core import dtypes
from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError

_BLOCK = 1 << 20  # elements at a time, since a cast may widen them eightfold
_FLOATS = sorted(name for name in DTYPES.values() if "float" in name)


def has_floats(info: TensorInfo) -> bool:
    return isinstance(info.dtype, np.dtype) and dtypes.is_float(info.dtype)


def as_float_dtype(value: Any) -> np.dtype[Any]:
    """From a user's name or type, which may be PyTorch's."""
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    try:
        if (dtype := dtypes.as_array_dtype(value)).name in _FLOATS:
            return dtype
        shown = dtype.name
    except InvalidArgumentError:
        shown = repr(value)
    raise InvalidArgumentError(
        f"`dtype` is a float type of safetensors, not {shown}: use one of {', '.join(_FLOATS)}"
    )


def cast(name: str, chunks: Iterable[Array], dtype: dtypes.DType) -> Iterator[Array]:
    """The same row-major values, as `dtype`."""
    for values in chunks:
        if values.dtype == dtype:
            yield values
            continue
        flat = values.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            yield _cast_block(name, flat[start : start + _BLOCK], dtypes.as_array_dtype(dtype))


def _cast_block(name: str, old: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        # Not every two of the narrow types have a cast, and float32 holds each of them exactly.
        new = (old if old.itemsize > 2 else old.astype(np.float32)).astype(dtype)
        if not (finite := np.isfinite(new)).all():
            before, after = old[~finite].astype(np.float64), new[~finite].astype(np.float64)
            if (lost := ~np.isnan(before) & (before != after)).any():
                raise InvalidArgumentError(
                    f"tensor {name!r} holds {before[lost][0]:g}, which as {dtype} would be "
                    f"{after[lost][0]:g}: give it a dtype of a wider range, or leave it out"
                )
    return new
