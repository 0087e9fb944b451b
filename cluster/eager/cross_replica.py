"""The collectives of a TPU graph's replicas, as values: who needs whose tensor, and for what."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, TypeAlias

from cluster.core import dtypes
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError

Groups: TypeAlias = tuple[tuple[int, ...], ...]


class Collective(ABC):
    """A cross-replica op: which replicas feed each replica, and how their tensors combine."""

    @abstractmethod
    def sources(self, replica: int) -> tuple[int, ...]: ...

    @abstractmethod
    def result(self, xp: Any, values: Mapping[int, Any], replica: int) -> Any:
        """`values` has those of the replica itself and of its sources."""


@dataclass(frozen=True)
class _Grouped(Collective):
    groups: Groups

    def sources(self, replica: int) -> tuple[int, ...]:
        return self._group_of[replica]

    @cached_property
    def _group_of(self) -> dict[int, tuple[int, ...]]:
        return {replica: group for group in self.groups for replica in group}


@dataclass(frozen=True)
class Sum(_Grouped):
    """`CrossReplicaSum`, within each group."""

    def result(self, xp: Any, values: Mapping[int, Any], replica: int) -> Any:
        total = reduce(xp.add, (widened(values[each]) for each in self.sources(replica)))
        return total.astype(values[replica].dtype)


@dataclass(frozen=True)
class AllToAll(_Grouped):
    """`AllToAll`: each replica of a group gets one piece of every member's tensor."""

    split: int
    concat: int

    def result(self, xp: Any, values: Mapping[int, Any], replica: int) -> Any:
        group = self.sources(replica)
        place = group.index(replica)
        blocks = [xp.split(values[each], len(group), self.split)[place] for each in group]
        return xp.concatenate(blocks, self.concat)


@dataclass(frozen=True)
class Permute(Collective):
    """`CollectivePermute`: each source's tensor goes to its target."""

    pairs: tuple[tuple[int, int], ...]  # source and target

    def sources(self, replica: int) -> tuple[int, ...]:
        return tuple(source for source, target in self.pairs if target == replica)

    def result(self, xp: Any, values: Mapping[int, Any], replica: int) -> Any:
        sources = self.sources(replica)
        return values[sources[0]] if sources else xp.zeros_like(values[replica])


def widened(value: Any) -> Any:
    return value.astype("float32") if dtypes.is_half(value.dtype) else value


def collective_of(
    op: str, attrs: Mapping[str, Any], shape: Shape, table: Array, replicas: int
) -> Collective:
    """From a node's attributes, its operand's shape, and its groups or pairs."""
    if op == "CollectivePermute":
        return Permute(_pairs(table, replicas))
    groups = _groups(table, replicas)
    if op == "CrossReplicaSum":
        return Sum(groups)
    split, concat, count = attrs["split_dimension"], attrs["concat_dimension"], len(groups[0])
    if not (0 <= split < len(shape) and 0 <= concat < len(shape)):
        raise InvalidArgumentError(f"it has no dimensions {split} and {concat} to split and join")
    if attrs["split_count"] != count or shape[split] % count:
        raise InvalidArgumentError(
            f"split_count is {attrs['split_count']}, but it must be the size of a group, {count}, "
            f"and divide dimension {split}"
        )
    return AllToAll(groups, split, concat)


def _groups(table: Array, replicas: int) -> Groups:
    if not table.size:  # as in XLA
        return (tuple(range(replicas)),)
    if table.ndim != 2 or sorted(table.flat) != list(range(replicas)):
        raise InvalidArgumentError(
            f"group_assignment must be a matrix that names each of the {replicas} replicas once, "
            f"not {table.tolist()}"
        )
    return tuple(map(tuple, table.tolist()))


def _pairs(table: Array, replicas: int) -> tuple[tuple[int, int], ...]:
    is_sound = table.ndim == 2 and table.shape[1] == 2 and ((table >= 0) & (table < replicas)).all()
    if not is_sound or any(len(set(column)) < len(column) for column in table.T.tolist()):
        raise InvalidArgumentError(
            f"source_target_pairs must pair replicas from 0 to {replicas - 1}, with no source or "
            f"target twice, not {table.tolist()}"
        )
    return tuple(map(tuple, table.tolist()))
