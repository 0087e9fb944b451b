"""If, Case and While as XLA's control flow. Only what really varies goes through it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.graph.running.functions import Callee
from cluster.graph.running.plan import Plan
from cluster.graph.tracing.values import (
    Buffer,
    Key,
    Maybe,
    Refused,
    State,
    blank,
    is_traced,
    narrowing,
    required,
)

if TYPE_CHECKING:
    from cluster.graph.tracing.tracer import Tracer

Refuse: TypeAlias = Callable[[str], UnimplementedError]
_GROWS = "it changes the length of a list or stack, or chooses between resources"


def _call(tracer: "Tracer", plans: Sequence[Plan], inputs: list[Any], refuse: Refuse) -> list[Any]:
    return tracer.run(plans[0], inputs)


def _is_true(value: Any) -> Any:
    """TensorFlow's rule: a scalar that is not zero or empty, or any other tensor with elements."""
    if required(value).ndim:
        return bool(value.size)
    return value.astype(bool) if is_traced(value) else bool(value.item())


def _if(tracer: "Tracer", plans: Sequence[Plan], inputs: list[Any], refuse: Refuse) -> list[Any]:
    return _choose(tracer, plans[::-1], _is_true(inputs[0]), inputs[1:], refuse)


def _case(tracer: "Tracer", plans: Sequence[Plan], inputs: list[Any], refuse: Refuse) -> list[Any]:
    index, last = required(inputs[0]), len(plans) - 1
    if index.ndim:
        raise InvalidArgumentError(str(refuse(f"its index has shape {index.shape}, not ()")))
    where = jax.numpy.where if is_traced(index) else np.where
    return _choose(
        tracer, plans, where((index < 0) | (index > last), last, index), inputs[1:], refuse
    )


def _choose(
    tracer: "Tracer", plans: Sequence[Plan], index: Any, inputs: list[Any], refuse: Refuse
) -> list[Any]:
    if not is_traced(index):
        return tracer.run(plans[int(index)], inputs)
    branches = [_Branch(tracer, plan, inputs) for plan in plans]
    keys = _lasting(tracer.state, *(branch.state for branch in branches))
    rows = [[*each.results, *_contents(each.state, keys)] for each in branches]
    merged, varying = [], []
    for values in zip(*rows, strict=True):
        values = tuple(_filled(value, values) for value in values)
        if lost := _mismatch(values, refuse, "its branches give"):
            values = (lost,)
        leaves = list(zip(*map(jax.tree.leaves, values), strict=True))
        varying += [each for each in leaves if not _agree(each)]
        merged.append((jax.tree.structure(values[0]), leaves))
    functions = [partial(b.give, [each[at] for each in varying]) for at, b in enumerate(branches)]
    chosen = iter(jax.lax.switch(index.astype(np.int32), functions))
    results = [
        tree.unflatten([each[0] if _agree(each) else next(chosen) for each in leaves])
        for tree, leaves in merged
    ]
    count = len(plans[0].results)
    tracer.state = dict(zip(keys, results[count:], strict=True))
    return results[:count]


class _Branch:
    """Traced once and apart, since what a branch must give depends on the other branches."""

    def __init__(self, tracer: "Tracer", plan: Plan, inputs: list[Any]) -> None:
        def trace() -> list[Any]:
            with tracer.perhaps(tracer.state):
                self.results, self.state = tracer.run(plan, inputs), tracer.state
            leaves = jax.tree.leaves([self.results, list(self.state.values())])
            self._traced = list(filter(is_traced, leaves))
            return self._traced

        self._jaxpr = jax.make_jaxpr(trace)()

    def give(self, leaves: list[Any]) -> list[Any]:
        found = dict(zip(map(id, self._traced), jaxpr_as_fun(self._jaxpr)(), strict=True))
        return [found[id(each)] if is_traced(each) else jax.numpy.asarray(each) for each in leaves]


def _lasting(outer: State, *inner: State) -> list[Key]:
    """The resources that were there before, and any new gradients of those."""
    identities = {key.identity for key in outer}
    keys = (key for state in (outer, *inner) for key in state if key.identity in identities)
    return list(dict.fromkeys(keys))


def _contents(state: State, keys: list[Key]) -> list[Any]:
    return [state.get(key, key.blank) for key in keys]


def _filled(value: Any, others: Sequence[Any]) -> Any:
    """An unwritten buffer, or an empty optional, takes its shape from one that has content."""
    for other in others:
        if type(value) is type(other) is Buffer and value.data is None and other.data is not None:
            return value.holding(blank((value.length, *other.element_shape), value.dtype))
        if type(value) is type(other) is Maybe and value.components is None and other.components:
            return jax.tree.map(lambda x: blank(x.shape, x.dtype) if is_traced(x) else x, other)
    return value


