"""Which part of a stored piece goes where, among the arrays that want some of it."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cluster.checkpoint.pieces.tiling import split
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape


class Part(NamedTuple):
    """What one target takes of a chunk."""

    target: int
    in_target: Any
    in_chunk: Any
    is_whole: bool  # all of the chunk


class Chunk(NamedTuple):
    """Elements of a piece that follow on in its file, and that one call reads."""

    shape: Shape
    size: int
    parts: tuple[Part, ...]


@dataclass(slots=True)
class Wanted:
    """A stored piece, and the arrays that want some of it, each with the window that it holds."""

    name: str
    box: Box
    dtype: np.dtype[Any]  # as stored; a target's may differ
    windows: list[Box] = field(default_factory=list)
    targets: list[Array] = field(default_factory=list)

    def add(self, window: Box, target: Array) -> None:
        self.windows.append(window)
        self.targets.append(target)

    def chunks(self, span: Box, limit: int) -> tuple[Chunk, ...]:
        """`span` of the piece, in chunks of at most `limit` elements."""
        return _chunks(span, tuple(self.windows), limit)

    def as_one_chunk(self) -> Chunk:
        return _chunk(self.box, tuple(self.windows))

    def landing_place(self, chunk: Chunk) -> tuple[Part, Array] | tuple[None, None]:
        """Where a target holds all of `chunk` in one run, so that it can be read straight there."""
        for part in chunk.parts:
            if part.is_whole:
                view = self.targets[part.target][part.in_target]
                if view.dtype == self.dtype and view.flags.c_contiguous:
                    return part, view
        return None, None

    def deliver(self, chunk: Chunk, values: Array, done: Part | None = None) -> None:
        """Copies the chunk's `values` to its parts, but for the one that is `done`."""
        for part in chunk.parts:
            if part is not done:
                taken = values if part.is_whole else values[part.in_chunk]
                self.targets[part.target][part.in_target] = taken


# Tensors of one shape are mostly cut alike. Besides, each chunk's bytes push Python out of the
# processor's cache, so what runs between two reads costs several times as much as elsewhere.
@lru_cache(maxsize=1 << 9)
def _chunks(span: Box, windows: tuple[Box, ...], limit: int) -> tuple[Chunk, ...]:
    return tuple(_chunk(box, windows) for box in split(span, limit))


@lru_cache(maxsize=1 << 11)
def _chunk(box: Box, windows: tuple[Box, ...]) -> Chunk:
    parts = tuple(
        Part(at, boxes.index(shared, window), boxes.index(shared, box), shared == box)
        for at, window in enumerate(windows)
        if (shared := boxes.overlap(window, box)) is not None
    )
    return Chunk(boxes.shape_of(box), boxes.size_of(box), parts)
