"""One host's part of a tensor on the mesh."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cluster.checkpoint.pieces.checksum import crc32c
from cluster.core import dtypes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.layout import Block, Layout

_CHUNK_BYTES = 1 << 20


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


def fingerprint(array: Array) -> int:
    """A checksum by which hosts find out whether they hold the same values."""
    if array.dtype == dtypes.STRING:
        return crc32c(repr(array.tolist()).encode())
    if array.nbytes <= _CHUNK_BYTES:
        return crc32c(array.tobytes())
    if array.flags.c_contiguous:
        return crc32c(array.reshape(-1).view(np.uint8).data)
    # In chunks, since a broadcast or a view of a mapped file may be larger than memory.
    crc, size = 0, _CHUNK_BYTES // array.itemsize
    items = array.view(f"V{array.itemsize}")
    for chunk in np.nditer(items, ["external_loop", "buffered"], order="C", buffersize=size):
        crc = crc32c(np.asarray(chunk).tobytes(), crc)
    return crc
