"""Groups the tensors that are alike on every rank, so that each group is planned once."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

# For each tensor, in the order of their names, the number of its kind. Packed, to be sent.
Partition: TypeAlias = bytes


def partition(keys: Iterable[Hashable]) -> tuple[Partition, list[int]]:
    """Tensors with equal keys are one kind. Also gives the first tensor of each."""
    numbers: dict[Hashable, int] = {}
    kinds, firsts = array("I"), list[int]()
    for position, key in enumerate(keys):
        if (number := numbers.setdefault(key, len(numbers))) == len(firsts):
            firsts.append(position)
        kinds.append(number)
    return kinds.tobytes(), firsts


def kinds_in(packed: Partition) -> Sequence[int]:
    return memoryview(packed).cast("I")


def common(partitions: Iterable[Partition]) -> Partition:
    """The coarsest that parts whatever any rank tells apart. Usually they are all the same."""
    distinct = list(dict.fromkeys(partitions))
    if len(distinct) == 1:
        return distinct[0]
    return partition(zip(*map(kinds_in, distinct), strict=True))[0]


def members(packed: Partition) -> list[list[int]]:
    """The tensors of each kind."""
    found: dict[int, list[int]] = {}
    for position, kind in enumerate(kinds_in(packed)):
        found.setdefault(kind, []).append(position)
    return list(found.values())
