"""Reads PyTorch's checkpoints.

A piece's headers say where its bytes are and in what order, so each call first parses those of all
its pieces at once. Most pieces then turn out to be plain extents. The others are views.
"""

import bisect
import copy
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from cluster.checkpoint.formats.torch.contents import Contents, Entry, Piece, Pieces
from cluster.checkpoint.formats.torch.ranges import REQUESTS, parse_all
from cluster.checkpoint.formats.torch.records import Located
from cluster.checkpoint.formats.torch.views import Storage
from cluster.checkpoint.pieces.data_in import Coded, Location, naming
from cluster.checkpoint.pieces.indexing import window_of
from cluster.checkpoint.pieces.tiling import Tiling, fits, split, uncut
from cluster.checkpoint.reader import Needs, Reader, StoredTensor, TensorInfo
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, as_array_dtype
from cluster.core.errors import Error
from cluster.storage.base import Files

# Of a view that is held while it is streamed. A transposed one takes a pass over its storage each.
BAND_BYTES = 64 << 20
_PIECES_AHEAD = 4096  # for the calls that go through all tensors in turn


class TorchReader(Reader):
    """Reads torch.save files."""

    format = "torch.save"

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents.files[0])
        self._contents, self._names = contents, sorted(contents.entries)
        self._way: Files | None = None
        self._cuts_views = False
        self._located: dict[Piece, Located | Error] = {}
        self._storages: dict[tuple[str, int], Storage] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_located": {}, "_storages": {}}

    def keys(self) -> list[str]:
        return list(self._names)

    def files(self) -> list[str]:
        return list(self._contents.files)

    @property
    def has_checksums(self) -> bool:
        """Whether all that has been read so far had any."""
        found = (each for each in list(self._located.values()) if isinstance(each, Located))
        return self._contents.has_checksums and all(x.storage.masked_crc is not None for x in found)

    def subset(self, needs: Needs) -> Reader:
        entries: dict[str, Entry] = {}
        tilings: dict[tuple[Box, ...], Tiling] = {}
        for name, positions in needs.items():
            if isinstance(entry := self._contents.entries[name], Pieces):
                cuts = tuple(entry.tiling.pieces[at] for at in positions)
                tiling = tilings.setdefault(cuts, Tiling(list(cuts)))
                entry = Pieces(entry.info, tiling, [entry.pieces[at] for at in positions])
            entries[name] = entry
        return type(self)(self._contents._replace(entries=entries, files=[self.path]))

    def through(self, files: Files) -> Reader:
        twin = copy.copy(self)
        twin._way = files
        return twin

    def read(self, name: str, index: Any = None) -> Array:
        box, _ = window_of(index, self.info(name).shape, name)
        return Reader.read(self._prepared([(name, box)], REQUESTS), name, index)

    def read_into(self, requests: Iterable[tuple[str, Box, Array]], cast: bool = False) -> None:
        requests = list(requests)
        Reader.read_into(self._prepared([each[:2] for each in requests], 0), requests, cast)

    def stream(self, name: str, piece: Box, chunk_bytes: int) -> Iterator[tuple[Box, Array]]:
        is_piece = piece in self.tiling(name).positions
        if is_piece and self._locate([(name, piece)], REQUESTS):
            yield from self._in_bands(name, piece, chunk_bytes)
        else:
            yield from super().stream(name, piece, chunk_bytes)

    def chunks(self, name: str, chunk_bytes: int) -> Iterator[tuple[Box, Array]]:
        whole = boxes.whole(self.info(name).shape)
        self.check_sizes(name)
        if self._locate([(name, whole)], 0):
            yield from self._in_bands(name, whole, chunk_bytes)
        else:
            yield from super().chunks(name, chunk_bytes)

    def check_sizes(self, name: str) -> None:
        self._locate([(name, boxes.whole(self.info(name).shape))], _PIECES_AHEAD)
        super().check_sizes(name)

    def _find(self, name: str) -> StoredTensor | None:
        match self._contents.entries.get(name):
            case None:
                return None
            case Error() as error:
                raise copy.copy(error)  # the one that is kept must hold no frames
            case Pieces(info, tiling, pieces):
                parts = list(zip(pieces, tiling.pieces, tiling.pieces, strict=True))
                if self._cuts_views and any(map(self._is_view, pieces)) and not tiling.overlap:
                    parts = [(p, at, cut) for p, at, _ in parts for cut in self._cuts(p, at)]
                    tiling = Tiling([cut for _, _, cut in parts])
                return StoredTensor(info, tiling, lambda at: self._location(*parts[at]))
            case value:
                info = TensorInfo(value.shape, value.dtype)
                return StoredTensor(info, uncut(value.shape), lambda _: Coded(None, value.flatten))

    def _locate(self, windows: list[tuple[str, Box]], ahead: int) -> bool:
        """Parses the headers of the pieces that the windows touch, and says if any is a view.

        If that takes a request, it goes on to the next tensors, up to `ahead` pieces in all.
        """
        touched = [piece for name, box in windows for piece, _ in self._touched(name, box)]
        if new := [piece for piece in touched if piece not in self._located]:
            later = self._pieces_after(windows[-1][0])
            new += itertools.islice(later, max(0, ahead - len(new)))
            self._parse(new)
        return any(map(self._is_view, touched))

    def _parse(self, pieces: list[Piece]) -> None:
        unknown = (piece for piece in pieces if piece not in self._located)
        self._located |= parse_all(unknown, lambda piece, file: piece.locate(file), self._way)

    def _touched(self, name: str, box: Box) -> list[tuple[Piece, Box]]:
        info, entry = self.info(name), self._contents.entries[name]
        if not (isinstance(entry, Pieces) and fits(box, info.shape)):
            return []
        positions, _ = entry.tiling.covering(box)
        return [(entry.pieces[at], entry.tiling.pieces[at]) for at in positions]

    def _pieces_after(self, name: str) -> Iterator[Piece]:
        for at in range(bisect.bisect_right(self._names, name), len(self._names)):
            if isinstance(entry := self._contents.entries[self._names[at]], Pieces):
                yield from entry.pieces

    def _is_view(self, piece: Piece) -> bool:
        located = self._located.get(piece)
        return isinstance(located, Located) and located.as_extent() is None

    def _prepared(self, windows: list[tuple[str, Box]], ahead: int) -> Self:
        """A reader for these windows, in which each view is cut into pieces of bounded size."""
        if not self._locate(windows, ahead):
            return self
        twin = copy.copy(self)
        twin._cuts_views, twin._located, twin._storages = True, self._located, self._storages
        return twin

    def _cuts(self, piece: Piece, box: Box) -> list[Box]:
        if not self._is_view(piece):
            return [box]
        return [_moved(cut, box, 1) for cut in self._get(piece).view.cuts()]

    def _get(self, piece: Piece) -> Located:
        if isinstance(located := self._located[piece], Error):
            raise copy.copy(located)
        return Located(located.storage._replace(files=self._way), located.view)

    def _location(self, piece: Piece, box: Box, part: Box) -> Location:
        """That of `part`, which is all of the piece's `box` unless the piece is a view."""
        if piece not in self._located:
            self._parse([piece])
        located = self._get(piece)
        return located.as_extent() or Coded(None, partial(self._load, located, box, part))

    def _load(self, located: Located, box: Box, part: Box) -> Array:
        values = np.empty(boxes.shape_of(part), located.view.dtype)
        self._gather(located, box, part, values)
        return values.reshape(-1)

    def _gather(self, located: Located, box: Box, part: Box, into: Array) -> None:
        storage = self._storages.setdefault(located.storage[:2], Storage(located.storage))
        storage.gather(located.view, _moved(part, box, -1), into)

    def _in_bands(self, name: str, window: Box, chunk_bytes: int) -> Iterator[tuple[Box, Array]]:
        """Row-major chunks of a window that holds views."""
        dtype = as_array_dtype(self.info(name).dtype)
        chunks = split(window, max(1, chunk_bytes // dtype.itemsize))
        for band, members in _bands(chunks, BAND_BYTES // dtype.itemsize):
            values = self._allocate(name, band)
            with naming(name):
                for piece, box in self._touched(name, band):
                    part = boxes.overlap(box, band)
                    assert part is not None
                    self._gather(self._get(piece), box, part, values[boxes.index(part, band)])
            for chunk in members:
                yield chunk, values if chunk == band else values[boxes.index(chunk, band)].copy()
            del values


class DistributedReader(TorchReader):
    """Reads a distributed checkpoint."""

    format = "DCP"


def _moved(box: Box, origin: Box, sign: int) -> Box:
    pairs = zip(box, origin, strict=True)
    return tuple((start + sign * by, stop + sign * by) for (start, stop), (by, _) in pairs)


def _bands(chunks: Iterator[Box], limit: int) -> Iterator[tuple[Box, list[Box]]]:
    """Runs of chunks that make up a box of at most `limit` elements, each with that box."""
    band = next(chunks)
    members = [band]
    for chunk in chunks:
        both = tuple((min(a, c), max(b, d)) for (a, b), (c, d) in zip(band, chunk, strict=True))
        if boxes.size_of(band) + boxes.size_of(chunk) == boxes.size_of(both) <= limit:
            band = both
            members.append(chunk)
        else:
            yield band, members
            band, members = chunk, [chunk]
    yield band, members
