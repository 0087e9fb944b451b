"""A graph as a function for `jax.jit`. docs/graphs/jax.md says what is traced and what refused."""

import reprlib
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.graph.model import Graph

if TYPE_CHECKING:  # it imports JAX
    from cluster.graph.tracing.function import GraphFunction


def to_jax(
    g: Graph,
    fetches: Sequence[str],
    feeds: Sequence[str] = (),
    *,
    checks: bool = True,
    initialize: bool = False,
) -> "GraphFunction":
    """A function from the arrays of `feeds`, in order, to a list of those of `fetches`.

    With `checks` off, a failed Assert or a bad index is no error. With `initialize`, a model
    that has no checkpoint gets its variables' initial values. The function also takes `key`,
    for random ops, and `variables`, to replace those in its attribute of that name.
    """
    return traced(g, fetches, feeds, checks=checks, initialize=initialize)


def traced(
    g: Graph,
    fetches: Sequence[str],
    feeds: Sequence[str],
    init: Sequence[str] = (),
    *,
    checks: bool = True,
    initialize: bool = False,
) -> "GraphFunction":
    """The nodes of `init` run first, once, on NumPy."""
    if find_spec("jax") is None:
        raise FailedPreconditionError("JAX is not installed: pip install 'podslice[jax]'")
    from cluster.graph.tracing.function import GraphFunction
    from cluster.graph.tracing.loading import load

    if not isinstance(g, Graph):
        raise InvalidArgumentError(
            f"to_jax takes a Graph, not {reprlib.repr(g)}: get one from graph.load"
        )
    loaded = load(g, _names(fetches, "fetches"), _names(feeds, "feeds"), init, initialize)
    return GraphFunction(loaded, checks)


def _names(given: Any, what: str) -> list[str]:
    is_list = hasattr(given, "__iter__") and not isinstance(given, str | set | frozenset)
    names = list(given) if is_list else [given]
    if not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(
            f"give the {what} as a list of names, as in ['x:0'], not {reprlib.repr(given)}"
        )
    return names
