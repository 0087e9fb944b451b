"""The ops of savers. They import cluster.checkpoint when they run, to keep start-up short."""

import os
import re
from typing import Any

import numpy as np

from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, DType, Shape, name_of
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._indexing import read_int, read_path
from cluster.eager.table import Namespace, kernel

_SLICE = re.compile(r"((?:\d+ +)+)((?:-|\d+,\d+)(?::(?:-|\d+,\d+))*) *", re.ASCII)


def _parse_slice(spec: str) -> tuple[Shape, Box]:
    """ "4 6 0,2:-" is a shape, then for each dimension a start and a length, or all of it."""
    if match := _SLICE.fullmatch(spec):
        shape, extents = tuple(map(int, match[1].split())), match[2].split(":")
        box = []
        for size, extent in zip(shape, extents, strict=False):
            start, length = (0, size) if extent == "-" else map(int, extent.split(","))
            if start + length <= size:
                box.append((start, start + length))
        if len(box) == len(shape) == len(extents):
            return shape, tuple(box)
    raise InvalidArgumentError(f"{spec!r} is not a shape and a slice within it, like '4 6 0,2:-'")


def _texts(value: Array, name: str, count: int) -> list[str]:
    if value.ndim > 1 or value.size != count:
        raise InvalidArgumentError(f"{name!r} must hold {count} strings, not shape {value.shape}")
    return [each.decode(errors="surrogateescape") for each in value.flat]


@kernel("RestoreV2", host_only=True)
def restore(
    xp: Namespace, prefix: Array, names: Array, specs: Array, *, dtypes: tuple[DType, ...]
) -> list[Array]:
    from cluster import checkpoint

    count, requests = len(dtypes), []
    wanted = _texts(names, "tensor_names", count), _texts(specs, "shape_and_slices", count)
    with checkpoint.open(read_path(prefix, "prefix")) as reader:
        for name, spec, dtype in zip(*wanted, dtypes, strict=True):
            info = reader.info(name)
            shape, box = _parse_slice(spec) if spec else (info.shape, boxes.whole(info.shape))
            if (info.dtype, info.shape) != (dtype, shape):
                raise InvalidArgumentError(
                    f"tensor {name!r} in {reader.path} is {name_of(info.dtype)} {info.shape}, "
                    f"but the graph wants {name_of(dtype)} {shape}"
                )
            requests.append((name, tuple(boxes.to_slices(box))))
        return [reader.read(name, index or None) for name, index in requests]


@kernel("Restore", "RestoreSlice", host_only=True)
def restore_one(
    xp: Namespace, pattern: Array, name: Array, spec: Array | None = None, *, dt: DType
) -> Array:
    spec = np.array(b"", object) if spec is None else spec
    return restore(xp, pattern, name, spec, dtypes=(dt,))[0]


@kernel("SaveV2", host_only=True)
def save(xp: Namespace, prefix: Array, names: Array, specs: Array, tensors: list[Any]) -> None:
    from cluster.checkpoint.commit.transaction import begin
    from cluster.checkpoint.formats.bundle.writer import Piece, write_parts
    from cluster.storage.paths import files_to_write

    count, pieces = len(tensors), []
    wanted = _texts(names, "tensor_names", count), _texts(specs, "shape_and_slices", count)
    for name, spec, tensor in zip(*wanted, tensors, strict=True):
        if not isinstance(tensor, np.ndarray):
            raise UnimplementedError(f"{name!r} holds no array: only TensorFlow can save it")
        shape, box = _parse_slice(spec) if spec else (tensor.shape, boxes.whole(tensor.shape))
        pieces.append(Piece(name, shape, box, tensor))
    path = read_path(prefix, "prefix")
    with begin(path, [os.path.basename(path)]) as transaction:
        (part,) = transaction.destinations
        write_parts({part: pieces}, files=files_to_write(part.data))
        transaction.commit()


@kernel("MergeV2Checkpoints", host_only=True)
def merge(xp: Namespace, prefixes: Array, destination: Array, *, allow_missing_files: bool) -> None:
    from cluster import checkpoint
    from cluster.checkpoint.formats.bundle.names import index_file
    from cluster.storage.files import storage_for
    from cluster.storage.paths import as_path

    parts = [as_path(os.fsdecode(each)) for each in prefixes.flat]
    if allow_missing_files:
        parts = [part for part in parts if storage_for(part).is_file(index_file(part))]
    if not parts:
        raise InvalidArgumentError("there is no checkpoint to merge: save at least one part")
    checkpoint.merge(parts, read_path(destination, "destination_prefix"))


@kernel("ShardedFilename", host_only=True)
def sharded_filename(xp: Namespace, basename: Array, shard: Array, count: Array) -> bytes:
    numbers = read_int(shard, "shard"), read_int(count, "num_shards")
    return os.fsencode(read_path(basename, "basename")) + b"-%05d-of-%05d" % numbers


@kernel("ShardedFilespec", host_only=True)
def sharded_filespec(xp: Namespace, basename: Array, count: Array) -> bytes:
    shards = read_int(count, "num_shards")
    return os.fsencode(read_path(basename, "basename")) + b"-?????-of-%05d" % shards
