"""A loop's trip count, from running only its counters, on NumPy."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cluster.core.errors import UnimplementedError
from cluster.graph.running.plan import Plan
from cluster.graph.tracing.interface import TraceContext
from cluster.graph.tracing.values import Refused, is_traced, is_true

MAX_COUNTED_TRIPS = 20_000  # each costs a pass in Python
_UNKNOWN = Refused(UnimplementedError("the loop's condition depends on the data"))


def trip_count(
    tracer: TraceContext, plans: Sequence[Plan], inputs: list[Any], invariant: set[int]
) -> int | None:
    """None if it depends on the data, or is too large to count."""
    counts: list[int | None] = []

    def count() -> None:
        # With no state, a read of a TensorArray is refused, and cannot miss a write left out.
        with tracer.perhaps({}):
            counts.append(_count(tracer, plans, inputs, invariant))

    try:
        jax.eval_shape(count)  # a trace of its own, so that it leaves nothing in the caller's
    except UnimplementedError:
        return None
    return counts[0]


def _count(
    tracer: TraceContext, plans: Sequence[Plan], inputs: list[Any], invariant: set[int]
) -> int | None:
    condition, needed = _sliced(plans[0], [0])
    candidates = {at for at, each in enumerate(inputs) if isinstance(each, np.ndarray)} - invariant
    while True:
        counters = sorted(needed & candidates)
        body, more = _sliced(plans[1], counters)
        if more <= needed:
            break
        needed |= more
    # A traced value may stand for all iterations: only its shape can be read, and that is fixed.
    values = [
        each if at in invariant or at in counters or is_traced(each) else _UNKNOWN
        for at, each in enumerate(inputs)
    ]
    for trips in range(MAX_COUNTED_TRIPS + 1):
        if is_traced(goes_on := is_true(tracer.run(condition, values)[0])):
            break
        if not goes_on:
            return trips
        results = tracer.run(body, [_UNKNOWN if is_traced(each) else each for each in values])
        for at, result in zip(counters, results, strict=True):
            values[at] = result
    return None


def _sliced(plan: Plan, results: Iterable[int]) -> tuple[Plan, set[int]]:
    """The plan of only these results, and the places of the arguments that it reads."""
    kept = tuple(plan.results[at] for at in results)
    slots, steps = set(kept), []
    for step in reversed(plan.steps):
        if not slots.isdisjoint(step.outputs):
            slots.update(step.inputs)
            steps.append(step)
    read = {at for at, slot in enumerate(plan.arguments) if slot in slots}
    return replace(plan, results=kept, steps=steps[::-1]), read
