"""Geometry of the pieces of one tensor."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np

from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape

_FEW = 16  # below this many pieces, a Python loop beats NumPy
_WINDOWS_REMEMBERED = 16  # a host asks for one for each of its devices
_MAX_CUTS = 16  # nested; in a spiral each cut would sort all the pieces to part off just one


def split(box: Box, limit: int) -> Iterator[Box]:
    """Cuts `box` into parts of at most `limit` elements that follow on in row-major order."""
    size = boxes.size_of(box)
    if size <= limit:
        yield box
        return
    (start, stop), rest = box[0], box[1:]
    rows = limit // (size // (stop - start))
    for row in range(start, stop, rows or 1):
        if rows:
            yield ((row, min(row + rows, stop)), *rest)
        else:
            yield from (((row, row + 1), *part) for part in split(rest, limit))


def find_overlap(pieces: Sequence[Box]) -> tuple[Box, Box] | None:
    """Two pieces that share an element, if there are any.

    Grids take linear time. Other sets are parted along straight cuts, and only what no cut
    separates is compared pair by pair.
    """
    if len(pieces) < 2 or _is_grid(pieces):
        return None
    groups = [(0, [box for box in pieces if boxes.size_of(box)])]
    while groups:
        depth, group = groups.pop()
        if len(group) < 2:
            continue
        cuts = (_cut(group, axis) for axis in range(len(group[0])) if depth < _MAX_CUTS)
        if parts := next((parts for parts in cuts if len(parts) > 1), None):
            groups += [(depth + 1, part) for part in parts]
            continue
        tiling = Tiling(group)
        for position, box in enumerate(group):
            for other in tiling.touching(box):
                if other != position:
                    return box, group[other]
    return None


def _is_grid(pieces: Sequence[Box]) -> bool:
    return len(set(pieces)) == len(pieces) and all(
        before[1] <= after[0]
        for ranges in zip(*pieces, strict=True)
        for before, after in itertools.pairwise(sorted(set(ranges)))
    )


def _cut(pieces: list[Box], axis: int) -> list[list[Box]]:
    parts: list[list[Box]] = []
    reach = 0
    for box in sorted(pieces, key=lambda box: box[axis]):
        start, stop = box[axis]
        if start >= reach:
            parts.append([])
        parts[-1].append(box)
        reach = max(reach, stop)
    return parts


class Tiling:
    """Finds the pieces that a window touches. Tensors that are cut alike may share one."""

    def __init__(self, pieces: list[Box]) -> None:
        self.pieces = pieces
        self._covers: dict[Box, tuple[list[int], int]] = {}

    @cached_property
    def overlap(self) -> tuple[Box, Box] | None:
        return find_overlap(self.pieces)

    @cached_property
    def size(self) -> int:
        return sum(map(boxes.size_of, self.pieces))

    def covering(self, window: Box) -> tuple[list[int], int]:
        """The pieces to read for `window`, and how many elements they lack, if none overlap."""
        if (position := self.positions.get(window)) is not None:
            return [position], 0
        if (cover := self._covers.get(window)) is None:
            positions = self.touching(window)
            shared = (boxes.overlap(self.pieces[position], window) for position in positions)
            found = sum(boxes.size_of(box) for box in shared if box is not None)
            if len(self._covers) >= _WINDOWS_REMEMBERED:
                self._covers.clear()
            cover = self._covers[window] = positions, boxes.size_of(window) - found
        return cover

    @cached_property
    def positions(self) -> dict[Box, int]:
        return {box: position for position, box in enumerate(self.pieces)}

    @cached_property
    def _bounds(self) -> Array:
        shape = (len(self.pieces), len(self.pieces[0]), 2)
        return np.array(self.pieces, np.int64).reshape(shape).transpose(1, 2, 0).copy()

    def touching(self, window: Box) -> list[int]:
        if len(self.pieces) < _FEW:
            return [
                position
                for position, box in enumerate(self.pieces)
                if boxes.overlap(box, window) is not None
            ]
        touched = np.ones(len(self.pieces), bool)
        for (start, stop), (starts, stops) in zip(window, self._bounds, strict=True):
            touched &= np.maximum(starts, start) < np.minimum(stops, stop)
        positions: list[int] = np.flatnonzero(touched).tolist()
        return positions


@lru_cache(maxsize=1 << 10)
def uncut(shape: Shape) -> Tiling:
    return Tiling([boxes.whole(shape)])


def fits(box: Box, shape: Shape) -> bool:
    return shape_within(box, shape) is not None


@lru_cache(maxsize=1 << 14)
def shape_within(box: Box, shape: Shape) -> Shape | None:
    """The shape of `box`, or None if it is not inside a tensor of `shape`."""
    is_inside = len(box) == len(shape) and all(
        0 <= start <= stop <= size for (start, stop), size in zip(box, shape, strict=True)
    )
    return boxes.shape_of(box) if is_inside else None


def describe(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"
