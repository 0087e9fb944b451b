"""Sharding rules, by op name. An op that has none runs on its gathered inputs."""

from cluster.spmd.rules import (  # noqa: F401
    contractions,
    creation,
    dtensor,
    elementwise,
    indexing,
    reductions,
    reshaping,
    softmax,
    windows,
)
from cluster.spmd.rules.table import RULES

__all__ = ["RULES"]
