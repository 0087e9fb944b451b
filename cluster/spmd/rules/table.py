"""The table of sharding rules."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from cluster.layout.labels import Labels
from cluster.spmd.shards import Shards
from cluster.spmd.site import Site

# A rule gives None for a call that it does not cover.
Rule: TypeAlias = Callable[[Site], Sequence[Shards] | None]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """`names` are separated by white space."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def dims(shards: Shards, whole: Sequence[int] = ()) -> Labels:
    """Each dimension labelled by its number, except those that are needed `whole`."""
    return tuple(None if dim in whole else dim for dim in range(len(shards.shape)))
