"""Gradients of ops over axes."""

import math

import numpy as np

from cluster.eager.functions.arguments import ints, run
from cluster.eager.functions.reductions import prod
from cluster.eager.functions.shapes import broadcast_to, expand_dims
from cluster.eager.gradients.rules import Keeps, RecordedOp, gradient
from cluster.eager.tensor import Tensor


def _axes(step: RecordedOp) -> list[int]:
    return sorted({axis % len(step.shapes[0]) for axis in np.ravel(step.constant(1)).tolist()})


def _with_axes(step: RecordedOp, reduced: Tensor) -> Tensor:
    """`reduced` in a shape that broadcasts against the op's input."""
    if step.attrs["keep_dims"] or not reduced.ndim:
        return reduced
    return expand_dims(reduced, _axes(step))


def _widened(g: Tensor) -> Tensor:
    """In a dtype that can count."""
    return g if g.dtype == np.float64 else g.astype(np.float32)


@gradient("Sum")
def _sum(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return broadcast_to(_with_axes(step, g), step.shapes[0])


@gradient("Mean")
def _mean(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    count = math.prod(step.shapes[0][axis] for axis in _axes(step))
    return _sum(step, (_widened(g) / count).astype(g.dtype), index)


@gradient("Max", "Min", keeps=Keeps.INPUTS | Keeps.OUTPUTS)
def _extreme(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    """Ties share equally. A NaN matches nothing, so 0 / 0 passes it on."""
    wide = _widened(_with_axes(step, g))
    winners = (step.inputs[0] == _with_axes(step, step.outputs[0])).astype(wide.dtype)
    gradient: Tensor = (winners * (wide / winners.sum(_axes(step), keepdims=True))).astype(g.dtype)
    return gradient


@gradient("Prod", keeps=Keeps.INPUTS)
def _product(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    """The product of the other elements, axis by axis. Dividing would fail on zeros."""
    x, g = step.inputs[0], _with_axes(step, g)
    for axis in _axes(step):
        before = run("Cumprod", x, ints(x, axis), exclusive=True)
        after = run("Cumprod", x, ints(x, axis), exclusive=True, reverse=True)
        x, g = prod(x, axis, keepdims=True), g * (before * after)
    return g


@gradient("Cumsum")
def _cumsum(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    exclusive, reverse = step.attrs["exclusive"], step.attrs["reverse"]
    return run("Cumsum", g, step.inputs[1], exclusive=exclusive, reverse=not reverse)
