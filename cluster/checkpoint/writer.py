"""Writes bundles."""

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from cluster.checkpoint import slices
from cluster.checkpoint.bundle import NATIVE_BIG_ENDIAN, encode_index
from cluster.checkpoint.checksum import combine, mask
from cluster.checkpoint.data_out import DataFile
from cluster.checkpoint.paths import PathLike, as_destination
from cluster.checkpoint.storage import Sink, storage_for, write_new_file
from cluster.checkpoint.threads import run_all
from cluster.checkpoint.tiling import find_overlap
from cluster.checkpoint.transaction import Destination, begin
from cluster.checkpoint.uploads import Upload
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import STRING, Array, DType, Shape, as_array, as_dtype, to_code
from cluster.core.errors import InvalidArgumentError
from cluster.core.protos.tensor_bundle_pb2 import BundleEntryProto

_MAX_OPEN_FILES = 64
_MAX_UPLOADS = 4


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
    bundle = _Bundle(pieces)
    prefix = as_destination(prefix)
    with begin(prefix, [os.path.basename(prefix)]) as transaction:
        _write_bundles([(transaction.destinations[0], bundle)])
        transaction.commit()


def write_parts(parts: Mapping[Destination, Sequence[Piece]]) -> dict[Destination, int]:
    """Creates each part's two files, durably, and gives its data bytes. Commits nothing."""
    bundles = [(destination, _Bundle(pieces)) for destination, pieces in parts.items()]
    _write_bundles(bundles)
    return {destination: bundle.data.size for destination, bundle in bundles}


def write_streams(
    prefix: PathLike, tensors: Iterable[tuple[str, Shape, DType, Iterable[Array]]]
) -> None:
    """Like `write`, for tensors that come as a name, a shape, a dtype and row-major chunks."""
    prefix = as_destination(prefix)
    entries: dict[bytes, bytes] = {}
    with begin(prefix, [os.path.basename(prefix)]) as transaction:
        (destination,) = transaction.destinations
        with closing(storage_for(destination.data).create(destination.data)) as sink:
            offset = 0
            for name, shape, dtype, chunks in tensors:
                key, head = _key_of(name), _head(to_code(dtype), tuple(shape))
                if key in entries:
                    raise InvalidArgumentError(f"two tensors are named {name!r}: rename one")
                size, crc = _append(sink, offset, _checked_chunks(name, shape, dtype, chunks))
                entries[key] = head + _place(offset, size, crc)
                offset += size
            sink.sync()
        write_new_file(destination.index, encode_index(entries, 1, NATIVE_BIG_ENDIAN))
        transaction.commit()


def _checked_chunks(
    name: str, shape: Shape, dtype: DType, chunks: Iterable[Array]
) -> Iterable[Array]:
    count, texts = 0, [np.empty(0, STRING)]
    for chunk in chunks:
        chunk = _as_array(name, chunk)
        if _code_of(chunk.dtype) != to_code(dtype):
            raise InvalidArgumentError(f"tensor {name!r} is {dtype}, but a chunk is {chunk.dtype}")
        count += chunk.size
        if dtype == STRING:  # every length is stored before any string
            texts.append(chunk.ravel())
        else:
            yield chunk
    if count != math.prod(shape):
        raise InvalidArgumentError(
            f"tensor {name!r} has shape {shape}, but its chunks hold {count:,} elements"
        )
    if dtype == STRING:
        yield np.concatenate(texts)


def _append(sink: Sink, offset: int, chunks: Iterable[Array]) -> tuple[int, int]:
    """The size and CRC of what was written."""
    size = crc = 0
    for chunk in chunks:
        data = DataFile([chunk], offset + size)
        for task in data.tasks(sink):
            task()
        ((_, chunk_size, chunk_crc),) = data.written()
        crc, size = combine([(crc, size), (chunk_crc, chunk_size)]), size + chunk_size
    return size, crc


def _write_bundles(bundles: Sequence[tuple[Destination, "_Bundle"]]) -> None:
    if not all(storage_for(destination.data).can_rename for destination, _ in bundles):
        run_all([functools.partial(_write_in_order, *each) for each in bundles], _MAX_UPLOADS)
        return
    for first in range(0, len(bundles), _MAX_OPEN_FILES):
        _write_side_by_side(bundles[first : first + _MAX_OPEN_FILES])


def _write_in_order(destination: Destination, bundle: "_Bundle") -> None:
    with closing(storage_for(destination.data).create(destination.data)) as sink:
        if isinstance(sink, Upload):
            sink.expect(bundle.data.size)
        for task in bundle.data.tasks(sink):
            task()
        bundle.finish(sink, destination.index)


def _write_side_by_side(bundles: Sequence[tuple[Destination, "_Bundle"]]) -> None:
    with ExitStack() as sinks:
        writes, finishes = [], []
        for (data, index), bundle in bundles:
            sink = sinks.enter_context(closing(storage_for(data).create(data)))
            writes.append(bundle.data.tasks(sink))
            finishes.append(functools.partial(bundle.finish, sink, index))
        # In turns, since a file system lets only one thread at a time extend a file.
        turns = range(max(map(len, writes)))
        run_all([tasks[turn] for turn in turns for tasks in writes if turn < len(tasks)])
        run_all(finishes)


class _Bundle:
    """Pieces that have been checked, with their keys and their places in the data file."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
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

    def finish(self, sink: Sink, index: str) -> None:
        """The index comes last, so that it vouches for the data."""
        entries = dict(self._lists)
        for (key, head), written in zip(self._stored, self.data.written(), strict=True):
            entries[key] = head + _place(*written)
        sink.sync()
        write_new_file(index, encode_index(entries, 1, NATIVE_BIG_ENDIAN))


def _place(offset: int, size: int, crc: int) -> bytes:
    return BundleEntryProto(offset=offset, size=size, crc32c=mask(crc)).SerializeToString()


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
