"""Who reads which stored piece. Rank 0 plans for all, and tells each rank only its own duties.

A checksum covers a whole piece, so whoever reads any of it reads all of it. Where ranks can send
each other tensors, a piece that more than two of them need is read by one, which passes it on.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cluster.checkpoint.pieces.tiling import Tiling
from cluster.checkpoint.reader import Reader
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import as_array_dtype
from cluster.core.errors import DataLossError

MOST_READERS = 2


@dataclass(eq=False)
class Takers:
    """The ranks that want each box of a tensor."""

    ranks: dict[Box, list[int]]

    def __reduce__(self) -> tuple[object, ...]:
        return Takers, (self.ranks,)

    @cached_property
    def _tiling(self) -> Tiling:
        return Tiling([box for box in self.ranks if boxes.size_of(box)])

    def touching(self, piece: Box) -> Iterable[Box]:
        tiling = self._tiling
        if piece in tiling.positions and tiling.overlap is None:
            return [piece]
        return (tiling.pieces[position] for position in tiling.touching(piece))

    def at_most(self, piece: Box, most: float) -> set[int] | None:
        """The ranks that want some of `piece`, or None if they are more."""
        found: set[int] = set()
        for box in self.touching(piece):
            if len(self.ranks[box]) > most:
                return None
            found.update(self.ranks[box])
            if len(found) > most:
                return None
        return found


@dataclass(slots=True)
class Duties:
    """One rank's. Tensors go by their numbers; of one that is not passed on, it reads its boxes."""

    needs: dict[str, Sequence[int]] = field(default_factory=dict)  # by stored name
    for_itself: dict[int, list[Box]] = field(default_factory=dict)  # by place in `passed_on`
    for_others: list[tuple[int, Box]] = field(default_factory=list)


class RestorePlan:
    """Assigns each stored piece to its readers. With `can_pass`, O(pieces)."""

    def __init__(self, reader: Reader, names: Sequence[str], ranks: int, can_pass: bool) -> None:
        """`names` are the stored ones, by the tensors' numbers. One may be wanted twice."""
        self.duties = [Duties() for _ in range(ranks)]
        self.passed_on: list[tuple[list[int], Takers]] = []  # in part, at least
        self._reader, self._names = reader, names
        self._most = MOST_READERS if can_pass else math.inf
        self._burdens = [(0, rank) for rank in range(ranks)]  # a heap, of bytes to pass on

    def add(self, numbers: Sequence[int], takers: Takers) -> None:
        """Tensors that are wanted alike."""
        stored_alike: dict[object, list[int]] = {}
        for number in numbers:
            name = self._names[number]
            key = self._reader.info(name), self._reader.tiling(name)
            stored_alike.setdefault(key, []).append(number)
        for alike in stored_alike.values():
            self._add_alike(alike, takers)

    def _add_alike(self, numbers: list[int], takers: Takers) -> None:
        first = self._names[numbers[0]]
        info, tiling = self._reader.info(first), self._reader.tiling(first)
        if missing := math.prod(info.shape) - tiling.size:
            raise DataLossError(
                f"{self._reader.path} lacks {missing:,} elements of tensor {first!r}: "
                "merge in every part of the save, or restore an earlier checkpoint"
            )
        direct: dict[int, list[int]] = {}
        passed_on, itemsize = [], as_array_dtype(info.dtype).itemsize
        for position, piece in enumerate(tiling.pieces):
            if (readers := takers.at_most(piece, self._most)) is None:
                passed_on.append((position, piece, boxes.size_of(piece) * itemsize))
            for rank in readers or ():
                direct.setdefault(rank, []).append(position)
        if passed_on:
            for rank, positions in direct.items():
                pieces = [tiling.pieces[at] for at in positions]
                self.duties[rank].for_itself[len(self.passed_on)] = pieces
            self.passed_on.append((numbers, takers))
        for number in numbers:
            name, needs = self._names[number], self._deal(number, passed_on, direct)
            for rank, positions in needs.items():
                known = self.duties[rank].needs
                known[name] = sorted({*known[name], *positions}) if name in known else positions

    def _deal(
        self, number: int, passed_on: list[tuple[int, Box, int]], direct: dict[int, list[int]]
    ) -> dict[int, list[int]]:
        """Each piece goes to the nearest rank, or else to the one with least to pass on so far."""
        needs = {rank: list(each) for rank, each in direct.items()} if passed_on else direct
        for position, piece, size in passed_on:
            if (rank := self._reader.nearest_rank(self._names[number], position)) is None:
                burden, rank = self._burdens[0]
                heapq.heapreplace(self._burdens, (burden + size, rank))
            self.duties[rank].for_others.append((number, piece))
            needs.setdefault(rank, []).append(position)
        return needs
