"""Random ops during a trace: drawn from the call's key, or, with no key, shown not to matter.

Dropout is `floor(keep + u)` or `u >= rate` of a uniform `u`. Both are monotonic in `u`, so if the
least and the greatest `u` give one mask, every `u` does, and no key is needed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cluster.core.dtypes import Shape, finfo
from cluster.graph.running.plan import Step
from cluster.graph.running.refs import read
from cluster.graph.tracing.checks import FAILURE
from cluster.graph.tracing.samplers import SAMPLERS
from cluster.graph.tracing.special import TracedNode
from cluster.graph.tracing.values import (
    Refused,
    ResourceContents,
    ResourceKey,
    is_traced,
    require_holdable,
)

# With a node as its source, how often that node has drawn. Loops and branches carry the counts.
DRAWS = ResourceKey("the count of draws", np.zeros((), np.uint32))
_NEEDS_KEY = "it draws random numbers, but the call has no key. Pass key=jax.random.key(0)"
_STEPS = ("Floor", "Greater", "GreaterEqual", "Less", "LessEqual")
_MONOTONIC = ("Add", "AddV2", "Identity", "Mul", "Sub", *_STEPS)


@dataclass(frozen=True, slots=True)
class Undrawn:
    """A tensor of `shape` that depends on a uniform sample, and its values at the two extremes."""

    origin: TracedNode
    shape: Shape
    ends: tuple[Any, Any]


class Draws:
    """The random ops of one trace. `key` is None if the call has none."""

    def __init__(self, key: Any) -> None:
        self.key = key
        self.initial_state: ResourceContents = {} if key is None else {DRAWS: DRAWS.blank}
        self._streams: dict[object, int] = {}

    def draw(self, traced: TracedNode, inputs: list[Any]) -> Any:
        call, [dtype] = traced.call, traced.call.output_dtypes
        require_holdable(dtype)
        if self.key is not None:
            return SAMPLERS[call.name](traced, self._next_key(traced), dtype, *inputs)
        stand_in = SAMPLERS[call.name](traced, jax.random.key(0), dtype, *inputs)
        if call.name != "RandomUniform":
            return _unless_needed(traced, False, jnp.zeros_like(stand_in))
        ends = np.zeros((), stand_in.dtype), np.array(1 - float(finfo(dtype).eps), stand_in.dtype)
        return Undrawn(traced, stand_in.shape, ends)

    def _next_key(self, traced: TracedNode) -> Any:
        """As in TensorFlow, nodes with the same seeds draw alike, and each counts its own draws."""
        seeds = traced.call.attrs["seed"], traced.call.attrs["seed2"]
        stream = self._streams.setdefault(seeds if any(seeds) else traced.where, len(self._streams))
        counter, state = replace(DRAWS, sources=(traced.where,)), traced.tracer.state
        count = state.get(counter, counter.blank)
        state[counter] = (
            count + np.uint32(1) if is_traced(count) else np.array(count + np.uint32(1))
        )
        return jax.random.fold_in(jax.random.fold_in(self.key, stream), count)


def keeps_ends(step: Step, inputs: list[Any]) -> bool:
    """Whether the step is monotonic in one undrawn input, and its others are scalars."""
    others = [each for each in inputs if type(each) is not Undrawn]
    if len(others) != len(inputs) - 1 or step.node.op not in _MONOTONIC:
        return False
    return all(getattr(read(each), "shape", None) == () for each in others)


def at_both_ends(step: Step, inputs: list[Any], run: Callable[[list[Any]], list[Any]]) -> Any:
    """The output of a step that `keeps_ends`."""
    [undrawn] = (each for each in inputs if type(each) is Undrawn)
    [low], [high] = (
        run([end if each is undrawn else each for each in inputs]) for end in undrawn.ends
    )
    if isinstance(low, Refused):
        return low
    result = replace(undrawn, ends=(low, high))
    return settled(result) if step.node.op in _STEPS else result


def settled(value: Any) -> Any:
    """An undrawn tensor as an ordinary one, which is right only if its ends agree."""
    if type(value) is not Undrawn:
        return value
    low, high = value.ends
    is_fixed = low == high if math.prod(value.shape) else True
    return _unless_needed(value.origin, is_fixed, jnp.broadcast_to(low, value.shape))


def _unless_needed(traced: TracedNode, is_right: Any, value: Any) -> Any:
    """Where the data decides whether a key is needed, that is a run-time check."""
    if not is_traced(is_right) and is_right:
        return value
    is_checked = FAILURE in traced.tracer.state
    if not is_checked or (traced.tracer.is_certain and not is_traced(is_right)):
        return Refused(traced.refuse(_NEEDS_KEY))
    traced.check(is_right, _NEEDS_KEY)
    return value
