"""What the readers of all formats share: windows, and the pieces that make them up."""

import difflib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from cluster.checkpoint.pieces.arena import aligned
from cluster.checkpoint.pieces.cursors import Cursor, side_by_side
from cluster.checkpoint.pieces.data_in import (
    Extent,
    Location,
    check_apart,
    damaged,
    naming,
    read_all,
    with_name,
)
from cluster.checkpoint.pieces.delivery import Wanted
from cluster.checkpoint.pieces.indexing import window_of
from cluster.checkpoint.pieces.threads import run_all
from cluster.checkpoint.pieces.tiling import Tiling, describe, shape_within, split
from cluster.core import boxes, errors
from cluster.core.boxes import Box
from cluster.core.dtypes import STRING, Array, DType, Opaque, Shape, name_of
from cluster.core.limits import check_fits
from cluster.storage.base import Files

Needs: TypeAlias = Mapping[str, Sequence[int]]  # by tensor, positions among its pieces
_Plan: TypeAlias = dict[tuple[str, int], tuple[Location, Wanted]]
_MAX_NAMES_TO_SUGGEST_FROM = 2000


@dataclass(frozen=True, slots=True)
class TensorInfo:
    shape: Shape
    dtype: DType


class StoredTensor(NamedTuple):
    info: TensorInfo
    tiling: Tiling
    # From a position in the tiling. It refuses a piece that is larger than its file can hold.
    locate: Callable[[int], Location]


