"""Calls, and If and Case as XLA's conditional. Only what differs by branch goes through it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from cluster.core.errors import InvalidArgumentError
from cluster.graph.running.plan import Plan
from cluster.graph.tracing.interface import TraceContext
from cluster.graph.tracing.joins import Refuse, contents, lasting, reconciled
from cluster.graph.tracing.loops import run_while
from cluster.graph.tracing.values import (
    Either,
    agree,
    is_traced,
    is_true,
    required,
)


def _call(
    tracer: TraceContext, plans: Sequence[Plan], inputs: list[Any], refuse: Refuse
) -> list[Any]:
    return tracer.run(plans[0], inputs)


def _if(
    tracer: TraceContext, plans: Sequence[Plan], inputs: list[Any], refuse: Refuse
) -> list[Any]:
    return _choose(tracer, plans[::-1], is_true(inputs[0]), inputs, refuse)


def _case(
    tracer: TraceContext, plans: Sequence[Plan], inputs: list[Any], refuse: Refuse
) -> list[Any]:
    index, last = required(inputs[0]), len(plans) - 1
    if index.ndim:
        raise InvalidArgumentError(str(refuse(f"its index has shape {index.shape}, not ()")))
    where = jax.numpy.where if is_traced(index) else np.where
    return _choose(tracer, plans, where((index < 0) | (index > last), last, index), inputs, refuse)


def _choose(
    tracer: TraceContext, plans: Sequence[Plan], index: Any, inputs: list[Any], refuse: Refuse
) -> list[Any]:
    selector, *inputs = inputs
    if not is_traced(index):
        return tracer.run(plans[int(index)], inputs)
    tracer.selectors.append(selector)

    def seen_by(branch: int, value: Any) -> Any:
        is_ours = type(value) is Either and value.selector == id(selector)
        return value.options[branch] if is_ours and len(value.options) == len(plans) else value

    branches = [
        _Branch(tracer, plan, [seen_by(at, each) for each in inputs])
        for at, plan in enumerate(plans)
    ]
    keys = lasting(tracer.state, *(branch.state for branch in branches))
    rows = [[*each.results, *contents(each.state, keys)] for each in branches]
    merged, varying = [], []
    for given in zip(*rows, strict=True):
        values = reconciled(given, id(selector), refuse)
        leaves = list(zip(*map(jax.tree.leaves, values), strict=True))
        varying += [each for each in leaves if not agree(each)]
        merged.append((jax.tree.structure(values[0]), leaves))
    functions = [partial(b.give, [each[at] for each in varying]) for at, b in enumerate(branches)]
    chosen = iter(jax.lax.switch(index.astype(np.int32), functions))
    results = [
        jax.tree.unflatten(tree, [each[0] if agree(each) else next(chosen) for each in leaves])
        for tree, leaves in merged
    ]
    count = len(plans[0].results)
    tracer.state = dict(zip(keys, results[count:], strict=True))
    return results[:count]


class _Branch:
    """Traced once and apart, since what a branch must give depends on the other branches."""

    def __init__(self, tracer: TraceContext, plan: Plan, inputs: list[Any]) -> None:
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


CALLING = {"call": _call, "if": _if, "case": _case, "while": run_while}
