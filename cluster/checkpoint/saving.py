"""`checkpoint.write`: saves arrays in the format that the path names."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cluster.checkpoint import safetensors_writer, writer
from cluster.checkpoint.destinations import check_empty_save
from cluster.checkpoint.listing import STREAM_BYTES
from cluster.checkpoint.paths import PathLike, as_destination
from cluster.checkpoint.reader import TensorInfo
from cluster.checkpoint.safetensors_format import SUFFIX
from cluster.checkpoint.tiling import split
from cluster.core import boxes
from cluster.core.dtypes import Array, as_array, as_dtype
from cluster.core.errors import InvalidArgumentError


def write(prefix: PathLike, tensors: Mapping[str, Any]) -> None:
    """Saves arrays by name, replacing any checkpoint at `prefix`. Returns once that is durable.

    A name that ends in .safetensors is such a file. Any other is a bundle's prefix.
    """
    if not isinstance(tensors, Mapping):
        raise InvalidArgumentError(
            f"write takes a dict from names to arrays, not a {type(tensors).__name__}"
        )
    path = as_destination(prefix)
    if not tensors:
        check_empty_save(path)
    if not path.endswith(SUFFIX):
        writer.write(path, tensors)
        return
    arrays = {name: _as_array(name, value) for name, value in tensors.items()}
    infos = {name: TensorInfo(a.shape, as_dtype(a.dtype)) for name, a in arrays.items()}
    for name, info in infos.items():
        if reason := safetensors_writer.obstacle(name, info):
            raise InvalidArgumentError(
                f"cannot save tensor {name!r} to {path}, since {reason}: change it or leave it "
                f"out, or save a bundle, under a name such as {path.removesuffix(SUFFIX)}"
            )
    safetensors_writer.write(path, infos, lambda name: _chunks(arrays[name]), {})


def _as_array(name: str, value: Any) -> Array:
    try:
        if np.ma.isMaskedArray(value):
            raise InvalidArgumentError("a mask cannot be stored: save `.filled()` instead")
        return as_array(value)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"cannot save tensor {name!r}: {error}") from None


def _chunks(array: Array) -> Iterator[Array]:
    """So that a strided array is never copied whole."""
    if array.size:
        for box in split(boxes.whole(array.shape), STREAM_BYTES // array.itemsize):
            yield np.ascontiguousarray(array[boxes.index(box)])