class Reader(ABC):
    """An open checkpoint. Threads may share it. It keeps no file open between calls."""

    format: ClassVar[str]

    def __init__(self, path: str) -> None:
        self.path = path
        self._tensors: dict[str, StoredTensor] = {}

    @abstractmethod
    def keys(self) -> list[str]:
        """The names of the tensors."""

    @abstractmethod
    def files(self) -> list[str]:
        """The files that make up the checkpoint."""

    @abstractmethod
    def _find(self, name: str) -> StoredTensor | None: ...

    @abstractmethod
    def subset(self, needs: Needs) -> "Reader":
        """A reader that pickles, and that can read at least those pieces without the index."""

    @abstractmethod
    def through(self, files: Files) -> "Reader":
        """The same checkpoint, whose files are opened by `files`."""

    def nearest_rank(self, name: str, position: int) -> int | None:
        """The rank that can read that piece at less cost than others, if there is one."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tensors": {}}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._tensors.clear()

    def __repr__(self) -> str:
        return f"<checkpoint {self.path!r}>"

    def info(self, name: str) -> TensorInfo:
        return self._tensor(name).info

    def pieces(self, name: str) -> list[Box]:
        """The boxes in which the tensor is stored."""
        return list(self._tensor(name).tiling.pieces)

    def tiling(self, name: str) -> Tiling:
        return self._tensor(name).tiling

    def read(self, name: str, index: Any = None) -> Array:
        """The tensor, or the part that `index` selects with slices, integers and `...`."""
        info = self.info(name)
        box, selection = window_of(index, info.shape, name)
        plan: _Plan = {}
        # First, so that a false size is not allocated.
        wanted = self._add_to_plan(plan, name, self._tensor(name), box)
        if len(plan) > 1:
            with naming(name):
                check_apart(self.path, (location for location, _ in plan.values()))
        array = self._allocate(name, box)
        for piece in wanted:
            piece.add(box, array)
        _carry_out(plan)
        return array if selection is None else np.array(array[selection], order="C", copy=None)

    def read_into(self, requests: Iterable[tuple[str, Box, Array]], cast: bool = False) -> None:
        """Fills each array with its box of its tensor, reading each stored piece at most once.

        If this raises, the arrays hold unchecked bytes and must be dropped.
        """
        plan: _Plan = {}
        for name, box, array in requests:
            tensor = self._tensor(name)
            info = tensor.info
            if (shape := shape_within(box, info.shape)) is None:
                raise errors.InvalidArgumentError(
                    f"{describe(box)} is outside tensor {name!r}, whose shape is {info.shape}"
                )
            for piece in self._add_to_plan(plan, name, tensor, box):
                piece.add(box, array)
            fits_dtype = cast or array.dtype == info.dtype
            if array.shape != shape or not fits_dtype or not array.flags.writeable:
                raise errors.InvalidArgumentError(
                    f"{describe(box)} of tensor {name!r} needs a writable {name_of(info.dtype)} "
                    f"array of shape {shape}; this one is {name_of(array.dtype)} {array.shape}"
                )
        _carry_out(plan)

    def stream(self, name: str, piece: Box, chunk_bytes: int) -> Iterator[tuple[Box, Array]]:
        """One of `pieces(name)`, read once, as fresh row-major chunks with their boxes.

        Its checksum is tested before the last chunk, so trust none until that one has come.
        Strings come in one chunk. So do variants, as a digest of each element.
        """
        tensor = self._tensor(name)
        if (position := tensor.tiling.positions.get(piece)) is None:
            raise errors.InvalidArgumentError(
                f"{describe(piece)} is not a stored piece of tensor {name!r}: pieces() lists them"
            )
        dtype, size = _array_dtype(tensor.info), boxes.size_of(piece)
        with naming(name):
            location = tensor.locate(position)
        if not size:
            self._allocate(name, piece)
        limit = size if dtype == STRING else chunk_bytes // dtype.itemsize
        with closing(Cursor(name, piece, dtype, location)) as cursor:
            for box in split(piece, max(1, limit)):
                yield box, cursor.take(box)

    def chunks(self, name: str, chunk_bytes: int) -> Iterator[tuple[Box, Array]]:
        """Like `stream`, but for the whole tensor, however it is cut. Each piece is read once."""
        info, located = self.info(name), self._locate_all(name)
        whole, dtype = boxes.whole(info.shape), _array_dtype(info)
        if 0 in info.shape:
            yield whole, self._allocate(name, whole)
            return
        cursors = [Cursor(name, box, dtype, location) for box, location in located]
        limit = boxes.size_of(whole) if dtype == STRING else chunk_bytes // dtype.itemsize
        yield from side_by_side(cursors, whole, dtype, max(1, limit))

    def check_sizes(self, name: str) -> None:
        """Raises unless the files have room for all of the tensor. It reads no data."""
        self._locate_all(name)

    def _locate_all(self, name: str) -> list[tuple[Box, Location]]:
        tensor = self._tensor(name)
        whole = boxes.whole(tensor.info.shape)
        if not boxes.size_of(whole):
            self._allocate(name, whole)
        positions = self._covering(name, tensor.tiling, whole)
        with naming(name):
            located = [(tensor.tiling.pieces[at], tensor.locate(at)) for at in positions]
            check_apart(self.path, (location for _, location in located))
        return located

    def _allocate(self, name: str, box: Box) -> Array:
        info = self.info(name)
        try:
            dtype = _array_dtype(info)
            check_fits(boxes.size_of(box) * dtype.itemsize)
            return aligned(boxes.shape_of(box), dtype)
        except ValueError:
            raise with_name(name, damaged(self.path, f"no array has shape {info.shape}")) from None
        except MemoryError:
            raise errors.ResourceExhaustedError(
                f"{describe(box)} of tensor {name!r} does not fit in memory: read it in windows"
            ) from None

    def _tensor(self, name: str) -> StoredTensor:
        if tensor := self._tensors.get(name):
            return tensor
        try:
            tensor = self._find(name) if isinstance(name, str) else None
            if tensor and (pair := tensor.tiling.overlap):
                raise damaged(self.path, f"{describe(pair[0])} overlaps {describe(pair[1])}")
        except errors.Error as error:
            raise with_name(name, error) from error.__cause__
        if tensor is None:
            names = itertools.islice(self.keys(), _MAX_NAMES_TO_SUGGEST_FROM)
            close = difflib.get_close_matches(str(name), list(names), n=1)
            cure = f"did you mean {close[0]!r}?" if close else "keys() lists those it has"
            raise errors.NotFoundError(f"{self.path} has no tensor {name!r}: {cure}")
        self._tensors[name] = tensor
        return tensor

    def _add_to_plan(self, plan: _Plan, name: str, tensor: StoredTensor, box: Box) -> list[Wanted]:
        if isinstance(tensor.info.dtype, Opaque):
            raise errors.UnimplementedError(
                f"tensor {name!r} in {self.path} is a {tensor.info.dtype}, which holds no array: "
                "only TensorFlow can restore it"
            )
        wanted = []
        for position in self._covering(name, tensor.tiling, box):
            if (read := plan.get((name, position))) is None:
                try:
                    location = tensor.locate(position)
                except errors.Error as error:
                    raise with_name(name, error) from error.__cause__
                read = location, Wanted(name, tensor.tiling.pieces[position], tensor.info.dtype)
                plan[name, position] = read
            wanted.append(read[1])
        return wanted

    def _covering(self, name: str, tiling: Tiling, box: Box) -> list[int]:
        positions, missing = tiling.covering(box)
        if missing:
            raise errors.DataLossError(
                f"{self.path} lacks {missing:,} elements of {describe(box)} of tensor {name!r}: "
                "merge in every part of the save, or read only what was saved"
            )
        return positions


def _array_dtype(info: TensorInfo) -> np.dtype[Any]:
    return STRING if isinstance(info.dtype, Opaque) else info.dtype


def _carry_out(plan: _Plan) -> None:
    raw, decoded = [], []
    for location, wanted in plan.values():
        if isinstance(location, Extent):
            raw.append((location, wanted))
        else:
            decoded.append(partial(_decode, location.load, wanted))
    read_all(raw)
    run_all(decoded)


def _decode(load: Callable[[], Array], wanted: Wanted) -> None:
    with naming(wanted.name):
        values = load()
    chunk = wanted.as_one_chunk()
    wanted.deliver(chunk, values.reshape(chunk.shape))


STREAM_BYTES = 8 << 20  # of one tensor that is in memory at a time


def bytes_of(info: TensorInfo) -> int | None:
    """None for strings and variants, whose size does not follow from their shape."""
    if isinstance(info.dtype, Opaque) or info.dtype == STRING:
        return None
    return math.prod(info.shape) * info.dtype.itemsize
