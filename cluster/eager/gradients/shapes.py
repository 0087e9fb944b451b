"""Gradients of ops that move or pick elements."""

import math

import numpy as np

from cluster.eager.functions.arguments import ints, run
from cluster.eager.functions.elementwise import maximum, where, zeros_like
from cluster.eager.functions.indexing import as_indices, one_hot
from cluster.eager.functions.shapes import (
    broadcast_to,
    concatenate,
    expand_dims,
    pad,
    reshape,
    squeeze,
    stack,
    transpose,
)
from cluster.eager.gradients.rules import RecordedOp, add_gradients, gradient
from cluster.eager.tensor import Tensor

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _along(g: Tensor, axis: int, item: int | slice) -> Tensor:
    return g[(*[slice(None)] * (axis % g.ndim), item)]


def _restore(g: Tensor, order: list[int]) -> Tensor:
    """Undo `transpose(x, order)`."""
    return transpose(g, np.argsort(order).tolist())


def _filled(step: RecordedOp, parts: list[Tensor | None]) -> list[Tensor]:
    """Zeros for the outputs that the loss does not use, lying like those that it does."""
    used = next(part for part in parts if part is not None)

    def zeros(shape: tuple[int, ...]) -> Tensor:
        if shape == used.shape:
            return zeros_like(used)
        return broadcast_to(used.context.tensor(0, used.dtype), shape)

    pairs = zip(parts, step.output_shapes, strict=True)
    return [zeros(shape) if part is None else part for part, shape in pairs]


add_gradients(
    {
        "ExpandDims": lambda step, g, index: squeeze(g, step.constant(1)),
        "MatrixBandPart": lambda step, g, index: run("MatrixBandPart", g, *step.inputs[1:]),
        "Pack": lambda step, g, index: _along(g, step.attrs["axis"], index),
        "Reshape": lambda step, g, index: reshape(g, step.shapes[0]),
        "ReverseV2": lambda step, g, index: run("ReverseV2", g, step.inputs[1]),
        "Split": lambda step, g, index: concatenate(_filled(step, g), step.constant(0)),
        "SplitV": lambda step, g, index: concatenate(_filled(step, g), step.constant(2)),
        "Squeeze": lambda step, g, index: reshape(g, step.shapes[0]),
        "Transpose": lambda step, g, index: _restore(g, [at % g.ndim for at in step.constant(1)]),
        "Unpack": lambda step, g, index: stack(_filled(step, g), step.attrs["axis"]),
    }
)


@gradient("ConcatV2")
def _concatenate(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    axis = step.constant(-1)
    start = sum(shape[axis] for shape in step.shapes[:index])
    return _along(g, axis, slice(start, start + step.shapes[index][axis]))


@gradient("Slice")
def _slice(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    ends = zip(step.constant(1), g.shape, step.shapes[0], strict=True)
    widths = [(start, whole - start - size) for start, size, whole in ends]
    return pad(g, widths) if widths else g


@gradient("StridedSlice")
def _strided_slice(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    bounds = [np.array(step.constant(at), np.int64) for at in (1, 2, 3)]
    shape = np.array(step.shapes[0], np.int64)
    return run("StridedSliceGrad", shape, *bounds, g, **step.pick(*_MASKS))


@gradient("StridedSliceGrad")
def _strided_slice_grad(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return run("StridedSlice", g, *step.inputs[1:4], **step.pick(*_MASKS))


@gradient("Pad", "PadV2")
def _pad(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    widths = step.constant(1)
    pairs = zip(widths, step.shapes[0], strict=True)
    inner = g[tuple(slice(before, before + size) for (before, _), size in pairs)]
    if index == 0:
        return inner
    border = run("PadV2", zeros_like(inner), step.inputs[1], 1)
    return where(border == 1, g, 0).sum()


@gradient("Tile")
def _tile(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    sizes: list[int] = []
    copies = []
    for count, size in zip(step.constant(1), step.shapes[0], strict=True):
        if count != 1:
            copies.append(len(sizes))
            sizes.append(count)
        sizes.append(size)
    return reshape(g, sizes).sum(copies)


@gradient("GatherV2")
def _gather(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    shape, indices = step.shapes[0], as_indices(step.inputs[1])
    axis, batch = step.constant(2) % len(shape), step.attrs["batch_dims"]
    batch += indices.ndim if batch < 0 else 0
    picked = range(axis, axis + indices.ndim - batch)  # the dimensions of g that indices gave
    if batch == axis == len(shape) - 1 and batch and math.prod(indices.shape[batch:]) == 1:
        # One element of each row: a mask keeps every row on its own device.
        chosen = one_hot(reshape(indices, shape[:batch]), shape[axis], bool)
        return where(chosen, reshape(g, (*shape[:batch], 1)), 0)
    rows = math.prod(shape[:batch])
    if batch:  # each row scatters into segments of its own
        starts = np.arange(rows, dtype=np.int64) * shape[axis]
        indices = indices.astype(np.int64) + starts.reshape(shape[:batch] + (1,) * len(picked))
    g = transpose(g, [*range(batch), *picked, *range(batch, axis), *range(picked.stop, g.ndim)])
    sums = run("UnsortedSegmentSum", g, indices, ints(g, rows * shape[axis]))
    order = [*range(batch), axis, *range(batch, axis), *range(axis + 1, len(shape))]
    return _restore(reshape(sums, [shape[at] for at in order]), order)


@gradient("UnsortedSegmentSum")
def _segment_sum(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    ids = step.inputs[1]
    is_used = expand_dims(ids >= 0, range(ids.ndim, len(step.shapes[0])))
    return where(is_used, run("GatherV2", g, maximum(ids, 0), 0), 0)
