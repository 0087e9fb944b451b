"""Run-time checks under XLA, which cannot raise.

A trace carries the number of the first check that failed, as data. So branches, loops and `vmap`
treat it as any other value, and one host callback raises it at the end, only if it is not zero.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from cluster.core.errors import InvalidArgumentError
from cluster.core.jax_internals import error_checks
from cluster.graph.tracing.values import ResourceContents, ResourceKey, is_traced

FAILURE = ResourceKey("the first failed check", np.zeros((), np.int32))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, slots=True)
class CheckResult:
    """The first check that failed: `failure` counts from 1 in `messages`, or is 0."""

    failure: Any
    messages: tuple[str, ...] = field(metadata={"static": True})


class Checks:
    """The checks of one trace. With `enforced` off, only a caller's `checkify` sees them."""

    def __init__(self, enforced: bool) -> None:
        self._numbers: dict[str, int] = {}
        self.initial_state: ResourceContents = {FAILURE: FAILURE.blank} if enforced else {}

    def add(self, state: ResourceContents, condition: Any, message: str) -> None:
        condition = jax.numpy.asarray(condition)
        checkify.debug_check(condition, message.replace("{", "{{").replace("}", "}}"))
        if FAILURE in state:
            number = np.int32(self._numbers.setdefault(message, len(self._numbers) + 1))
            earlier = state[FAILURE]
            state[FAILURE] = jax.numpy.where(condition | (earlier != 0), earlier, number)

    def outcome(self, state: ResourceContents) -> CheckResult | None:
        """None if nothing can fail, so that such a graph compiles with no callback."""
        if not is_traced(state.get(FAILURE)):
            return None
        return CheckResult(state[FAILURE], tuple(self._numbers))


def enforce(outcome: CheckResult) -> None:
    """Raises now if the outcome is known, and otherwise when the compiled program runs."""
    failure = _unhandled.bind(outcome.failure)
    if isinstance(failure, jax.core.Tracer):
        _raise_when_run(outcome.messages, failure)
    else:
        _raise(outcome.messages, failure)


def _raise(messages: tuple[str, ...], failure: Any) -> None:
    if number := int(failure):
        raise InvalidArgumentError(messages[number - 1])


@partial(jax.jit, static_argnums=0)
def _raise_when_run(messages: tuple[str, ...], failure: Any) -> None:
    def call_host(partitioned: bool) -> None:
        # Unlike a pure callback, this survives `jax.grad`, which drops unused results.
        call = partial(jax.debug.callback, partial(_raise, messages), partitioned=partitioned)
        jax.lax.cond(failure != 0, call, lambda _: None, failure)

    # Every device raises, so that no host goes on alone. On TPUs JAX allows it only of the first.
    jax.lax.platform_dependent(tpu=partial(call_host, False), default=partial(call_host, True))


def _batched(arguments: Any, axes: Any) -> tuple[Any, None]:
    """One failure stands for the batch. A batched `cond` would call the host for every row."""
    return _unhandled.bind(arguments[0].max(initial=0)), None


def _checkified(error: Any, enabled: Any, failure: Any) -> tuple[Any, Any]:
    """`checkify` returns the error to its caller, so nothing is left to raise."""
    if checkify.user_checks <= enabled:
        return error, jax.numpy.zeros_like(failure)
    return error, _unhandled.bind(failure)


# The failure that nobody else reports: the identity, but for its rules under vmap and checkify.
_unhandled: Any = Primitive("unhandled_failure")
_unhandled.def_impl(lambda failure: failure)
_unhandled.def_abstract_eval(lambda failure: failure)
mlir.register_lowering(_unhandled, lambda context, failure: [failure])
batching.primitive_batchers[_unhandled] = _batched
error_checks[_unhandled] = _checkified
