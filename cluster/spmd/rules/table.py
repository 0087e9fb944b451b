"""The table of sharding rules."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from cluster.layout.labels import Labels
from cluster.spmd.kernel_cache import ShardedKernel
from cluster.spmd.sharded_op import ShardedOp
from cluster.spmd.shards import Shards

# A rule gives a plan where it can, since the device keeps that and asks no more. A rule that is
# made of other ops gives the outputs, and one that does not cover the call gives None.
RuleResult: TypeAlias = ShardedKernel | list[Shards] | None
ShardingRule: TypeAlias = Callable[[ShardedOp], RuleResult]
RULES: dict[str, ShardingRule] = {}


def rule(names: str) -> Callable[[ShardingRule], ShardingRule]:
    """`names` are separated by white space."""

    def register(function: ShardingRule) -> ShardingRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def dims(shards: Shards, whole: Sequence[int] = ()) -> Labels:
    """Each dimension labelled by its number, except those that are needed `whole`."""
    return tuple(None if dim in whole else dim for dim in range(len(shards.shape)))
