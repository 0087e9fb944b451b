"""Writes bundles."""

import functools
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from cluster.checkpoint import slices
from cluster.checkpoint.checksum import mask
from cluster.checkpoint.commit import commit
from cluster.checkpoint.data_out import DataFile
from cluster.checkpoint.paths import PathLike, as_destination, temporary
from cluster.checkpoint.storage import Sink, storage_for
from cluster.checkpoint.threads import run_all
from cluster.checkpoint.tiling import find_overlap
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape, as_array, as_dtype, to_code
from cluster.core.errors import InvalidArgumentError
from cluster.core.protos.tensor_bundle_pb2 import BundleEntryProto

_MAX_OPEN_FILES = 64


class Piece(NamedTuple):
    """`array` holds the part `box` of the tensor `name`, whose full shape is `shape`."""

    name: str
    shape: Shape
    box: Box
    array: Array


def write(prefix: PathLike, tensors: Mapping[str, Any]) -> None:
    """Saves arrays by name, replacing any checkpoint at `prefix`. Returns once that is durable."""
    if not isinstance(tensors, Mapping):
        raise InvalidArgumentError(
            f"write takes a dict from names to arrays, not a {type(tensors).__name__}"
        )
    arrays = {name: _as_array(name, value) for name, value in tensors.items()}
    pieces = [Piece(name, a.shape, boxes.whole(a.shape), a) for name, a in arrays.items()]
    write_parts({as_destination(prefix): pieces})


def write_parts(parts: Mapping[str, Sequence[Piece]]) -> dict[str, int]:
    """Writes one durable bundle per prefix, concurrently, and gives the data bytes of each."""
    bundles = [_Bundle(as_destination(prefix), pieces) for prefix, pieces in parts.items()]
    for first in range(0, len(bundles), _MAX_OPEN_FILES):
        _write_bundles(bundles[first : first + _MAX_OPEN_FILES])
    return {prefix: bundle.data.size for prefix, bundle in zip(parts, bundles, strict=True)}


def _write_bundles(bundles: Sequence["_Bundle"]) -> None:
    with ExitStack() as cleanup:
        writes, commits = [], []
        for bundle in bundles:
            storage, file = storage_for(bundle.prefix), temporary(f"{bundle.prefix}.data")
            storage.make_directories(os.path.dirname(bundle.prefix))
            cleanup.callback(storage.discard, file)
            sink = cleanup.enter_context(closing(storage.create(file)))
            writes.append(bundle.data.tasks(sink))
            commits.append(functools.partial(bundle.commit, sink, file))
        # In turns, since a file system lets only one thread at a time extend a file.
        turns = range(max(map(len, writes)))
        run_all([tasks[turn] for turn in turns for tasks in writes if turn < len(tasks)])
        run_all(commits)


class _Bundle:
    """Pieces that have been checked, with their keys and their places in the data file."""

    def __init__(self, prefix: str, pieces: Sequence[Piece]) -> None:
        self.prefix = prefix
        self._lists: dict[bytes, bytes] = {}  # the entries that list a tensor's slices
        self._stored: list[tuple[bytes, bytes]] = []  # each array's key and the head of its entry
        by_name: dict[str, list[Piece]] = {}
        for name, shape, box, value in pieces:
            piece = Piece(name, tuple(shape), box, _as_array(name, value))
            by_name.setdefault(name, []).append(piece)
        self.data = DataFile([array for same in by_name.values() for array in self._add(same)])

    def _add(self, pieces: list[Piece]) -> list[Array]:
        """Takes the pieces of one tensor, and gives the arrays to store."""
        name, shape, _, first = pieces[0]
        key, code = _key_of(name), _code_of(first.dtype)
        _check(pieces)
        if 0 in shape:
            self._stored.append((key, _head(code, shape)))
            return [np.empty(shape, first.dtype)]
        pieces = [piece for piece in pieces if piece.array.size]
        if pieces and pieces[0].array.shape == shape:
            self._stored.append((key, _head(code, shape)))
        elif pieces:
            cuts = [_cut(piece.box, shape) for piece in pieces]
            self._lists[key] = b"".join([_head(code, shape), *(listed for _, listed in cuts)])
            for piece, (extents, _) in zip(pieces, cuts, strict=True):
                self._stored.append(
                    (slices.piece_key(key, extents), _head(code, piece.array.shape))
                )
        return [piece.array for piece in pieces]

    def commit(self, sink: Sink, file: str) -> None:
        entries = dict(self._lists)
        for (key, head), (offset, size, crc) in zip(self._stored, self.data.written(), strict=True):
            place = BundleEntryProto(offset=offset, size=size, crc32c=mask(crc))
            entries[key] = head + place.SerializeToString()
        sink.sync()
        commit(self.prefix, [file], entries)


# Encoded messages merge when they are joined, so what many entries share is encoded once.
@functools.lru_cache(maxsize=1 << 12)
def _head(code: Any, shape: Shape) -> bytes:
    return BundleEntryProto(dtype=code, shape=slices.encode_shape(shape)).SerializeToString()


@functools.lru_cache(maxsize=1 << 14)
def _cut(box: Box, shape: Shape) -> tuple[slices.Extents, bytes]:
    extents = slices.extents_of(tuple((int(start), int(stop)) for start, stop in box), shape)
    return extents, BundleEntryProto(slices=[slices.encode_slice(extents)]).SerializeToString()


@functools.cache
def _code_of(dtype: np.dtype[Any]) -> int:
    return to_code(as_dtype(dtype))


def _as_array(name: str, value: Any) -> Array:
    try:
        if type(value) is not np.ndarray and np.ma.isMaskedArray(value):
            raise InvalidArgumentError("a mask cannot be stored: save `.filled()` instead")
        if type(value) is np.ndarray and value.dtype.kind not in "OSUT":
            _code_of(value.dtype)
            return value  # even in the other byte order, which is turned chunk by chunk
        return as_array(value)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"cannot save tensor {name!r}: {error}") from None


def _key_of(name: str) -> bytes:
    try:
        key = slices.encode_name(name) if isinstance(name, str) else b""
    except UnicodeEncodeError:
        key = b""
    if not key or not key[0] or slices.decode_name(key) != name:
        raise InvalidArgumentError(
            f"{name!r} cannot name a tensor: use text that is not empty and does not start with NUL"
        )
    return key


def _check(pieces: list[Piece]) -> None:
    name, shape, _, first = pieces[0]
    for piece in pieces:
        if piece.shape != shape or _code_of(piece.array.dtype) != _code_of(first.dtype):
            raise InvalidArgumentError(
                f"pieces of tensor {name!r} disagree: {first.dtype} {shape} "
                f"and {piece.array.dtype} {piece.shape}"
            )
        if not slices.fits(piece.box, shape) or piece.array.shape != boxes.shape_of(piece.box):
            raise InvalidArgumentError(
                f"an array of shape {piece.array.shape} is not {slices.describe(piece.box)} "
                f"of tensor {name!r}, whose shape is {shape}"
            )
    if pair := find_overlap([piece.box for piece in pieces]):
        raise InvalidArgumentError(
            f"pieces {slices.describe(pair[0])} and {slices.describe(pair[1])} of tensor {name!r} "
            "overlap: save each element once"
        )
