"""The function that `to_jax` returns: it checks its arguments, and traces the plan."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from cluster.core.dtypes import name_of
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.graph.running.feeds import Feed
from cluster.graph.tracing.checks import Checks, Outcome, enforce
from cluster.graph.tracing.loading import Loaded, refusal
from cluster.graph.tracing.tracer import Tracer
from cluster.graph.tracing.values import is_traced, narrowing, required

MAX_UNROLLED_ITERATIONS = 2_000  # of all loops together


def function_of(loaded: Loaded, checks: bool) -> Callable[..., list[Any]]:
    # Each has a trace of its own, so that one that fails leaves nothing in the caller's.
    rolled, unrolled = (
        jax.jit(partial(_trace, loaded, iterations, checks), inline=True)
        for iterations in (0, MAX_UNROLLED_ITERATIONS)
    )
    plans = (loaded.plan, *loaded.functions.values())
    has_loops = any(step.kind == "while" for plan in plans for step in plan.steps)

    def run(arguments: list[Any]) -> Any:
        try:
            return rolled(*arguments)
        except UnimplementedError:
            if has_loops:
                with suppress(UnimplementedError):
                    return unrolled(*arguments)
            raise

    def graph_function(*arrays: Any) -> list[Any]:
        if len(arrays) != len(loaded.feeds):
            names = [str(feed.port) for feed in loaded.feeds]
            raise InvalidArgumentError(f"give one array for each of {names}, not {len(arrays)}")
        results, outcome = run(list(map(_argument, loaded.feeds, arrays)))
        if outcome is not None:
            enforce(outcome)
        return list(results)

    return graph_function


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


def _trace(
    loaded: Loaded, iterations: int, enforced: bool, *arrays: Any
) -> tuple[list[Any], Outcome | None]:
    plan, checks = loaded.plan, Checks(enforced)
    tracer = Tracer(loaded, iterations, checks)
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        values = tracer.run(plan, list(arrays))
    for port, value in zip(plan.body.results, values, strict=True):
        if reason := narrowing(required(value).dtype):
            raise refusal(plan.body, plan.body.nodes[port.node], reason)
    results = iter(values)
    fetched = [port and jax.numpy.asarray(next(results)) for port in loaded.fetches]
    return fetched, checks.outcome(tracer.state)
