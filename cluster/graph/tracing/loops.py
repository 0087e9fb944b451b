"""While as XLA's loop: a scan, which has a gradient, if its trip count is known.

Invariants stay outside it, so that those that are known stay known.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from cluster.graph.running.functions import Callee
from cluster.graph.running.plan import Plan
from cluster.graph.tracing.checks import FAILURE
from cluster.graph.tracing.interface import TraceContext
from cluster.graph.tracing.joins import GROWS, Refuse, contents, filled, lasting, mismatch
from cluster.graph.tracing.trips import trip_count
from cluster.graph.tracing.values import (
    Pile,
    Refused,
    ResourceContents,
    agree,
    is_array,
    is_traced,
    is_true,
    narrowing,
)


class _RetraceError(Exception):
    """The body showed that the loop must start with other values."""


def run_while(
    tracer: TraceContext, plans: Sequence[Plan], inputs: list[Any], refuse: Refuse
) -> list[Any]:
    condition, body = plans
    while not is_traced(goes_on := is_true(tracer.run(condition, inputs)[0])):
        if not goes_on:
            return inputs
        if not tracer.iterations:
            break
        tracer.iterations -= 1
        inputs = tracer.run(body, inputs)
    origins = _origins(body, tracer.functions)
    invariant = {at for at, origin in enumerate(origins) if at == origin}
    trips = None if is_traced(goes_on) else trip_count(tracer, plans, inputs, invariant)
    loop = _Loop(tracer, plans, refuse, inputs, invariant, trips)
    while True:  # each retrace fills or refuses a value, or finds the first check, so this ends
        try:
            return loop.trace()
        except _RetraceError:
            continue


class _Loop:
    """Its values are the loop's variables, then the contents of the resources of `keys`."""

    def __init__(
        self,
        tracer: TraceContext,
        plans: Sequence[Plan],
        refuse: Refuse,
        inputs: list[Any],
        invariant: set[int],
        trips: int | None,
    ) -> None:
        self._trips = trips
        self._tracer, self._plans, self._refuse, self._invariant = tracer, plans, refuse, invariant
        self._count, self._keys = len(inputs), list(tracer.state)
        self._start = [*inputs, *tracer.state.values()]
        # After a failed check the values are arbitrary, so the loop might never end by itself.
        self._stops_on_failure = is_traced(tracer.state.get(FAILURE))

    def trace(self) -> list[Any]:
        start = self._carried(self._start)
        if self._trips is None:
            carried = jax.lax.while_loop(self._goes_on, self._step, start)
        else:
            carried, _ = jax.lax.scan(lambda c, _: (self._step(c), None), start, length=self._trips)
        values, self._tracer.state = self._unpacked(carried)
        if self._stops_on_failure:  # XLA's condition cannot pass on a failure of its own
            self._tracer.run(self._plans[0], values)
        return values

    def _varies(self, place: int, leaf: Any) -> bool:
        if place >= self._count and self._keys[place - self._count] == FAILURE:
            return self._stops_on_failure
        is_fixed = place in self._invariant or type(self._start[place]) is Pile
        return not is_fixed and is_array(leaf) and not narrowing(leaf.dtype)

    def _carried(self, values: list[Any]) -> list[Any]:
        leaves = ((at, leaf) for at, value in enumerate(values) for leaf in jax.tree.leaves(value))
        return [jax.numpy.asarray(leaf) for at, leaf in leaves if self._varies(at, leaf)]

    def _unpacked(self, carried: list[Any]) -> tuple[list[Any], ResourceContents]:
        rest = iter(carried)

        def take(place: int, leaf: Any) -> Any:
            return next(rest) if self._varies(place, leaf) else leaf

        values = [jax.tree.map(partial(take, at), each) for at, each in enumerate(self._start)]
        return values[: self._count], dict(zip(self._keys, values[self._count :], strict=True))

    def _goes_on(self, carried: list[Any]) -> Any:
        values, state = self._unpacked(carried)
        with self._tracer.perhaps(state):
            goes_on, after = self._test(values), self._tracer.state
        self._notice_checks(state, after)
        return goes_on & (after[FAILURE] == 0) if self._stops_on_failure else goes_on

    def _test(self, values: list[Any]) -> Any:
        before = dict(self._tracer.state)
        [result] = self._tracer.run(self._plans[0], values)
        if any(self._tracer.state[key] is not before[key] for key in before if key != FAILURE):
            raise self._refuse(
                "its condition draws random numbers, or changes a TensorArray or stack"
            )
        return is_true(result)

    def _notice_checks(self, before: ResourceContents, after: ResourceContents) -> None:
        if not self._stops_on_failure and after.get(FAILURE) is not before.get(FAILURE):
            self._stops_on_failure = True
            raise _RetraceError

    def _step(self, carried: list[Any]) -> list[Any]:
        values, state = self._unpacked(carried)
        with self._tracer.perhaps(state):
            if self._trips is not None:
                self._test(values)  # a scan has no condition, but its checks still count
            results, after = self._tracer.run(self._plans[1], values), self._tracer.state
        self._notice_checks(state, after)
        new = lasting(state, after)[len(state) :]
        self._keys += new
        self._start += [key.blank for key in new]
        results += contents(after, self._keys)
        is_settled = not new
        for place, (first, result) in enumerate(zip(self._start, results, strict=True)):
            if place in self._invariant or isinstance(first, Refused):
                results[place] = first
                continue
            pair = filled(first, [result]), filled(result, [first])
            start = mismatch(pair, self._refuse, f"its variable {place} takes") or pair[0]
            if type(start) is Pile and not all(
                map(agree, zip(*map(jax.tree.leaves, pair), strict=True))
            ):
                start = Refused(self._refuse(GROWS))
            is_settled &= start is first
            self._start[place], results[place] = start, pair[1]
        if not is_settled:
            raise _RetraceError
        return self._carried(results)


def _origins(plan: Plan, functions: dict[Callee, Plan], depth: int = 8) -> list[int | None]:
    """For each result, the argument that it is a plain copy of, looking `depth` calls deep."""
    origin: dict[int, int | None] = {slot: at for at, slot in enumerate(plan.arguments)}
    for step in plan.steps:
        inputs = [origin.get(slot) for slot in step.inputs]
        if step.kind == "forward" or step.node.op in ("Identity", "IdentityN"):
            origin.update(zip(step.outputs, inputs, strict=False))
        elif step.callees and depth:
            called = step.callees[1:] if step.kind == "while" else step.callees
            found = [_origins(functions[callee], functions, depth - 1) for callee in called]
            arguments = dict(enumerate(inputs[step.kind in ("if", "case") :]))
            for at, (slot, *places) in enumerate(zip(step.outputs, *found, strict=False)):
                sources = {None if place is None else arguments.get(place) for place in places}
                if len(sources) == 1 and (step.kind != "while" or places == [at]):
                    origin[slot] = sources.pop()
    return [origin.get(slot) for slot in plan.results]
