"""Who writes what in a save. A plan is data, made from boxes and who holds them.

A box that one rank holds is written by it. Replicas share the rest by bytes, and a box that is too
large to deal out evenly is cut between them.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from cluster.checkpoint.pieces.tiling import find_overlap, split
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Shape
from cluster.core.errors import InvalidArgumentError

_UNITS_PER_RANK = 16  # so the busiest rank is at most about a sixteenth over an even share
_LEAST_PIECE_BYTES = 32 << 10
_LEAST_SHARED_BYTES = 256 << 10  # below this, more files cost more than they save
# TensorFlow cannot put the pieces of any other dtype together, so those are never cut.
_CUTTABLE = {
    *("bool", "int4", "int8", "int16", "int32", "int64", "uint4", "uint8"),
    *("bfloat16", "float32", "float64", "complex64", "complex128"),
}


class Writer(NamedTuple):
    rank: int
    device: int  # among that rank's


class Kind(NamedTuple):
    """Tensors of one shape and dtype that the same ranks hold alike."""

    name: str  # of the first
    tensors: int
    shape: Shape
    dtype: np.dtype[Any]
    holders: dict[Box, list[Writer]]  # by rising rank, with one device of each


class Order(NamedTuple):
    """Write `piece`, which lies in the held `box`, of tensors `start` to `stop` of one kind."""

    kind: int
    start: int
    stop: int
    box: Box
    piece: Box


def plan_save(kinds: Sequence[Kind], ranks: int, slices: int = 1) -> dict[Writer, list[Order]]:
    """Each device's orders, by rising rank and device. O(holders + pieces log ranks).

    Ranks are numbered slice by slice. Among holders with equal loads, the slices take turns.
    """
    plan: dict[Writer, list[Order]] = {}
    loads, shared = [0] * ranks, []
    sizes = [math.prod(kind.shape) * kind.dtype.itemsize * kind.tensors for kind in kinds]
    unit = max(sum(sizes) // (ranks * _UNITS_PER_RANK), _LEAST_PIECE_BYTES)
    is_worth_sharing = sum(sizes) >= _LEAST_SHARED_BYTES
    for number, kind in enumerate(kinds):
        for order, holders in _orders(number, kind, unit if is_worth_sharing else None):
            size = boxes.size_of(order.piece) * kind.dtype.itemsize * (order.stop - order.start)
            if len(holders) > 1:
                shared.append((size, order, holders))
            else:
                plan.setdefault(holders[0], []).append(order)
                loads[holders[0].rank] += size
    heaps: dict[int, list[tuple[int, int, Writer]]] = {}  # by the list of holders
    for size, order, holders in sorted(shared, key=lambda each: -each[0]):
        if (heap := heaps.get(id(holders))) is None:
            turns = ((loads[w.rank], _turn(w, ranks, slices, len(heaps)), w) for w in holders)
            heap = heaps[id(holders)] = sorted(turns)
        while heap[0][0] != loads[(writer := heap[0][2]).rank]:
            heapq.heapreplace(heap, (loads[writer.rank], heap[0][1], writer))
        plan.setdefault(writer, []).append(order)
        loads[writer.rank] += size
    return {writer: sorted(plan[writer]) for writer in sorted(plan)}


def _turn(writer: Writer, ranks: int, slices: int, first_slice: int) -> int:
    own_slice, place = divmod(writer.rank, ranks // slices)
    return place * slices + (own_slice - first_slice) % slices


def _orders(number: int, kind: Kind, unit: int | None) -> Iterator[tuple[Order, list[Writer]]]:
    """Of about `unit` bytes each, with who could take them. Without one, the lowest holder does."""
    if 0 in kind.shape:  # it has no elements to hold, and is only recorded
        everything = boxes.whole(kind.shape)
        yield Order(number, 0, kind.tensors, everything, everything), [Writer(0, 0)]
        return
    held = {box: holders for box, holders in kind.holders.items() if boxes.size_of(box)}
    _check_cover(kind, list(held))
    if unit is None or all(len(holders) == 1 for holders in held.values()):
        for box, holders in held.items():
            yield Order(number, 0, kind.tensors, box, box), holders[:1]
        return
    # One length for all its boxes, since a bundle takes a tensor's pieces together.
    run = max(unit // (max(map(boxes.size_of, held)) * kind.dtype.itemsize), 1)
    for box, holders in held.items():
        size, parts = boxes.size_of(box) * kind.dtype.itemsize, 1
        if size > unit and kind.dtype.name in _CUTTABLE:
            parts = min(-(-size // unit), size // _LEAST_PIECE_BYTES, len(holders))
        for piece in _cut(box, parts, unit // kind.dtype.itemsize):
            for start in range(0, kind.tensors, run):
                yield Order(number, start, min(start + run, kind.tensors), box, piece), holders


def _cut(box: Box, parts: int, most: int) -> list[Box]:
    """Along the first dimension that gives even pieces, or else into many of `most` elements."""
    shape = boxes.shape_of(box)
    if parts == 1:
        return [box]
    even = (dim for dim, size in enumerate(shape) if size % parts == 0 or size >= 16 * parts)
    if (dim := next(even, None)) is None:
        return list(split(box, most))
    cuts = sorted({box[dim][0] + shape[dim] * part // parts for part in range(parts + 1)})
    return [(*box[:dim], span, *box[dim + 1 :]) for span in pairwise(cuts)]


def _check_cover(kind: Kind, held: list[Box]) -> None:
    if sum(map(boxes.size_of, held)) != math.prod(kind.shape) or find_overlap(held):
        raise InvalidArgumentError(
            f"the shards of {kind.name!r} do not make up its shape {kind.shape} exactly once: "
            "give it one sharding on all ranks, and save with all the processes that hold it"
        )
