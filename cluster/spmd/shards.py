"""One host's part of a tensor on the mesh."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cluster.core import dtypes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.layout import Block, Layout


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Shards:
    """A mesh tensor's payload. Devices of one host that hold the same block share one array."""

    layout: Layout
    shape: Shape
    dtype: np.dtype[Any]
    blocks: Mapping[Block, Array]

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


def fingerprint(array: Array) -> int:
    """A checksum by which hosts find out whether they hold the same values."""
    if array.dtype == dtypes.STRING:
        return zlib.crc32(repr(array.tolist()).encode())
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
