"""Cutting parts out of a tensor, and putting parts together. Only what changes hands travels."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from cluster.core import boxes
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.slicing import resolve_slice, resolve_strided_slice
from cluster.layout import Sharding
from cluster.layout.moves import Cuts, even_ranges
from cluster.spmd.kernel_cache import ShardedKernel
from cluster.spmd.rules.reshaping import reshaping
from cluster.spmd.rules.table import RuleResult, rule
from cluster.spmd.sharded_op import ShardedOp
from cluster.spmd.shards import Shards

Picks: TypeAlias = Sequence[range | int | None]  # like a NumPy index, with ranges for slices
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _extent(picked: range) -> tuple[int, int]:
    return (min(picked[0], picked[-1]), max(picked[0], picked[-1]) + 1) if picked else (0, 0)


def _as_ranges(picks: Picks) -> list[range]:
    return [range(at, at + 1) if isinstance(at, int) else at for at in picks if at is not None]


def _picked_shape(picks: Picks) -> Shape:
    return tuple(1 if at is None else len(at) for at in picks if not isinstance(at, int))


def _cutting(op: ShardedOp, data: int, windows: Sequence[Picks]) -> ShardedKernel:
    """The plan that gives each of these windows on one input."""
    cutters = [_cutter(op, op.inputs[data], picks) for picks in windows]
    return lambda inputs: [cut(inputs[data]) for cut in cutters]


def _cutter(op: ShardedOp, x: Shards, picks: Picks) -> Callable[[Shards], Shards]:
    ranges = _as_ranges(picks)
    pairs = list(zip(ranges, x.layout.sharding, strict=True))
    layout = op.layout(tuple(None if len(picked) == 1 else axis for picked, axis in pairs))
    extents = tuple(
        tuple(_extent(picked[start:stop]) for start, stop in even_ranges(len(picked), parts))
        for picked, parts in zip(ranges, layout.parts, strict=True)
    )
    fetch, name, cuts = op.device.collectives.fetch, op.name, Cuts(layout, extents)
    steps: Any = (*(slice(None, None, picked.step) for picked in ranges), ...)
    size, shape = tuple(map(len, ranges)), _picked_shape(picks)
    reshaped = None if size == shape else reshaping(op, Shards(layout, size, x.dtype, {}), shape)

    def cut(x: Shards) -> Shards:
        blocks = {block: array[steps] for block, array in fetch(x, cuts, name).items()}
        part = Shards(layout, size, x.dtype, blocks)
        return part if reshaped is None else reshaped(part)

    return cut


def _landing(picked: range, start: int, stop: int) -> tuple[int, int]:
    """The positions in `picked` whose values lie in [start, stop)."""
    if picked.step > 0:
        return bisect_left(picked, start), bisect_left(picked, stop)
    low, high = _landing(picked[::-1], start, stop)
    return len(picked) - high, len(picked) - low


def _put_together(
    op: ShardedOp, shape: Shape, parts: Sequence[tuple[Shards, Sequence[range]]], fill: Any = None
) -> Shards:
    """A tensor in which each part lies at its ranges, and `fill` everywhere else."""
    dtype, shardings = parts[0][0].dtype, [part.layout.sharding for part, _ in parts]
    sharding: Sharding = op.wanted(shape) or min(shardings, key=lambda each: each.count(None))
    layout = op.layout(sharding)
    held = op.device.local_boxes(layout, shape)
    blocks = {block: np.empty(boxes.shape_of(box), dtype) for block, box in held.items()}
    if fill is not None:
        for array in blocks.values():
            array[...] = fill
    for part, ranges in parts:
        positions = tuple(
            tuple(_landing(picked, *span) for span in even_ranges(size, count))
            for picked, size, count in zip(ranges, shape, layout.parts, strict=True)
        )
        cuts = Cuts(layout, positions)
        for block, array in op.device.collectives.fetch(part, cuts, op.name).items():
            if array.size:
                spans = zip(ranges, cuts.box(block), held[block], strict=True)
                at: Any = [_slice(picked[a:b], origin) for picked, (a, b), (origin, _) in spans]
                blocks[block][(*at, ...)] = array
    return Shards(layout, shape, dtype, blocks)


def _slice(picked: range, origin: int) -> slice:
    stop = picked.stop - origin
    return slice(picked.start - origin, stop if stop >= 0 else None, picked.step)


def _along(shape: Shape, axis: int, pick: Any) -> list[Any]:
    return [pick if dim == axis else range(size) for dim, size in enumerate(shape)]


def _spans(sizes: Sequence[int]) -> list[range]:
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _strided_picks(op: ShardedOp, shape: Shape) -> Picks:
    begin, end, strides = map(op.read, (1, 2, 3))
    masks = {mask: op.attrs[mask] for mask in _MASKS}
    return resolve_strided_slice(shape, begin, end, strides, **masks)


def _zero(dtype: np.dtype[Any]) -> Array:
    return np.array(b"", object) if dtype.kind == "O" else np.zeros((), dtype)


@rule("Slice")
def slice_(op: ShardedOp) -> RuleResult:
    return _cutting(op, 0, [resolve_slice(op.inputs[0].shape, op.read(1), op.read(2))])


@rule("StridedSlice")
def strided_slice(op: ShardedOp) -> RuleResult:
    return _cutting(op, 0, [_strided_picks(op, op.inputs[0].shape)])


@rule("StridedSliceGrad")
def strided_slice_gradient(op: ShardedOp) -> RuleResult:
    shape, dy = tuple(op.integers(0, 1)), op.inputs[4]
    picks = _strided_picks(op, shape)
    if dy.shape != _picked_shape(picks):
        return None
    ranges = _as_ranges(picks)
    dy = reshaping(op, dy, tuple(map(len, ranges)))(dy)
    return [_put_together(op, shape, [(dy, ranges)], _zero(dy.dtype))]


@rule("Split SplitV")
def split(op: ShardedOp) -> RuleResult:
    data, where = (1, 0) if op.name == "Split" else (0, 2)
    x, previews = op.inputs[data], op.preview(data)
    axis = op.axis(int(np.ravel(op.constant(where))[0]), len(x.shape))
    spans = _spans([preview.shape[axis] for preview in previews])
    return _cutting(op, data, [_along(x.shape, axis, span) for span in spans])


@rule("Unpack")
def unpack(op: ShardedOp) -> RuleResult:
    [x] = op.inputs
    axis = op.axis(op.attrs["axis"], len(x.shape))
    if x.shape[axis] != op.attrs["num"]:
        return None
    return _cutting(op, 0, [_along(x.shape, axis, index) for index in range(x.shape[axis])])


@rule("Concat ConcatV2")
def concatenate(op: ShardedOp) -> RuleResult:
    where, parts = (0, op.inputs[1:]) if op.name == "Concat" else (-1, op.inputs[:-1])
    first = parts[0].shape
    axis = op.axis(int(np.ravel(op.constant(where))[0]), len(first))
    rests = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}
    if len(rests) > 1:
        shapes = ", ".join(str(x.shape) for x in parts)
        raise InvalidArgumentError(f"the shapes {shapes} may differ only along axis {axis}")
    spans = _spans([x.shape[axis] for x in parts])
    shape = (*first[:axis], spans[-1].stop, *first[axis + 1 :])
    placed = [(x, _along(shape, axis, span)) for x, span in zip(parts, spans, strict=True)]
    return [_put_together(op, shape, placed)]


@rule("Pad PadV2")
def pad(op: ShardedOp) -> RuleResult:
    x, paddings = op.inputs[0], op.read(1)
    fill = op.read(2) if op.name == "PadV2" else _zero(x.dtype)
    if paddings.shape != (len(x.shape), 2) or (paddings < 0).any() or fill.ndim:
        return None
    widths = list(zip(x.shape, paddings.tolist(), strict=True))
    shape = tuple(before + size + after for size, (before, after) in widths)
    ranges = [range(before, before + size) for size, (before, _) in widths]
    return [_put_together(op, shape, [(x, ranges)], fill)]
