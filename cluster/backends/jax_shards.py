"""A mesh tensor as a `jax.Array`, and the way between layouts and JAX's shardings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from cluster.core import dtypes
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.layout import Block, Layout, Mesh, Sharding
from cluster.spmd.shards import Shards


@dataclass(slots=True, repr=False, eq=False)
class JaxShards(Shards):
    """`blocks` reads each block from its device when it is first asked for."""

    array: jax.Array


class Placement:
    """Where one host's blocks lie among JAX's devices."""

    def __init__(self, mesh: Mesh, jax_mesh: jax.sharding.Mesh, positions: Sequence[int]) -> None:
        self.mesh, self.jax_mesh = mesh, jax_mesh
        self.devices: dict[int, Any] = {at: jax_mesh.devices.flat[at] for at in positions}

    def named(self, sharding: Sharding) -> NamedSharding:
        return NamedSharding(self.jax_mesh, PartitionSpec(*sharding))  # type: ignore[no-untyped-call]

    def wrap(self, layout: Layout, array: jax.Array) -> JaxShards:
        return JaxShards(layout, array.shape, array.dtype, _Blocks(self, layout, array), array)

    def put(self, shards: Shards) -> JaxShards:
        """NumPy blocks on their devices. Nothing travels between hosts."""
        layout = shards.layout
        blocks = [shards.blocks[layout.block_of(at)] for at in self.devices]
        with jax.enable_x64(True):
            try:
                pieces = jax.device_put(blocks, list(self.devices.values()))
            except TypeError as error:
                raise UnimplementedError(
                    f"JAX cannot hold {dtypes.name_of(shards.dtype)}: cast the value first, "
                    "or use `backend: numpy`"
                ) from error
            named = self.named(layout.sharding)
            array = jax.make_array_from_single_device_arrays(shards.shape, named, pieces)
        return self.wrap(layout, array)

    def nearest(self, chosen: jax.sharding.Sharding, shape: Shape) -> Sharding:
        """As much of what XLA chose as a layout can say: one whole axis for a dimension."""
        sizes = self.mesh.axes
        if isinstance(chosen, NamedSharding):
            entries = [*chosen.spec, *[None] * (len(shape) - len(chosen.spec))]
            axes = [max(e, key=sizes.__getitem__) if isinstance(e, tuple) else e for e in entries]
            return _evened(self.mesh, tuple(axes), shape)
        held = chosen.devices_indices_map(shape)
        slices = [held[device] for device in self.jax_mesh.devices.flat]

        def splits(axis: str, dim: int) -> bool:
            step = shape[dim] // sizes[axis]
            return 0 < step < shape[dim] and all(
                (index[dim].start or 0) // step == self.mesh.coordinate(at, axis)
                for at, index in enumerate(slices)
            )

        axes = [next((a for a in sizes if splits(a, dim)), None) for dim in range(len(shape))]
        return _evened(self.mesh, tuple(axes), shape)


def _evened(mesh: Mesh, sharding: Sharding, shape: Shape) -> Sharding:
    """`sharding`, replicated along each dimension that it would split unevenly."""
    return tuple(
        None if axis is None or size % mesh.axes[axis] else axis
        for axis, size in zip(sharding, shape, strict=True)
    )


def require_even(layout: Layout, shape: Shape) -> None:
    for dim, (size, parts) in enumerate(zip(shape, layout.parts, strict=True)):
        if size % parts:
            raise InvalidArgumentError(
                f"JAX splits only evenly, but dimension {dim} of the shape {tuple(shape)} does "
                f"not divide by the {parts} devices of the axis {layout.sharding[dim]!r}: "
                f"pad it to a multiple of {parts}, or leave it unsharded"
            )


class _Blocks(Mapping[Block, Array]):
    __slots__ = ("_array", "_layout", "_pieces", "_placement")

    def __init__(self, placement: Placement, layout: Layout, array: jax.Array) -> None:
        self._placement, self._layout, self._array = placement, layout, array
        self._pieces: dict[Block, Any] | None = None

    def _on_devices(self) -> dict[Block, Any]:
        if self._pieces is None:
            held = {shard.device: shard.data for shard in self._array.addressable_shards}
            devices = self._placement.devices.items()
            self._pieces = {self._layout.block_of(at): held[device] for at, device in devices}
        return self._pieces

    def __getitem__(self, block: Block) -> Array:
        return np.asarray(self._on_devices()[block])

    def __iter__(self) -> Iterator[Block]:
        return iter(self._on_devices())

    def __len__(self) -> int:
        return len(self._on_devices())
