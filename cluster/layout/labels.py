"""Chooses how an op is split over the mesh, from labels like those of an einsum.

Dimensions with one label are cut alike. A label that the outputs lack is reduced over, and None
marks a dimension that each device needs whole.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeAlias

from cluster.core.dtypes import Shape
from cluster.core.errors import InvalidArgumentError
from cluster.layout.layout import Block, Layout, Sharding
from cluster.layout.mesh import Mesh
from cluster.layout.moves import even_ranges
from cluster.layout.teams import Term, term_of

Label: TypeAlias = Hashable
Labels: TypeAlias = tuple[Label | None, ...]
Where: TypeAlias = Mapping[Label, tuple[int, int]]  # each label's range in one device's share
_Choice: TypeAlias = dict[Label, str]  # the mesh axis that cuts each label


class LabeledOperand(NamedTuple):
    """An op's input: a label for each dimension, its shape and its sharding."""

    labels: Labels
    shape: Shape
    sharding: Sharding


@dataclass(frozen=True, slots=True)
class WorkItem:
    """One distinct piece of work. Devices that would repeat it share it."""

    inputs: tuple[Block, ...]
    outputs: tuple[Term, ...]
    where: Where


@dataclass(frozen=True, slots=True)
class Split:
    """How one op is divided over the mesh: the layouts to use, and this host's work."""

    sizes: Mapping[Label, int]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    reduced_axes: tuple[str, ...]
    result: Layout  # of the first output, once reduced
    shares: tuple[WorkItem, ...]


@lru_cache(maxsize=8192)
def plan_split(
    mesh: Mesh,
    devices: Sequence[int],
    operands: tuple[LabeledOperand, ...],
    outputs: tuple[Labels, ...],
    new_sizes: tuple[tuple[Label, int], ...],
    wanted: tuple[Shape, Sharding] | None,
) -> Split:
    """Keeps every mesh axis at work that can be; among such splits, moves the fewest elements.

    `wanted` is a shape and sharding that the first output should have, if it is of that shape.
    """
    sizes = _sizes(operands, dict(new_sizes))
    goal = None
    if wanted is not None and len(wanted[0]) == len(outputs[0]):
        pairs = zip(outputs[0], wanted[0], strict=True)
        if all(label is None or sizes[label] == size for label, size in pairs):
            goal = LabeledOperand(outputs[0], *wanted)
    kept = {label for labels in outputs for label in labels}
    in_use = {axis for operand in operands for axis in operand.sharding}

    def price(choice: _Choice) -> tuple[int, float, int]:
        moved = sum(
            _moved(mesh, each, each.sharding, _cut(each.labels, choice)) for each in operands
        )
        made = _cut(outputs[0], choice)
        final = _scattered(made, _reduced(choice, kept), goal)
        output = goal or LabeledOperand(
            outputs[0], tuple(sizes.get(at, 1) for at in outputs[0]), made
        )
        if math.prod(mesh.axes[axis] for axis in _reduced(choice, kept)) > 1:
            moved += _local_size(mesh, output.shape, made) + _local_size(mesh, output.shape, final)
        if goal is not None:
            moved += _moved(mesh, goal, final, goal.sharding)
        return -len(in_use.intersection(choice.values())), moved, -len(choice)

    choice = min(_choices((*operands, goal) if goal else operands), key=price)
    inputs = tuple(Layout(mesh, _cut(operand.labels, choice)) for operand in operands)
    partials = tuple(Layout(mesh, _cut(labels, choice)) for labels in outputs)
    axes = _reduced(choice, kept)
    shares = {}
    for device in devices:
        at = tuple(mesh.coordinate(device, axis) for axis in choice.values())
        if at not in shares:
            where = {label: (0, size) for label, size in sizes.items()}
            for (label, axis), part in zip(choice.items(), at, strict=True):
                where[label] = even_ranges(sizes[label], mesh.axes[axis])[part]
            blocks = tuple(layout.block_of(device) for layout in inputs)
            shares[at] = WorkItem(blocks, tuple(term_of(p, axes, device) for p in partials), where)
    result = Layout(mesh, _scattered(partials[0].sharding, axes, goal))
    return Split(sizes, inputs, partials, axes, result, tuple(shares.values()))


def _sizes(operands: tuple[LabeledOperand, ...], sizes: dict[Label, int]) -> dict[Label, int]:
    for operand in operands:
        fits = len(operand.labels) == len(operand.shape) and all(
            label is None or sizes.setdefault(label, size) == size
            for label, size in zip(operand.labels, operand.shape, strict=True)
        )
        if not fits:
            shapes = ", ".join(str(each.shape) for each in operands)
            raise InvalidArgumentError(f"the shapes {shapes} do not fit together")
    return sizes


def _choices(operands: tuple[LabeledOperand, ...]) -> Iterator[_Choice]:
    """Each mesh axis cuts one of the labels that it cuts in some operand, or none."""
    candidates: dict[str, dict[Label, None]] = {}
    for operand in operands:
        for label, axis in zip(operand.labels, operand.sharding, strict=True):
            if label is not None and axis is not None:
                candidates.setdefault(axis, {})[label] = None
    for labels in product(*([*options, None] for options in candidates.values())):
        pairs = [pair for pair in zip(labels, candidates, strict=True) if pair[0] is not None]
        if len(choice := dict(pairs)) == len(pairs):
            yield choice


def _cut(labels: Labels, choice: _Choice) -> Sharding:
    return tuple(choice.get(label) for label in labels)


def _reduced(choice: _Choice, kept: set[Label]) -> tuple[str, ...]:
    return tuple(sorted(axis for label, axis in choice.items() if label not in kept))


def _scattered(made: Sharding, reduced: tuple[str, ...], goal: LabeledOperand | None) -> Sharding:
    """A reduced axis is free again, so a reduce-scatter can give it to the dimension that asks."""
    if goal is None:
        return made
    return tuple(
        asked if axis is None and label is not None and asked in reduced else axis
        for axis, label, asked in zip(made, goal.labels, goal.sharding, strict=True)
    )


def _local_size(mesh: Mesh, shape: Shape, sharding: Sharding) -> float:
    return math.prod(shape) / math.prod(mesh.axes[axis] for axis in sharding if axis)


def _moved(mesh: Mesh, tensor: LabeledOperand, old: Sharding, new: Sharding) -> float:
    """About how many elements of its new block a device does not hold."""
    lost = (axis for axis, to in zip(old, new, strict=True) if axis is not None and axis != to)
    return _local_size(mesh, tensor.shape, new) * (1 - 1 / math.prod(mesh.axes[at] for at in lost))
