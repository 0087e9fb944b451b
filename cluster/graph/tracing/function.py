"""The function that `to_jax` returns: it checks its arguments, and traces the plan."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

import jax
import numpy as np

from cluster.core.dtypes import Array, name_of
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels.variables import Variable
from cluster.eager.resources import ResourceManager
from cluster.graph.running.feeds import Feed
from cluster.graph.tracing.checks import CheckResult, Checks, enforce
from cluster.graph.tracing.clusters import GraphTracer
from cluster.graph.tracing.loading import Loaded, refusal
from cluster.graph.tracing.tracer import MAX_UNROLLED_ITERATIONS
from cluster.graph.tracing.values import is_traced, narrowing, required


class GraphFunction:
    """A function from the fed arrays, in order, to a list of the fetched ones."""

    def __init__(self, loaded: Loaded, checks: bool) -> None:
        self.__name__ = "graph_function"  # JAX names its programs by it
        self._loaded = loaded
        # Each has a trace of its own, so that one that fails leaves nothing in the caller's.
        self._rolled, self._unrolled = (
            jax.jit(partial(_trace, loaded, iterations, checks), inline=True)
            for iterations in (0, MAX_UNROLLED_ITERATIONS)
        )
        plans = (loaded.plan, *loaded.functions.values())
        self._has_loops = any(step.kind == "while" for plan in plans for step in plan.steps)

    @property
    def variables(self) -> dict[str, Array]:
        """The loaded values of the floating-point variables that the fetches need, by name."""
        return {name: self._stored(name) for name in self._loaded.parameters}

    def __call__(
        self, *arrays: Any, variables: Mapping[str, Any] | None = None, key: Any = None
    ) -> list[Any]:
        """`variables` replaces some or all of `self.variables`. Random ops draw from `key`."""
        feeds = self._loaded.feeds
        if len(arrays) != len(feeds):
            names = [str(feed.port) for feed in feeds]
            raise InvalidArgumentError(f"give one array for each of {names}, not {len(arrays)}")
        if variables is not None and not isinstance(variables, Mapping):
            raise InvalidArgumentError(
                f"give the variables as a dict by name, not {reprlib.repr(variables)}"
            )
        results, outcome = self._run(
            list(map(_argument, feeds, arrays)),
            {name: _variable(name, self._stored(name), v) for name, v in (variables or {}).items()},
            None if key is None else _key(key),
        )
        if outcome is not None:
            enforce(outcome)
        return list(results)

    def _stored(self, name: str) -> Array:
        parameters = self._loaded.parameters
        if name not in parameters:
            close = get_close_matches(str(name), parameters, n=1)
            cure = f"did you mean {close[0]!r}?" if close else "see the function's .variables"
            raise InvalidArgumentError(
                f"the fetches need no floating-point variable named {name!r}: {cure}"
            )
        value: Array = self._loaded.variables.lookup(*parameters[name]).value.view()
        value.setflags(write=False)  # earlier traces hold it as a constant
        return value

    def _run(self, *arguments: Any) -> Any:
        try:
            return self._rolled(*arguments)
        except UnimplementedError:
            if self._has_loops:
                with suppress(UnimplementedError):
                    return self._unrolled(*arguments)
            raise


def _argument(feed: Feed, value: Any) -> Any:
    if reason := narrowing(feed.dtype):
        raise UnimplementedError(f"cannot feed '{feed.port}': {reason}")
    if not is_traced(value):
        return feed.take(value)
    if value.dtype != feed.dtype:
        # A Python scalar takes the tensor's dtype, but jit has hidden whether an integer fits.
        wanted: Any = feed.dtype
        fits = value.dtype.kind in "if" and jax.numpy.issubdtype(wanted, np.inexact)
        fits |= value.dtype.kind == "i" and feed.dtype == np.int32
        if not (fits and value.weak_type):
            raise InvalidArgumentError(
                f"cannot feed '{feed.port}': it takes {name_of(feed.dtype)}, not {value.dtype}"
            )
    feed.check_shape(value.shape)
    return value.astype(feed.dtype)


def _variable(name: str, stored: Array, value: Any) -> Any:
    if reason := narrowing(stored.dtype):
        raise UnimplementedError(f"cannot pass the variable {name!r}: {reason}")
    given = value if is_traced(value) else np.asarray(value)
    if (given.dtype, given.shape) != (stored.dtype, stored.shape):
        raise InvalidArgumentError(
            f"variable {name!r} is {stored.dtype} of shape {stored.shape}, "
            f"not {given.dtype} of shape {given.shape}"
        )
    return given.astype(stored.dtype) if getattr(given, "weak_type", False) else given


def _key(key: Any) -> Any:
    """A typed key, also for the raw form that `jax.random.PRNGKey` gives."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == np.uint32:
        with suppress(TypeError):
            key = jax.random.wrap_key_data(key)
    if not (is_traced(key) and jax.numpy.issubdtype(key.dtype, jax.dtypes.prng_key)) or key.ndim:
        raise InvalidArgumentError(
            f"the key must be one PRNG key, as from jax.random.key(0), not {reprlib.repr(key)}"
        )
    return key


def _with_variables(loaded: Loaded, given: dict[str, Any]) -> Loaded:
    replaced = {loaded.parameters[name]: value for name, value in given.items()}
    variables = ResourceManager()
    for key, stored in loaded.variables._resources.items():
        variables.create(*key, Variable(stored.dtype, replaced.get(key, stored.value)))
    return replace(loaded, variables=variables)


def _trace(
    loaded: Loaded,
    iterations: int,
    enforced: bool,
    arrays: list[Any],
    variables: dict[str, Any],
    key: Any,
) -> tuple[list[Any], CheckResult | None]:
    plan, checks = loaded.plan, Checks(enforced)
    tracer = GraphTracer(_with_variables(loaded, variables), iterations, checks, key)
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        values = tracer.run(plan, list(arrays))
    for port, value in zip(plan.body.results, values, strict=True):
        if reason := narrowing(required(value).dtype):
            raise refusal(plan.body, plan.body.nodes[port.node], reason)
    results = iter(values)
    fetched = [port and jax.numpy.asarray(next(results)) for port in loaded.fetches]
    return fetched, checks.outcome(tracer.state)
