"""The custom device that stands for the whole mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cluster.core import boxes, dtypes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager import CustomDevice, Op, Tensor
from cluster.layout import Block, Layout, Mesh
from cluster.layout.hosts import Hosts
from cluster.spmd.communicator import Communicator
from cluster.spmd.relayout import relayout
from cluster.spmd.shards import Shards
from cluster.spmd.variable import Variable


class MeshDevice(CustomDevice):
    """Holds this host's blocks of every mesh tensor, and the job's named variables."""

    def __init__(self, mesh: Mesh, hosts: Hosts, host: int, link: Communicator) -> None:
        super().__init__()
        self.mesh, self.hosts, self.host, self.link = mesh, hosts, host, link
        self.variables: dict[str, Variable] = {}

    def local_boxes(self, layout: Layout, shape: Shape) -> dict[Block, Box]:
        held = layout.blocks_on(self.hosts.devices(self.host))
        return {block: layout.box(shape, block) for block in held}

    def hold(self, shards: Shards) -> Tensor:
        for array in shards.blocks.values():
            array.flags.writeable = False
        return self.wrap(shards, shape=shards.shape, dtype=shards.dtype)

    def shards_of(self, tensor: Tensor) -> Shards:
        shards: Shards = tensor.payload
        return shards

    def holds(self, value: Any) -> bool:
        return isinstance(value, Tensor) and isinstance(value.payload, Shards)

    def build(
        self, make: Callable[[tuple[slice, ...]], Any], shape: Shape, dtype: Any, layout: Layout
    ) -> Tensor:
        """A tensor whose blocks are copies of what `make` returns for their slices."""
        blocks = {}
        for block, box in self.local_boxes(layout, shape).items():
            array = dtypes.as_array(make(boxes.slices(box)))
            if array.shape != boxes.shape_of(box) or array.dtype != dtype:
                raise InvalidArgumentError(
                    f"the block at {box} must be {dtypes.name_of(dtype)}"
                    f"{list(boxes.shape_of(box))}, but the function returned "
                    f"{dtypes.name_of(array.dtype)}{list(array.shape)}"
                )
            blocks[block] = np.array(array, order="C")
        return self.hold(Shards(layout, shape, dtype, blocks))

    def distribute(self, value: Any, sharding: Sequence[str | None]) -> Tensor:
        """Lay out a mesh tensor anew, or cut this host's blocks from a whole array."""
        if self.holds(value):
            layout = Layout.for_shape(self.mesh, sharding, value.shape)
            return self.hold(self.relayout(self.shards_of(value), layout))
        array = value.numpy() if isinstance(value, Tensor) else dtypes.as_array(value)
        layout = Layout.for_shape(self.mesh, sharding, array.shape)
        return self.build(
            lambda at: array[boxes.index(boxes.of_slices(at))], array.shape, array.dtype, layout
        )

    def relayout(self, shards: Shards, layout: Layout) -> Shards:
        return relayout(shards, layout, self.hosts, self.host, self.link)

    def gather(self, shards: Shards) -> Array:
        [array] = self.relayout(
            shards, Layout.for_shape(self.mesh, (), shards.shape)
        ).blocks.values()
        return array

    def define(self, name: str, value: Tensor) -> Variable:
        """Make or replace a named variable. References to the one it replaces follow along."""
        if not isinstance(name, str) or not name or name.startswith("\0"):
            raise InvalidArgumentError(f"a variable's name is some text, not {name!r}")
        variable = self.variables.setdefault(name, Variable(self, name, value))
        variable._value = value
        return variable

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        return tensor if self.holds(tensor) else self.distribute(tensor, ())

    def copy_from_device(self, tensor: Tensor, target_name: str) -> Tensor:
        return self.context.adopt(self.gather(self.shards_of(tensor)), target_name)

    def execute(self, op: Op) -> list[Tensor]:
        """Every host runs the op on whole inputs, so the results are replicated."""
        cpu = self.context.host_cpu
        inputs = [self.context.copy(tensor, cpu) for tensor in op.inputs]
        outputs = self.context.execute(op.name, inputs, op.attrs, cpu)
        return [self.distribute(output, ()) for output in outputs]
