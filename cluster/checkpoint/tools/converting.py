"""Copies a checkpoint into a bundle or a safetensors file, with every tensor stored whole."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cluster.checkpoint.formats.bundle import slices
from cluster.checkpoint.formats.bundle.names import index_file, prefix_of
from cluster.checkpoint.formats.safetensors import writer as safetensors_writer
from cluster.checkpoint.formats.safetensors.reader import INDEX_SUFFIX, SUFFIX, SafetensorsReader
from cluster.checkpoint.reader import STREAM_BYTES, Reader, TensorInfo, bytes_of
from cluster.checkpoint.tools.listing import Meter, Progress, list_tensors
from cluster.checkpoint.writing import check_empty_save, write_safetensors, write_streams
from cluster.core import errors
from cluster.core.dtypes import Array, Opaque
from cluster.storage import files
from cluster.storage.paths import PathLike, as_destination


@dataclass(frozen=True, slots=True)
class Conversion:
    """What a conversion will do. Making one writes nothing."""

    source: Reader
    target: str
    format: str
    tensors: dict[str, TensorInfo]
    unsupported: dict[str, str]  # why each is left out

    def run(self, progress: Progress | None = None) -> None:
        """The target appears whole and durable, or stays as it was."""
        if not self.tensors:
            check_empty_save(self.target)
        meter = Meter(self.tensors.values(), progress)

        def values_of(name: str) -> Iterator[Array]:
            is_sized = bytes_of(self.tensors[name]) is not None
            for _, values in self.source.chunks(name, STREAM_BYTES):
                yield values
                meter.advance(values.nbytes if is_sized else 0)

        if self.format == "safetensors":
            notes = self.source.metadata() if isinstance(self.source, SafetensorsReader) else {}
            write_safetensors(self.target, self.tensors, values_of, notes)
            return
        listed = self.tensors.items()
        write_streams(self.target, ((n, t.shape, _dtype(t), values_of(n)) for n, t in listed))


def plan_conversion(source: Reader, target: PathLike) -> Conversion:
    """A target that ends in .safetensors is such a file. Any other is a bundle's prefix."""
    path = as_destination(target)
    is_bundle = not path.endswith(SUFFIX)
    path = (prefix_of(path) or path) if is_bundle else path
    _check_target(source, path, index_file(path) if is_bundle else path)
    obstacle = _obstacle_in_bundle if is_bundle else safetensors_writer.obstacle
    listing, tensors, unsupported = list_tensors(source), {}, {}
    for name, error in listing.unreadable.items():
        if not isinstance(error, errors.UnimplementedError):
            raise error
        unsupported[name] = "podslice cannot read its dtype"
    for name, info in listing.tensors.items():
        if reason := obstacle(name, info):
            unsupported[name] = reason
        else:
            source.check_sizes(name)
            tensors[name] = info
    if unsupported:  # the source may be a bundle of the target's name, which the target replaces
        _check_target(source, path, index_file(path))
    return Conversion(source, path, "bundle" if is_bundle else "safetensors", tensors, unsupported)


def _check_target(source: Reader, path: str, file: str) -> None:
    if path.endswith(INDEX_SUFFIX):
        single = path.removesuffix(".index.json")
        raise errors.InvalidArgumentError(
            f"safetensors are written as one file: name the target {single}"
        )
    if files.storage_for(path).is_directory(path):
        raise errors.InvalidArgumentError(
            f"{path} is a directory: name the target {os.path.join(path, 'ckpt')} for a bundle, "
            f"or {os.path.join(path, 'model' + SUFFIX)}"
        )

    def place(each: str) -> str:
        return files.storage_for(each).canonical(each)

    if {place(path), place(file)} & set(map(place, source.files())):
        raise errors.InvalidArgumentError(
            f"writing {path} would replace the source, {source.path}: choose another target"
        )


def _obstacle_in_bundle(name: str, info: TensorInfo) -> str | None:
    if isinstance(info.dtype, Opaque):
        return f"only TensorFlow can write a {info.dtype}"
    try:
        is_usable = slices.decode_name(slices.encode_name(name)) == name
    except UnicodeEncodeError:
        is_usable = False
    return None if is_usable and name[:1] not in ("", "\0") else "a bundle cannot hold this name"


def _dtype(info: TensorInfo) -> np.dtype[Any]:
    assert not isinstance(info.dtype, Opaque)
    return info.dtype
