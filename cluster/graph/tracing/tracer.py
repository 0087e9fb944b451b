"""Runs a plan's steps: on NumPy where the inputs are known, else on JAX's traced arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

from cluster.core.errors import Error, InvalidArgumentError, UnimplementedError
from cluster.eager.call import Call
from cluster.eager.static import static_inputs
from cluster.graph.running.linking import check_call
from cluster.graph.running.plan import Plan, Step
from cluster.graph.running.refs import read, ref_runner
from cluster.graph.tracing import buffers, draws, flow, special
from cluster.graph.tracing.checks import Checks
from cluster.graph.tracing.loading import Loaded, obstacle, refusal
from cluster.graph.tracing.preconditions import PRECONDITIONS
from cluster.graph.tracing.samplers import SAMPLERS
from cluster.graph.tracing.values import (
    Refused,
    ResourceContents,
    UntraceableError,
    blank,
    is_traced,
    known,
    require_holdable,
    unchanged_by_jax,
)
from cluster.graph.values import row_major

MAX_UNROLLED_ITERATIONS = 2_000  # of all loops together
_SHAPE_READERS = ("OnesLike", "Rank", "Shape", "ShapeN", "Size", "ZerosLike")
_IDENTITIES = ("Identity", "IdentityN", "Snapshot")


class Tracer:
    """The interpreter for one trace. It unrolls up to `iterations` certain loop iterations."""

    def __init__(self, loaded: Loaded, iterations: int, checks: Checks, key: Any = None) -> None:
        self.loaded, self.functions, self.variables = loaded, loaded.functions, loaded.variables
        self.iterations = iterations
        self._checks = checks
        self.draws = draws.Draws(key)
        self.state: ResourceContents = checks.initial_state | self.draws.initial_state
        self.packed: dict[int, tuple[Any, list[Any]]] = {}  # by id: a vector, and its scalars
        self.selectors: list[Any] = []  # kept alive, so that their ids stay their own
        self.is_certain = True  # whether every run reaches what is being traced

    @contextmanager
    def perhaps(self, state: ResourceContents) -> Iterator[None]:
        """Trace what the data may or may not reach, on a copy of `state`."""
        outer = self.state, self.is_certain
        self.state, self.is_certain = dict(state), False
        try:
            yield
        finally:
            self.state, self.is_certain = outer

    def check(self, condition: Any, message: str) -> None:
        """Fail the run with `message` if it comes this way and `condition` is false."""
        self._checks.add(self.state, condition, message)

    def obstacle(self, step: Step) -> str | None:
        return obstacle(step)

    def run(self, plan: Plan, arguments: list[Any]) -> list[Any]:
        slots: dict[int, Any] = {**plan.constants}
        slots.update(zip(plan.arguments, arguments, strict=True))
        for step in plan.steps:
            if reason := self.obstacle(step):
                raise refusal(plan.body, step.node, reason)
            inputs = [slots[slot] for slot in step.inputs]
            if draws.keeps_ends(step, inputs):
                outputs = [draws.at_both_ends(step, inputs, partial(self._guarded, plan, step))]
            else:
                inputs = list(map(draws.settled, inputs))
                outputs = (self._call if step.callees else self._guarded)(plan, step, inputs)
            if step.gradient_refusal:
                outputs = special.without_gradient(step.gradient_refusal, inputs, outputs)
            slots.update(zip(step.outputs, outputs, strict=False))
            for slot in step.frees:
                slots.pop(slot, None)
        return [read(draws.settled(slots[slot])) for slot in plan.results]

    def _call(self, plan: Plan, step: Step, inputs: list[Any]) -> list[Any]:
        functions = [self.functions[callee] for callee in step.callees]
        check_call(step, functions)
        refuse = partial(refusal, plan.body, step.node)
        try:
            return flow.CALLING[step.kind](self, functions, list(map(read, inputs)), refuse)
        except RecursionError:
            raise refuse("its calls nest too deeply, or recurse without a known end") from None

    def _guarded(self, plan: Plan, step: Step, inputs: list[Any]) -> list[Any]:
        where = f"{step.node} in {plan.body}"
        try:
            for place in step.reads:
                inputs[place] = read(inputs[place])
            if step.kind == "unfed":
                raise InvalidArgumentError("the run needs it, but it was not fed")
            if step.call is None:
                return inputs
            if step.kind == "ref":
                return ref_runner(step.call, self.variables)(inputs)
            traced = special.TracedNode(
                self, step.call, where, partial(refusal, plan.body, step.node)
            )
            return self._op(traced, inputs)
        except (UntraceableError, UnimplementedError) as reason:
            refused = refusal(plan.body, step.node, str(reason))
            if not step.outputs or step.node.op in buffers.STATEFUL:
                raise refused from None
            return [Refused(refused)] * len(step.outputs)
        except Error as error:
            if self.is_certain or not isinstance(error, InvalidArgumentError):
                raise type(error)(f"{where}: {error}") from None
            why = f"it fails whenever the data leads to it, and XLA cannot raise: {error}"
            raise refusal(plan.body, step.node, why) from None

    def _op(self, traced: special.TracedNode, inputs: list[Any]) -> list[Any]:
        call = traced.call
        if call.name in _IDENTITIES:
            return inputs
        if call.name == "Assert":
            return self._assert(traced, inputs)
        if call.name in buffers.STATEFUL:
            return buffers.run_stateful(traced, inputs)
        if call.name not in buffers.CARRIERS:
            for value in inputs:
                if isinstance(value, Refused):
                    if not call.output_dtypes:
                        raise UntraceableError(str(value.error))
                    return [value] * len(call.output_dtypes)
        if buffers.takes(call):
            return buffers.run(traced, inputs)
        if call.name in _SHAPE_READERS:
            inputs = [blank(each.shape, each.dtype) if is_traced(each) else each for each in inputs]
            return call.run(np, inputs)
        if call.name in SAMPLERS:
            with jax.numpy_dtype_promotion("standard"):
                return [self.draws.draw(traced, inputs)]
        if not any(map(is_traced, inputs)) and not special.is_always_traced(traced, inputs):
            return call.run(np, row_major(inputs), self.variables)
        for dtype in call.output_dtypes:
            require_holdable(dtype)
        with jax.numpy_dtype_promotion("standard"):
            if call.name in special.RULES:
                return special.RULES[call.name](traced, *inputs)
            outputs = self.kernel(call, inputs)  # which checks the shapes first
            if call.name in PRECONDITIONS:
                PRECONDITIONS[call.name](traced, *inputs)
            return outputs

    def kernel(self, call: Call, inputs: list[Any]) -> list[Any]:
        call.require_kernel()
        if call.row.host_only:
            raise UntraceableError(
                "it needs its inputs' values on the host, but they depend on the data. "
                "Feed its output, or use graph.Session"
            )
        names = [arg.name for arg in call.signature.inputs for _ in arg.dtypes(call.attrs)]
        arrays = [
            known(value, name) if is_static else _on_device(value)
            for value, name, is_static in zip(inputs, names, static_inputs(call), strict=True)
        ]
        return call.run(jax.numpy, arrays)

    def _assert(self, traced: special.TracedNode, inputs: list[Any]) -> list[Any]:
        condition, *data = inputs
        if isinstance(condition, Refused):
            raise UntraceableError(str(condition.error))
        shown = [each for each in data if isinstance(each, np.ndarray)]
        if not is_traced(condition) and (self.is_certain or condition.all()):
            traced.call.require_kernel()(np, condition, shown)
        else:
            texts = [each.item() for each in shown if each.dtype == object and not each.ndim]
            text = b" ".join(texts).decode(errors="backslashreplace")
            self.check(condition.all(), f"{traced.where}: assertion failed: {text}")
        return []


def _on_device(value: Any) -> Any:
    return value if is_traced(value) else jax.numpy.asarray(unchanged_by_jax(value))
