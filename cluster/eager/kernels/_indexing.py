"""What the array kernels share: reading shape-like inputs, and updates under either namespace."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.table import Namespace


def read_int(value: Array, name: str, *, or_vector: bool = False) -> int:
    """`or_vector` also allows a vector of one element, as some of TensorFlow's ops do."""
    require_scalar(value, name, or_vector=or_vector)
    return int(value.item())


def read_path(value: Array, name: str) -> str:
    require_scalar(value, name, or_vector=True)
    return os.fsdecode(value.item())


def require_scalar(value: Array, name: str, *, or_vector: bool = False) -> None:
    if value.ndim and not (or_vector and value.shape == (1,)):
        raise InvalidArgumentError(f"{name!r} must be a scalar, but has shape {value.shape}")


def read_ints(
    value: Array | Sequence[int], name: str, length: int | None = None, *, or_scalar: bool = False
) -> tuple[int, ...]:
    array = np.asarray(value)
    if array.ndim != 1 and not (or_scalar and array.ndim == 0):
        raise InvalidArgumentError(f"{name!r} must be a vector, but has shape {array.shape}")
    if length is not None and array.size != length:
        raise InvalidArgumentError(f"{name!r} must have {length} elements, not {array.size}")
    return tuple(array.tolist()) if array.ndim else (array.item(),)


def read_shape(
    value: Array, name: str, length: int | None = None, *, or_scalar: bool = False
) -> Shape:
    sizes = read_ints(value, name, length, or_scalar=or_scalar)
    if min(sizes, default=0) < 0:
        raise InvalidArgumentError(f"{name!r} cannot hold a negative size, but is {list(sizes)}")
    return sizes


def read_margins(value: Array, name: str, rows: int) -> list[tuple[int, int]]:
    """The amounts before and after, for each of `rows` dimensions."""
    if value.shape != (rows, 2):
        raise InvalidArgumentError(f"{name!r} must have shape {(rows, 2)}, not {value.shape}")
    margins = value.tolist()
    if any(min(pair) < 0 for pair in margins):
        raise InvalidArgumentError(f"{name!r} cannot be negative, but is {margins}")
    return [(before, after) for before, after in margins]


def resolve_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"axis {axis} is not in [{-rank}, {rank})")
    return axis % rank


def require_rank(value: Array, name: str, least: int) -> None:
    if value.ndim < least:
        raise InvalidArgumentError(f"{name!r} must have rank {least} or more, not {value.ndim}")


def require_below(xp: Namespace, indices: Array, name: str, limit: int | Shape) -> None:
    """Refuse an index outside [0, limit). A traced index has no value to check."""
    if xp is not np or not indices.size:
        return
    if isinstance(limit, int) and indices.min() >= 0 and int(indices.max()) < limit:
        return
    outside = (indices < 0) | (indices >= np.asarray(limit))
    if outside.any():
        position = np.argwhere(outside)[0].tolist()
        bound = limit if isinstance(limit, int) else limit[position[-1]]
        raise InvalidArgumentError(
            f"{name}{position or ''} = {indices[tuple(position)]} is not in [0, {bound})"
        )


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """An index of one axis. The ellipsis keeps a result of rank 0 an array."""
    return (*[slice(None)] * axis, index, ...)


def zeros(xp: Namespace, shape: Shape, dtype: np.dtype[Any]) -> Any:
    return np.full(shape, b"", STRING) if dtype == STRING else xp.zeros(shape, dtype)


def assign(xp: Namespace, scratch: Any, index: Any, values: Array) -> Any:
    """`scratch` with `values` at `index`. NumPy writes in place, so the caller must own it."""
    if xp is not np:
        return scratch.at[index].set(values)
    scratch[index] = values
    return scratch
