"""Turns a NumPy basic index into the box to read."""

import operator
from typing import Any

from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import Shape
from cluster.core.errors import InvalidArgumentError


def window_of(index: Any, shape: Shape, name: str) -> tuple[Box, tuple[Any, ...] | None]:
    """The least box around `index`, and what then selects from it (None for all of it)."""
    if index is None:
        return boxes.whole(shape), None
    try:
        items = _one_per_dimension(index, len(shape))
        axes = [_along_axis(item, size) for item, size in zip(items, shape, strict=True)]
    except (TypeError, ValueError, IndexError) as error:
        raise InvalidArgumentError(
            f"cannot index tensor {name!r} of shape {shape} with {index!r} ({error}): "
            "give a tuple with a slice or an integer for each dimension"
        ) from None
    box = tuple(bounds for bounds, _ in axes)
    if all(selection == slice(None, None, 1) for _, selection in axes):
        return box, None
    return box, (*(selection for _, selection in axes), ...)


def _one_per_dimension(index: Any, rank: int) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    before, after = items[:at], items[at + 1 :]
    if len(before) + len(after) > rank:
        raise IndexError("too many indices")
    return [*before, *[slice(None)] * (rank - len(before) - len(after)), *after]


def _along_axis(item: Any, size: int) -> tuple[tuple[int, int], slice | int]:
    if isinstance(item, bool):
        raise TypeError("a bool is not an index")
    if not isinstance(item, slice):
        position = range(size)[operator.index(item)]
        return (position, position + 1), 0
    picked = range(size)[item]
    ends = sorted((picked[0], picked[-1])) if picked else (0, -1)
    return (ends[0], ends[1] + 1), slice(None, None, picked.step)
