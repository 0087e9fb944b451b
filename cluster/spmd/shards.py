"""One host's part of a tensor on the mesh."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cluster.core import dtypes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.layout import Block, Layout


@dataclass(slots=True, repr=False, eq=False)
class Shards:
    """A mesh tensor's payload. Devices of one host that hold the same block share one array."""

    layout: Layout
    shape: Shape
    dtype: np.dtype[Any]
    blocks: Mapping[Block, Array]
    # A digest of the plain arrays that it was computed from, and so equal on hosts that agree. It
    # is set as the tensor is made; nothing else here ever changes.
    lineage: int | None = field(default=None, kw_only=True)

    def box(self, block: Block) -> Box:
        return self.layout.box(self.shape, block)

    @property
    def is_whole(self) -> bool:
        return not any(self.layout.sharding)

    def stand_in(self) -> Array:
        """An array of this shape and dtype that takes no memory, for ops that read only those."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def __repr__(self) -> str:
        return f"{dtypes.name_of(self.dtype)}{list(self.shape)} sharded {self.layout.sharding}"
