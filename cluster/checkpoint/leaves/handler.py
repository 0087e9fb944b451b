"""The seam between a checkpoint and a framework: a leaf as boxes of NumPy arrays, and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cluster.checkpoint.leaves.staging import Staging
from cluster.core import boxes, nests
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape


@dataclass(frozen=True, slots=True, eq=False)
class Holding:
    """The distinct boxes of a tensor that one rank holds, which may be none.

    Tensors that share this very object share a plan, so a handler should cache it.
    """

    shape: Shape
    boxes: tuple[Box, ...]
    devices: tuple[int, ...]  # for each box, its lowest holder among this rank's devices
    sharding: str = "()"  # for messages; the same on every rank


@lru_cache(maxsize=4096)
def whole(shape: Shape) -> Holding:
    """Of a tensor that every rank has."""
    return Holding(shape, (boxes.whole(shape),), (0,))


class LeafShards(NamedTuple):
    """One rank's part of a leaf that is being saved."""

    dtype: np.dtype[Any]
    holding: Holding
    arrays: Callable[[], Sequence[Array]]  # one for each box; called on the save thread
    must_be_equal: bool = False  # whether nothing but a checksum shows that the ranks agree
    lineage: int | None = None  # a digest of its origin, which must be the same on every rank
    is_per_rank: bool = False  # a string scalar; the ranks' are stored as one vector
    is_on_mesh: bool = False  # a tensor of a job's mesh device
    spans_processes: bool = False  # computed by XLA's collectives
    cure: str | None = None  # for ranks that are not equal, if the usual advice is not the best


class Target(NamedTuple):
    """What one rank needs for a leaf of `like`."""

    dtype: np.dtype[Any]
    holding: Holding


class LeafHandler(ABC):
    """Its errors need not name the leaf."""

    @abstractmethod
    def owns(self, kind: type) -> bool: ...

    def claims(self, leaf: Any) -> bool:
        """Whether a leaf whose type no handler owns is this one's all the same."""
        return False

    def open_node(self, node: Any) -> nests.Opened | None:
        """One level of a container that only this framework knows."""
        return None

    def complete(self, like: Any, stored: Sequence[str], rename: Callable[[str], str]) -> Any:
        """`like`, with leaves added where the framework leaves them out until their first use.

        `rename` gives the name that a leaf would have among the `stored` ones.
        """
        return like

    def wait_for(self, leaf: Any) -> None:  # noqa: B027
        """Until the device has computed it."""

    @abstractmethod
    def take(self, leaf: Any, staging: Staging) -> LeafShards:
        """On the program's thread. What can change once the save has begun goes to `staging`."""

    @abstractmethod
    def target(self, leaf: Any, shape: Shape, dtype: np.dtype[Any]) -> Target:
        """What `leaf` asks of a tensor that is stored with this shape and dtype."""

    @abstractmethod
    def build(self, leaf: Any, target: Target, arrays: Sequence[Array]) -> Any:
        """The new leaf, from one array for each box. It must not communicate or change `leaf`."""

    def filler(self, leaf: Any) -> Callable[[Any], None] | None:
        """For a leaf that stays in the result: what gives it the new value, once all are built."""
        return None
