"""One op on the mesh, as its sharding rule sees it, and the ways that a rule can run it."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cluster.core.dtypes import Array, Shape, is_half
from cluster.core.errors import InvalidArgumentError
from cluster.eager import Op
from cluster.eager.call import Call
from cluster.layout import Layout, Sharding
from cluster.layout.labels import Label, LabeledOperand, Labels, plan_split
from cluster.spmd.blockwise import FLOAT32, Blockwise, Local
from cluster.spmd.kernel_cache import ShardedKernel
from cluster.spmd.shards import Shards

if TYPE_CHECKING:
    from cluster.spmd.device import MeshDevice


class ShardedOp:
    """One call of an op on mesh tensors, as its sharding rule sees it."""

    def __init__(self, device: "MeshDevice", op: Op, inputs: list[Shards]) -> None:
        self.device, self.name, self.attrs, self.inputs = device, op.name, op.attrs, inputs
        self.call, self.kernel = op.call, device.context.runner(op.call)
        self.inputs_read: set[int] = set()

    def read(self, index: int) -> Array:
        """An input that describes the op, such as its axes. A plan may depend on no other value."""
        self.inputs_read.add(index)
        return self.device.gather(self.inputs[index])

    def constant(self, index: int) -> Any:
        """`read`, as Python values."""
        return self.read(index).tolist()

    def integers(self, index: int, rank: int) -> Any:
        if len(self.inputs[index].shape) != rank:
            shape = self.inputs[index].shape
            raise InvalidArgumentError(f"input {index} must have rank {rank}, not shape {shape}")
        return self.constant(index)

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise InvalidArgumentError(f"there is no axis {axis} among {rank} dimensions")
        return axis % rank

    def preview(self, *data: int) -> list[Array]:
        """The kernel's checks and output shapes, for an op that makes a view of its `data`."""
        arrays = [
            shards.stand_in() if index in data else self.read(index)
            for index, shards in enumerate(self.inputs)
        ]
        return self.kernel(arrays)

    def wanted(self, shape: Shape) -> Sharding | None:
        """The sharding that the caller would like a result of this shape to have."""
        wanted = self.device.wanted
        return wanted[1] if wanted is not None and wanted[0] == shape else None

    def relayout(self, shards: Shards, sharding: Sharding) -> Shards:
        return self.device.collectives.relayout(shards, self.layout(sharding))

    def layout(self, sharding: Sharding) -> Layout:
        return self.device.layout(sharding)

    def apply(self, name: str, *inputs: Any, **attrs: Any) -> Shards:
        """Another op on the mesh, for a rule that is made of several."""
        device = self.device
        tensors = [device.hold(each) if isinstance(each, Shards) else each for each in inputs]
        return device.shards_of(device.context.execute(name, tensors, attrs, device.name)[0])

    def cast(self, shards: Shards, dtype: np.dtype[Any]) -> Shards:
        return shards if shards.dtype == dtype else self.apply("Cast", shards, DstT=dtype)

    def blockwise(
        self,
        inputs: Sequence[Labels | None],
        outputs: Sequence[Labels],
        local: Local | None = None,
        *,
        reduce: str = "sum",
        sizes: Mapping[Label, int] | None = None,
    ) -> ShardedKernel:
        """To run the kernel, or `local`, once for each distinct share. See cluster.layout.labels.

        An input whose labels are None, or missing at the end, is needed whole.
        """
        operands = []
        for index, shards in enumerate(self.inputs):
            labels = inputs[index] if index < len(inputs) else None
            labels = (None,) * len(shards.shape) if labels is None else labels
            operands.append(LabeledOperand(labels, shards.shape, shards.layout.sharding))
        device = self.device
        split = plan_split(
            device.mesh,
            device.devices,
            tuple(operands),
            tuple(outputs),
            tuple(sizes.items()) if sizes else (),
            device.wanted,
        )
        work = 0
        for shards, operand, layout in zip(self.inputs, operands, split.inputs, strict=True):
            work += math.prod(layout.local_shape(shards.shape)) * shards.dtype.itemsize
            for dim, parts in enumerate(shards.layout.parts):
                if parts > 1 and shards.shape[dim] > 1 and operand.labels[dim] is None:
                    device.note_gather(self.name, f"needs dimension {dim} whole", shards)
        kernel, half = self.kernel, None
        if reduce in ("sum", "prod") and any(device.mesh.axes[at] > 1 for at in split.reduced_axes):
            half = next((each.dtype for each in self.inputs if is_half(each.dtype)), None)
        if half is not None:  # so that the result is rounded once, as on one device
            attrs = {
                k: FLOAT32 if isinstance(v, np.dtype) and v == half else v
                for k, v in self.attrs.items()
            }
            kernel = device.context.runner(Call(self.name, attrs))
        return Blockwise(device, self.name, split, outputs, kernel, local, reduce, half, work)
