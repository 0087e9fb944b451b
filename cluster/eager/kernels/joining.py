"""Ops that join tensors along an axis, or part them."""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import along, read_int, read_ints, resolve_axis
from cluster.eager.table import Namespace, kernel


@lru_cache(maxsize=1024)
def _joining_axis(shapes: tuple[Shape, ...], axis: int) -> int:
    first = shapes[0]
    axis = resolve_axis(axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    for shape in shapes:
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise InvalidArgumentError(f"{first} and {shape} may differ only in axis {axis}")
    return axis


@kernel("ConcatV2")
def concat(xp: Namespace, values: list[Array], axis: Array) -> Any:
    # NumPy would take the lowest int32 to mean no axis.
    if xp is np and not axis.ndim and (given := axis.item()) >= -values[0].ndim:
        try:
            return np.concatenate(values, given)
        except ValueError:  # NumPy has the same rules, and those below have the better words
            pass
    shapes = tuple([value.shape for value in values])
    return xp.concatenate(values, _joining_axis(shapes, read_int(axis, "axis", or_vector=True)))


@kernel("Concat")
def concat_axis_first(xp: Namespace, concat_dim: Array, values: list[Array]) -> Any:
    return concat(xp, values, concat_dim)


@kernel("ConcatOffset", host_only=True)
def concat_offset(xp: Namespace, concat_dim: Array, shape: list[Array]) -> Any:
    shapes = tuple(read_ints(each, "shape") for each in shape)
    axis = _joining_axis(shapes, read_int(concat_dim, "concat_dim"))
    offsets = np.zeros((len(shapes), len(shapes[0])), shape[0].dtype)
    offsets[1:, axis] = np.cumsum([each[axis] for each in shapes[:-1]])
    return list(offsets)


@kernel("Pack")
def pack(xp: Namespace, values: list[Array], *, axis: int) -> Any:
    if any(value.shape != values[0].shape for value in values):
        raise InvalidArgumentError("all inputs must have the same shape")
    axis = resolve_axis(axis, values[0].ndim + 1)
    if xp is not np:
        return xp.stack(values, axis)
    expanded = along(axis, None)  # np.stack would check the shapes again, at twice the cost
    return np.concatenate([value[expanded] for value in values], axis)


@kernel("Unpack")
def unpack(xp: Namespace, value: Array, *, num: int, axis: int) -> Any:
    axis = resolve_axis(axis, value.ndim)
    if value.shape[axis] != num:
        raise InvalidArgumentError(f"'num' is {num}, but must be the size of axis {axis}")
    return [value[along(axis, position)] for position in range(num)]


@lru_cache(maxsize=256)
def _cuts(axis: int, sizes: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(along(axis, slice(*each)) for each in pairwise(accumulate(sizes, initial=0)))


@kernel("Split")
def split(xp: Namespace, split_dim: Array, value: Array, *, num_split: int) -> Any:
    axis = resolve_axis(read_int(split_dim, "split_dim"), value.ndim)
    size, rest = divmod(value.shape[axis], num_split)
    if rest:
        raise InvalidArgumentError(f"axis {axis} does not divide into {num_split} equal parts")
    return [value[cut] for cut in _cuts(axis, (size,) * num_split)]


@kernel("SplitV")
def split_by_sizes(
    xp: Namespace, value: Array, size_splits: Array, split_dim: Array, *, num_split: int
) -> Any:
    if split_dim.size != 1:
        raise InvalidArgumentError(f"'split_dim' must hold one value, not {split_dim.size}")
    axis = resolve_axis(split_dim.item(), value.ndim)
    requested = read_ints(size_splits, "size_splits", num_split)
    sizes = list(requested)
    if -1 in sizes and num_split > 1:
        sizes[sizes.index(-1)] = value.shape[axis] - sum(sizes) - 1
    if min(sizes) < 0 or sum(sizes) != value.shape[axis]:
        raise InvalidArgumentError(
            f"the sizes {requested} must add up to that of axis {axis}; one of several may be -1"
        )
    return [value[cut] for cut in _cuts(axis, tuple(sizes))]
