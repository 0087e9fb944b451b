"""Writes the parts of a bundle. The `commit` package makes them a checkpoint."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from cluster.checkpoint.formats.bundle import tensor_slices
from cluster.checkpoint.formats.bundle.entries import form_of, head, place
from cluster.checkpoint.formats.bundle.reader import NATIVE_BIG_ENDIAN, encode_index
from cluster.checkpoint.pieces.checksum import combine
from cluster.checkpoint.pieces.data_out import DataFile
from cluster.checkpoint.pieces.threads import THREADS, in_one_round_trip, run_all
from cluster.core.boxes import Box
from cluster.core.dtypes import STRING, Array, DType, Shape, as_array, as_dtype, to_code
from cluster.core.errors import InvalidArgumentError
from cluster.storage.base import Files, Sink
from cluster.storage.files import storage_for, write_new_file

_MAX_OPEN_FILES = 64
_MAX_UPLOADS = 8
_DISK_BATCH_BYTES = 5 << 19  # with one chunk more, it still fits a direct write's staging buffer
_DISK_THREADS = min(THREADS, 8)  # each holds a batch and a staging buffer


class Destination(NamedTuple):
    """The two new files of one part."""

    data: str
    index: str  # type: ignore[assignment]


class Piece(NamedTuple):
    """`array` holds the part `box` of the tensor `name`, whose full shape is `shape`."""

    name: str
    shape: Shape
    box: Box
    array: Array


class TensorGroup(NamedTuple):
    """The same part of many tensors of one shape and dtype. It saves work for each."""

    names: Sequence[str]
    shape: Shape
    box: Box
    arrays: Sequence[Array]


def write_parts(
    parts: Mapping[Destination, Sequence[Piece | TensorGroup]],
    with_nans: set[str] | None = None,
    files: Files | None = None,
) -> dict[Destination, int]:
    """Creates each part's two files, durably, and gives its data bytes. Commits nothing.

    The names of the tensors that hold a NaN are added to `with_nans`, if it is given.
    """
    bundles = [(at, Part(pieces, with_nans is not None)) for at, pieces in parts.items()]
    write_checked(bundles, files)
    if with_nans is not None:
        with_nans.update(each.names[at] for _, each in bundles for at in each.data.with_nans())
    return {destination: bundle.data.size for destination, bundle in bundles}


def write_streams(
    destination: Destination, tensors: Iterable[tuple[str, Shape, DType, Iterable[Array]]]
) -> None:
    """One part, of tensors that come as a name, a shape, a dtype and row-major chunks."""
    entries: dict[bytes, bytes] = {}
    with closing(storage_for(destination.data).create(destination.data)) as sink:
        offset = 0
        for name, shape, dtype, chunks in tensors:
            key = _key_of(name)
            if key in entries:
                raise InvalidArgumentError(f"two tensors are named {name!r}: rename one")
            size, crc = _append(sink, offset, _checked_chunks(name, shape, dtype, chunks))
            entries[key] = head(to_code(dtype), tuple(shape)) + place(offset, size, crc)
            offset += size
        sink.sync()
    write_new_file(destination.index, encode_index(entries, 1, NATIVE_BIG_ENDIAN))


def _checked_chunks(
    name: str, shape: Shape, dtype: DType, chunks: Iterable[Array]
) -> Iterable[Array]:
    count, texts = 0, [np.empty(0, STRING)]
    for chunk in chunks:
        chunk = stored_array(name, chunk)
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


def write_checked(
    bundles: Sequence[tuple[Destination, "Part"]], files: Files | None = None
) -> None:
    if not bundles:
        return
    files = files or storage_for(bundles[0][0].data)
    if not files.takes_any_order:
        run_all(
            [functools.partial(_write_in_order, files, *each) for each in bundles], _MAX_UPLOADS
        )
        return
    for first in range(0, len(bundles), _MAX_OPEN_FILES):
        _write_side_by_side(files, bundles[first : first + _MAX_OPEN_FILES])


def _write_in_order(files: Files, destination: Destination, bundle: "Part") -> None:
    with closing(files.create(destination.data)) as sink:
        sink.expect(bundle.data.size)
        for task in bundle.data.tasks(sink):
            task()
        bundle.finish(files, sink, destination.index)


def _write_side_by_side(files: Files, bundles: Sequence[tuple[Destination, "Part"]]) -> None:
    with ExitStack() as sinks:
        writes, finishes = [], []
        for (data, index), bundle in bundles:
            sink = sinks.enter_context(closing(files.create(data)))
            sink.expect(bundle.data.size)
            writes.append(bundle.data.tasks(sink, _DISK_BATCH_BYTES))
            finishes.append(functools.partial(bundle.finish, files, sink, index))
        # In turns, since some file systems let only one thread at a time write to a file.
        turns = range(max(map(len, writes)))
        spans = [tasks[turn] for turn in turns for tasks in writes if turn < len(tasks)]
        run_all(spans, _DISK_THREADS)
        run_all(finishes)


class Part:
    """Pieces that have been checked, with their keys and their places in the data file."""

    def __init__(self, pieces: Sequence[Piece | TensorGroup], seeks_nans: bool = False) -> None:
        self._lists: dict[bytes, bytes] = {}  # the entries that list a tensor's slices
        self._keys: list[bytes] = []  # of each array in the file
        self._heads: list[bytes] = []  # of their entries
        self._arrays: list[Array] = []
        self.names: list[str] = []  # of their tensors
        groups: dict[tuple[str, ...], list[TensorGroup]] = {}
        for each in pieces:
            if isinstance(each, Piece):
                each = TensorGroup(
                    [each.name], each.shape, each.box, [stored_array(each.name, each.array)]
                )
            groups.setdefault(tuple(each.names), []).append(each)
        assert sum(map(len, groups)) == len(set().union(*groups)), "a tensor is in one group"
        for names, group in groups.items():
            self._add(names, group)
        self.data = DataFile(self._arrays, seeks_nans=seeks_nans)

    def _add(self, names: Sequence[str], group: list[TensorGroup]) -> None:
        """Takes all the pieces of these tensors."""
        shape, dtype = tuple(group[0].shape), group[0].arrays[0].dtype
        stems, code, held = list(map(_key_of, names)), _code_of(dtype), []
        for each in group:
            ((found, block),) = {(array.dtype, array.shape) for array in each.arrays}
            if tuple(each.shape) != shape or _code_of(found) != code:
                raise InvalidArgumentError(
                    f"pieces of tensor {names[0]!r} disagree: {dtype} {shape} "
                    f"and {found} {each.shape}"
                )
            held.append(block)
        try:
            form = form_of(code, shape, tuple([each.box for each in group]), tuple(held))
        except ValueError as error:
            raise InvalidArgumentError(f"cannot save tensor {names[0]!r}: {error}") from None
        if form.listing:
            self._lists.update(dict.fromkeys(stems, form.listing))
            stems = list(map(tensor_slices.piece_stem, stems))
        for position, suffix, start in form.stored:
            self._keys += [stem + suffix for stem in stems]
            self._heads += [start] * len(stems)
            self._arrays += group[position].arrays
            self.names += names

    def finish(self, files: Files, sink: Sink, index: str) -> None:
        """On a disk the index comes last, so that it vouches for the data. An object is whole."""
        entries = dict(self._lists)
        for key, start, written in zip(self._keys, self._heads, self.data.written(), strict=True):
            entries[key] = start + place(*written)
        content = encode_index(entries, 1, NATIVE_BIG_ENDIAN)
        in_one_round_trip(
            index, (sink.sync, functools.partial(write_new_file, index, content, files))
        )


@functools.cache
def _code_of(dtype: np.dtype[Any]) -> int:
    return to_code(as_dtype(dtype))


def stored_array(name: str, value: Any) -> Array:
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
        key = tensor_slices.encode_name(name) if isinstance(name, str) else b""
    except UnicodeEncodeError:
        key = b""
    if not key or not key[0] or not (name.isascii() or tensor_slices.decode_name(key) == name):
        raise InvalidArgumentError(
            f"{name!r} cannot name a tensor: use text that is not empty and does not start with NUL"
        )
    return key
