"""What a gradient rule is, and what it sees of the op that ran.

A rule is `rule(step, g, index)`: the cotangent of flat input `index`, in that input's shape and
dtype. `g` is the output's cotangent. For an op with several outputs, or a list of them, it is a
list, with None for an output that the loss does not use.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, TypeAlias

from cluster.core.dtypes import Shape
from cluster.eager.functions import reductions, shapes
from cluster.eager.table import Function, row_of
from cluster.eager.tensor import Tensor


class Keeps(Flag):
    """Which tensors a rule reads, beyond the inputs that depend on no parameter."""

    NOTHING = 0
    INPUTS = auto()
    OTHER_INPUTS = auto()  # for each input, only the others: a product's rule
    OUTPUTS = auto()


@dataclass(slots=True)
class RecordedOp:
    """One op that ran. Tensors that its rule does not keep are None."""

    name: str
    attrs: Mapping[str, Any]
    shapes: list[Shape]
    output_shapes: list[Shape]
    inputs: list[Any]
    outputs: list[Any]

    def constant(self, index: int) -> Any:
        """An input that holds axes or sizes, as a Python number or list."""
        return self.inputs[index].numpy().tolist()

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self.attrs[name] for name in names}


Derive: TypeAlias = Callable[[RecordedOp, Any, int], Tensor]


@dataclass(frozen=True, slots=True)
class GradientRule:
    """The function that gives an op's input cotangents, and the tensors that it needs kept."""

    derive: Derive
    keeps: Keeps

    def __call__(self, step: RecordedOp, g: Any, index: int) -> Tensor:
        return self.derive(step, g, index)


def flat(step: RecordedOp, g: Any, index: int) -> Tensor:
    """Marks an op whose derivative is zero. Its outputs are constants, so this never runs."""
    raise AssertionError(f"{step.name} was recorded")


def gradient(*names: str, keeps: Keeps = Keeps.NOTHING) -> Callable[[Function], Function]:
    """Make the decorated function the rule of these ops."""

    def register(function: Function) -> Function:
        add_gradients(dict.fromkeys(names, function), keeps)
        return function

    return register


def add_gradients(rules: Mapping[str, Derive], keeps: Keeps = Keeps.NOTHING) -> None:
    for name, derive in rules.items():
        row = row_of(name)
        assert row.gradient is None, f"{name} has two gradients"
        row.gradient = GradientRule(derive, keeps)


def unbroadcast(g: Tensor, shape: Shape) -> Tensor:
    """Sum over the dimensions that broadcasting added to `shape`, or stretched."""
    if g.shape == shape:
        return g
    added = range(g.ndim - len(shape))
    stretched = [at for at, size in enumerate(shape, len(added)) if size != g.shape[at]]
    if not stretched:
        return reductions.sum(g, added)
    return shapes.squeeze(reductions.sum(g, [*added, *stretched], keepdims=True), added)