def _agree(leaves: Sequence[Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if type(a) is type(b) is np.ndarray and a is not b:
            content = np.ndarray.tolist if a.dtype == object else np.ndarray.tobytes
            return (a.shape, a.dtype) == (b.shape, b.dtype) and content(a) == content(b)
        return a is b or (type(a) is type(b) is Key and a == b)

    return all(same(leaves[0], each) for each in leaves[1:])


def _mismatch(values: Sequence[Any], refuse: Refuse, subject: str) -> Refused | None:
    """Why one XLA value cannot stand for all of these."""
    for value in values:
        if isinstance(value, Refused):
            return value
    if len(set(map(jax.tree.structure, values))) > 1:
        return Refused(refuse(_GROWS))
    for leaves in zip(*map(jax.tree.leaves, values), strict=True):
        if _agree(leaves):
            continue
        if not all(map(_is_array, leaves)):
            return Refused(refuse(_GROWS))
        if len(shapes := dict.fromkeys(each.shape for each in leaves)) > 1:
            listed = " and ".join(map(str, shapes))
            return Refused(refuse(f"{subject} the shapes {listed}, but XLA needs one shape"))
        if reason := narrowing(leaves[0].dtype):
            return Refused(refuse(reason))
    return None


def _is_array(value: Any) -> bool:
    return is_traced(value) or isinstance(value, np.ndarray)


class _RetraceError(Exception):
    """The body showed that the loop must start with other values."""


def _while(tracer: "Tracer", plans: Sequence[Plan], inputs: list[Any], refuse: Refuse) -> list[Any]:
    condition, body = plans
    while not is_traced(goes_on := _is_true(tracer.run(condition, inputs)[0])):
        if not goes_on:
            return inputs
        if not tracer.iterations:
            break
        tracer.iterations -= 1
        inputs = tracer.run(body, inputs)
    origins = _origins(body, tracer.functions)
    loop = _Loop(tracer, plans, refuse, inputs, {at for at, o in enumerate(origins) if at == o})
    while True:  # each retrace fills or refuses a value, so this ends
        try:
            return loop.trace()
        except _RetraceError:
            continue


class _Loop:
    """Its values are the loop's variables, then the contents of the resources of `keys`."""

    def __init__(
        self,
        tracer: "Tracer",
        plans: Sequence[Plan],
        refuse: Refuse,
        inputs: list[Any],
        invariant: set[int],
    ) -> None:
        self._tracer, self._plans, self._refuse, self._invariant = tracer, plans, refuse, invariant
        self._count, self._keys = len(inputs), list(tracer.state)
        self._start = [*inputs, *tracer.state.values()]

    def trace(self) -> list[Any]:
        carried = jax.lax.while_loop(self._goes_on, self._step, self._carried(self._start))
        values, self._tracer.state = self._unpacked(carried)
        return values

    def _varies(self, place: int, leaf: Any) -> bool:
        return place not in self._invariant and _is_array(leaf) and not narrowing(leaf.dtype)

    def _carried(self, values: list[Any]) -> list[Any]:
        leaves = ((at, leaf) for at, value in enumerate(values) for leaf in jax.tree.leaves(value))
        return [jax.numpy.asarray(leaf) for at, leaf in leaves if self._varies(at, leaf)]

    def _unpacked(self, carried: list[Any]) -> tuple[list[Any], State]:
        rest = iter(carried)

        def take(place: int, leaf: Any) -> Any:
            return next(rest) if self._varies(place, leaf) else leaf

        values = [jax.tree.map(partial(take, at), each) for at, each in enumerate(self._start)]
        return values[: self._count], dict(zip(self._keys, values[self._count :], strict=True))

    def _goes_on(self, carried: list[Any]) -> Any:
        values, state = self._unpacked(carried)
        with self._tracer.perhaps(state):
            [result] = self._tracer.run(self._plans[0], values)
            if any(self._tracer.state[key] is not state[key] for key in state):
                raise self._refuse("its condition changes a TensorArray or a stack")
        return _is_true(result)

    def _step(self, carried: list[Any]) -> list[Any]:
        values, state = self._unpacked(carried)
        with self._tracer.perhaps(state):
            results, after = self._tracer.run(self._plans[1], values), self._tracer.state
        new = _lasting(state, after)[len(state) :]
        self._keys += new
        self._start += [key.blank for key in new]
        results += _contents(after, self._keys)
        is_settled = not new
        for place, (first, result) in enumerate(zip(self._start, results, strict=True)):
            if place in self._invariant or isinstance(first, Refused):
                results[place] = first
                continue
            pair = _filled(first, [result]), _filled(result, [first])
            if type(first) is Maybe and pair[0] is not first:
                pair = first, result  # it would look set before the first iteration
            start = _mismatch(pair, self._refuse, f"its variable {place} takes") or pair[0]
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


CALLING = {"call": _call, "if": _if, "case": _case, "while": _while}
