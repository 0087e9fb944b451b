"""What a sharding rule decided, kept so that the next op of the same form only computes."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias

from cluster.spmd.shards import Shards

# From an op's inputs to its outputs. It holds no tensor, and so serves any inputs of one form.
ShardedKernel: TypeAlias = Callable[[Sequence[Shards]], list[Shards]]
MAX_PLANS = 8192


class KernelCache:
    """Sharded kernels, by their inputs' shapes and shardings and the values that a rule read."""

    def __init__(self) -> None:
        self._plans: dict[tuple[Any, ...], ShardedKernel] = {}
        self._reads: dict[str, tuple[int, ...]] = {}  # by op, every input that its rule ever read

    def find(self, op: str, setting: Hashable, inputs: Sequence[Shards]) -> ShardedKernel | None:
        """`setting` is all else that a plan depends on."""
        return self._plans.get(_key(setting, inputs, self._reads.get(op, ())))

    def keep(
        self,
        op: str,
        setting: Hashable,
        inputs: Sequence[Shards],
        read: Collection[int],
        plan: ShardedKernel,
    ) -> None:
        if not all(inputs[index].is_whole for index in read):
            return  # a host sees only its part of the value, and would skip the gather alone
        if len(self._plans) >= MAX_PLANS:
            self._plans.clear()
        reads = self._reads[op] = tuple(sorted({*self._reads.get(op, ()), *read}))
        self._plans[_key(setting, inputs, reads)] = plan


def _key(setting: Hashable, inputs: Sequence[Shards], reads: tuple[int, ...]) -> tuple[Any, ...]:
    key: list[Any] = [setting, reads]
    for each in inputs:
        key += each.shape, each.layout.sharding
    for index in reads:
        for array in inputs[index].blocks.values():
            key.append(array.tobytes())
    return tuple(key)
