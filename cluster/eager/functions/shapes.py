"""Functions that move elements about."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from cluster.core.errors import InvalidArgumentError
from cluster.eager.functions.arguments import (
    Axes,
    Operand,
    as_axes,
    as_axis,
    as_shape,
    integer,
    integers,
    ints,
    run,
    tensor,
    tensors,
)
from cluster.eager.tensor import Tensor


def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """One size may be -1, and takes the rest."""
    wanted = sizes = integers("a size", shape)
    count = tensor(x).size
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        sizes = tuple(count // known if size == -1 else size for size in sizes)
    if math.prod(sizes) != count or any(size < 0 for size in sizes):
        raise InvalidArgumentError(f"cannot reshape {x.shape}, with {count} elements, to {wanted}")
    return x if sizes == x.shape else run("Reshape", x, ints(x, sizes))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    rank = tensor(x).ndim
    order = tuple(reversed(range(rank))) if axes is None else as_axes(axes, rank)
    if len(order) != rank:
        raise InvalidArgumentError(f"transpose needs all {rank} axes of {x.shape}, not {axes}")
    return x if order == tuple(range(rank)) else run("Transpose", x, ints(x, order))


def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(tensor(x).ndim))
    first, second = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return transpose(x, order)


def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    added = integers("an axis", axis)
    for each in sorted(as_axes(added, tensor(x).ndim + len(added))):
        x = run("ExpandDims", x, ints(x, each))
    return x


def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    ones = [each for each, size in enumerate(tensor(x).shape) if size == 1]
    axes = ones if axis is None else sorted(as_axes(axis, x.ndim))
    if not set(axes) <= set(ones):
        raise InvalidArgumentError(f"cannot squeeze axis {axis} of {x.shape}: its size is not 1")
    return run("Squeeze", x, squeeze_dims=axes) if axes else x


def broadcast_to(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    sizes = as_shape(shape)
    return x if sizes == tensor(x).shape else run("BroadcastTo", x, ints(x, sizes))


def concatenate(arrays: Sequence[Operand], axis: int | None = 0) -> Tensor:
    parts = tensors(*arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    axis = as_axis(axis, parts[0].ndim)
    return parts[0] if len(parts) == 1 else run("ConcatV2", *parts, ints(parts[0], axis))


def stack(arrays: Sequence[Operand], axis: int = 0) -> Tensor:
    parts = tensors(*arrays)
    return run("Pack", *parts, axis=as_axis(axis, parts[0].ndim + 1))


def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """So many equal parts, or the parts between these indices."""
    axis = as_axis(axis, tensor(x).ndim)
    length = x.shape[axis]
    if isinstance(indices_or_sections, int | np.integer):
        count = integer("the number of parts", indices_or_sections)
        if count < 1 or length % count:
            raise InvalidArgumentError(
                f"cannot split {length} into {count} equal parts: give the indices to split at"
            )
        return x.context.execute("Split", [ints(x, axis), x], {"num_split": count})
    cuts = [
        slice(*ends) for ends in pairwise([0, *integers("an index", indices_or_sections), None])
    ]
    sizes = [len(range(length)[cut]) for cut in cuts]
    if sum(sizes) != length:  # indices that go backwards make parts overlap
        return [x[(*[slice(None)] * axis, cut)] for cut in cuts]
    inputs = [x, ints(x, sizes), ints(x, axis)]
    return x.context.execute("SplitV", inputs, {"num_split": len(sizes)})


def tile(x: Tensor, reps: int | Sequence[int]) -> Tensor:
    counts = as_shape(reps)
    x = expand_dims(x, range(len(counts) - tensor(x).ndim))
    return run("Tile", x, ints(x, (1,) * (x.ndim - len(counts)) + counts))


def pad(x: Tensor, pad_width: Any, *, constant_values: Operand = 0) -> Tensor:
    """`pad_width` is a number, a (before, after) pair, or a pair for each dimension."""
    rank = tensor(x).ndim
    try:
        widths = np.broadcast_to(pad_width, (rank, 2))
    except ValueError:
        widths = None
    if widths is None or widths.dtype.kind not in "iu" or (widths < 0).any():
        raise InvalidArgumentError(
            f"cannot pad {x.shape} by {pad_width!r}: give a (before, after) pair of "
            "non-negative integers for each dimension"
        )
    return run("PadV2", x, widths.astype(np.int64), constant_values)


def tril(x: Tensor, k: int = 0) -> Tensor:
    """Zero above the k-th diagonal of the last two dimensions."""
    return run("SelectV2", _lower_triangle(x, integer("k", k)), x, 0)


def triu(x: Tensor, k: int = 0) -> Tensor:
    """Zero below the k-th diagonal of the last two dimensions."""
    return run("SelectV2", _lower_triangle(x, integer("k", k) - 1), 0, x)


def _lower_triangle(x: Tensor, k: int) -> Tensor:
    if tensor(x).ndim < 2:
        raise InvalidArgumentError(f"a triangle needs 2 dimensions or more, not {x.shape}")
    return x.context.adopt(np.tri(x.shape[-2], x.shape[-1], k, dtype=bool))
