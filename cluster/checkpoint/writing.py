"""`checkpoint.write`: saves arrays in the format that the path names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from cluster.checkpoint import opening
from cluster.checkpoint.commit.debris import discard_data, live_count
from cluster.checkpoint.commit.transaction import begin
from cluster.checkpoint.formats.bundle import writer
from cluster.checkpoint.formats.bundle.names import index_file
from cluster.checkpoint.formats.safetensors import writer as safetensors_writer
from cluster.checkpoint.formats.safetensors.reader import SUFFIX
from cluster.checkpoint.pieces.tiling import split
from cluster.checkpoint.reader import STREAM_BYTES, TensorInfo
from cluster.core import boxes
from cluster.core.dtypes import Array, DType, Shape, as_array, as_dtype
from cluster.core.errors import DataLossError, InvalidArgumentError
from cluster.storage.files import locked, storage_for
from cluster.storage.paths import PathLike, as_destination, files_to_write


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
        _write_bundle(path, tensors)
        return
    arrays = {name: _as_array(name, value) for name, value in tensors.items()}
    infos = {name: TensorInfo(a.shape, as_dtype(a.dtype)) for name, a in arrays.items()}
    for name, info in infos.items():
        if reason := safetensors_writer.obstacle(name, info):
            raise InvalidArgumentError(
                f"cannot save tensor {name!r} to {path}, since {reason}: change it or leave it "
                f"out, or save a bundle, under a name such as {path.removesuffix(SUFFIX)}"
            )
    write_safetensors(path, infos, lambda name: _chunks(arrays[name]), {})


def write_safetensors(
    path: str,
    tensors: Mapping[str, TensorInfo],
    values_of: Callable[[str], Iterator[Array]],
    metadata: Mapping[str, str],
) -> None:
    safetensors_writer.write(path, tensors, values_of, metadata)
    _remove_bundle(path)


def write_streams(
    prefix: PathLike, tensors: Iterable[tuple[str, Shape, DType, Iterable[Array]]]
) -> None:
    """A bundle of tensors that come as a name, a shape, a dtype and row-major chunks."""
    with begin(as_destination(prefix), ["part"]) as transaction:
        writer.write_streams(transaction.destinations[0], tensors)
        transaction.commit()


def _write_bundle(prefix: str, tensors: Mapping[str, Any]) -> None:
    arrays = {name: writer.stored_array(name, value) for name, value in tensors.items()}
    pieces = [writer.Piece(name, a.shape, boxes.whole(a.shape), a) for name, a in arrays.items()]
    part = writer.Part(pieces)  # first, so that a refusal makes no directory
    with begin(prefix, ["part"]) as transaction:
        writer.write_checked([(transaction.destinations[0], part)], files_to_write(prefix))
        transaction.commit()


def _remove_bundle(prefix: str) -> None:
    """The file replaces any checkpoint of its name, and a bundle can have that name too."""
    storage = storage_for(prefix)
    if storage.is_file(index_file(prefix)):
        with locked(prefix):
            if count := live_count(storage, prefix):  # else it is not known to be a bundle's
                storage.discard(index_file(prefix))
                if not storage.is_file(index_file(prefix)):
                    discard_data(storage, prefix, count)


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


def check_empty_save(path: str) -> None:
    """Refuses to replace a checkpoint that has tensors with one that has none."""
    storage = storage_for(path)
    if not (storage.is_file(index_file(path)) or storage.is_file(path)):
        return
    try:
        if not opening.open(path).keys():
            return
    except DataLossError:
        pass  # part of it may yet be saved
    raise InvalidArgumentError(
        f"there are no tensors to save, and that would replace the checkpoint at {path}: "
        "pass the tensors, or delete its files if it should go"
    )
