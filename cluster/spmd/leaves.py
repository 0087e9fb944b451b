"""Mesh tensors and variables as the leaves of a checkpoint. A tensor never changes, so a snapshot
only refers to its blocks."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from cluster.checkpoint.leaves import handler
from cluster.checkpoint.leaves.handler import Holding, LeafHandler, Target, whole
from cluster.checkpoint.leaves.staging import Staging
from cluster.core import dtypes
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager import Tensor
from cluster.layout import Block, Layout
from cluster.spmd.device import MeshDevice
from cluster.spmd.shards import Shards
from cluster.spmd.variable import Variable


class MeshLeaves(LeafHandler):
    """Also takes a context's other tensors, and in `like` any object with a tuple as `sharding`."""

    def __init__(self, device: MeshDevice) -> None:
        self._device = device

    def owns(self, kind: type) -> bool:
        return issubclass(kind, Tensor | Variable)

    def claims(self, leaf: Any) -> bool:
        return isinstance(_sharding(leaf), tuple | list) and hasattr(leaf, "shape")

    def take(self, leaf: Any, staging: Staging) -> handler.LeafShards:
        tensor = leaf.value if isinstance(leaf, Variable) else leaf
        if not self._device.holds(tensor):
            if not isinstance(tensor, Tensor):
                raise InvalidArgumentError("it has no values: save tensors or arrays")
            array = tensor.numpy()
            return handler.LeafShards(array.dtype, whole(array.shape), lambda: [array], True)
        shards = self._device.shards_of(tensor)
        holding, blocks = _held(shards.layout, shards.shape, self._device.devices)
        return handler.LeafShards(
            shards.dtype,
            holding,
            lambda: [shards.blocks[block] for block in blocks],
            lineage=shards.lineage,
            is_on_mesh=True,
        )

    def target(self, leaf: Any, shape: Shape, dtype: np.dtype[Any]) -> Target:
        shape = tuple(map(int, leaf.shape))
        return self.target_in(self._layout_of(leaf), shape, leaf.dtype)

    def target_in(self, layout: Layout, shape: Shape, dtype: Any) -> Target:
        self._device.check_layout(layout, shape)
        return Target(dtypes.as_array_dtype(dtype), _held(layout, shape, self._device.devices)[0])

    def build(self, leaf: Any, target: Target, arrays: Sequence[Array]) -> Any:
        if _sharding(leaf) is None:
            return leaf.context.adopt(arrays[0], leaf.device)
        return self.hold(self._layout_of(leaf), target, arrays)

    def hold(self, layout: Layout, target: Target, arrays: Sequence[Array]) -> Tensor:
        shape = target.holding.shape
        blocks = dict(zip(_held(layout, shape, self._device.devices)[1], arrays, strict=True))
        return self._device.hold(Shards(layout, shape, target.dtype, blocks))

    def filler(self, leaf: Any) -> Callable[[Any], None] | None:
        return leaf.assign if isinstance(leaf, Variable) else None

    def _layout_of(self, leaf: Any) -> Layout:
        return self._device.layout_for(_sharding(leaf) or (), tuple(map(int, leaf.shape)))


def _sharding(leaf: Any) -> Any:
    """None for a leaf that is not on the mesh."""
    layout = getattr(leaf, "layout", None)
    return layout.sharding if isinstance(layout, Layout) else getattr(leaf, "sharding", None)


@lru_cache(maxsize=4096)
def _held(
    layout: Layout, shape: Shape, devices: Sequence[int]
) -> tuple[Holding, tuple[Block, ...]]:
    lowest: dict[Block, int] = {}
    for ordinal, device in enumerate(devices):
        lowest.setdefault(layout.block_of(device), ordinal)
    boxes = tuple(layout.box(shape, block) for block in lowest)
    return Holding(shape, boxes, tuple(lowest.values()), str(layout.sharding)), tuple(lowest)
