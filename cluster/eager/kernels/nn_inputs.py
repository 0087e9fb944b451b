"""How the neural network kernels take their inputs: ranks, shapes and data formats."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.table import Namespace


def narrow(x: Array, dtype: np.dtype[Any]) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def require_rank(rank: int, **inputs: Array) -> None:
    for name, value in inputs.items():
        if value.ndim != rank:
            raise InvalidArgumentError(f"{name!r} must have rank {rank}, not shape {value.shape}")


def require_shape(shape: Shape, **inputs: Array) -> None:
    for name, value in inputs.items():
        if value.shape != shape:
            raise InvalidArgumentError(f"{name!r} must have shape {shape}, not {value.shape}")


def sizes_in(name: str, vector: Array, count: int) -> Shape:
    """The values of an input that holds `count` sizes."""
    require_shape((count,), **{name: vector})
    sizes = tuple(np.asarray(vector).tolist())
    if min(sizes) < 0:
        raise InvalidArgumentError(f"{name!r} cannot hold a negative size: it is {sizes}")
    return sizes


def is_channels_first(data_format: str) -> bool:
    if data_format == "NCHW_VECT_C":
        raise UnimplementedError("the data format NCHW_VECT_C is for GPUs: use NHWC or NCHW")
    return data_format.startswith("NC")


def channels_last(xp: Namespace, x: Array, data_format: str) -> Any:
    return xp.moveaxis(x, 1, -1) if is_channels_first(data_format) else x


def in_format(xp: Namespace, x: Array, data_format: str) -> Any:
    """The inverse of `channels_last`."""
    return xp.moveaxis(x, -1, 1) if is_channels_first(data_format) else x


def channels_last_order(items: tuple[Any, ...], data_format: str) -> tuple[Any, ...]:
    """`channels_last` for a shape, or for an attribute with one item to a dimension."""
    return (items[0], *items[2:], items[1]) if is_channels_first(data_format) else items
