"""A box is a rectangular part of a tensor: a (start, stop) pair for each dimension."""

import math
from types import EllipsisType
from typing import TypeAlias

from cluster.core.dtypes import Shape

Box: TypeAlias = tuple[tuple[int, int], ...]


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def size_of(box: Box) -> int:
    return math.prod([stop - start for start, stop in box])


def overlap(first: Box, second: Box) -> Box | None:
    """What both boxes hold, or None if they share no element."""
    shared = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return shared if all(start < stop for start, stop in shared) else None


def to_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def of_slices(at: tuple[slice, ...]) -> Box:
    return tuple((each.start, each.stop) for each in at)


def index(box: Box, within: Box | None = None) -> tuple[slice | EllipsisType, ...]:
    """Selects `box` from the array that holds `within` (by default, the whole tensor).

    The trailing Ellipsis keeps the result a view at rank 0, where NumPy would give a scalar.
    """
    if within is None:
        return (*to_slices(box), ...)
    pairs = zip(box, within, strict=True)
    return (*(slice(start - origin, stop - origin) for (start, stop), (origin, _) in pairs), ...)
