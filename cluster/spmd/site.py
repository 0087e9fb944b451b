"""One op on the mesh, as its sharding rule sees it, and the ways that a rule can run it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import ml_dtypes
import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager import Op
from cluster.eager.call import Call
from cluster.layout import Block, Layout, Sharding
from cluster.layout.labels import Label, Labels, Operand, Share, Split, Where, plan_split
from cluster.spmd.shards import Shards

if TYPE_CHECKING:
    from cluster.spmd.device import MeshDevice

Local: TypeAlias = Callable[[list[Array], Where], Sequence[Array]]
HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
FLOAT32 = np.dtype(np.float32)


class Site:
    def __init__(self, device: "MeshDevice", op: Op, inputs: list[Shards]) -> None:
        self.device, self.name, self.attrs, self.inputs = device, op.name, op.attrs, inputs
        self.kernel = device.context.runner(op.call)

    def constant(self, index: int) -> Any:
        """An input that describes the op, such as its axes, as Python values."""
        return self.device.gather(self.inputs[index]).tolist()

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
            shards.stand_in() if index in data else self.device.gather(shards)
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
    ) -> list[Shards]:
        """Run the kernel, or `local`, once for each distinct share. See cluster.layout.labels.

        An input whose labels are None, or missing at the end, is needed whole.
        """
        operands = []
        for index, shards in enumerate(self.inputs):
            labels = inputs[index] if index < len(inputs) else None
            labels = (None,) * len(shards.shape) if labels is None else labels
            operands.append(Operand(labels, shards.shape, shards.layout.sharding))
        device = self.device
        split = plan_split(
            device.mesh,
            device.devices,
            tuple(operands),
            tuple(outputs),
            tuple(sizes.items()) if sizes else (),
            device.wanted,
        )
        arranged = list(map(self._arrange, self.inputs, operands, split.inputs))
        dtype = None
        halves = [each.dtype for each in self.inputs if each.dtype in HALVES]
        widen = bool(halves) and reduce in ("sum", "prod") and self._reduces(split)
        if widen:  # so that the result is rounded once, as on one device
            dtype = halves[0]
            attrs = {
                k: FLOAT32 if isinstance(v, np.dtype) and v == dtype else v
                for k, v in self.attrs.items()
            }
            self.kernel = device.context.runner(Call(self.name, attrs))

        def run(share: Share) -> Sequence[Array]:
            arrays = [each.blocks[at] for each, at in zip(arranged, share.inputs, strict=True)]
            if widen:
                arrays = [a.astype(FLOAT32) if a.dtype == dtype else a for a in arrays]
            return self.kernel(arrays) if local is None else local(arrays, share.where)

        first = zip(arranged, split.shares[0].inputs, strict=True)
        work = sum(shards.blocks[block].nbytes for shards, block in first)
        results = device.context.map_blocks(run, split.shares, work)
        return [
            self._collect(split, index, labels, [made[index] for made in results], reduce, dtype)
            for index, labels in enumerate(outputs)
        ]

    def _reduces(self, split: Split) -> bool:
        return any(self.device.mesh.axes[axis] > 1 for axis in split.reduced_axes)

    def _arrange(self, shards: Shards, operand: Operand, layout: Layout) -> Shards:
        if operand.sharding == layout.sharding:
            return shards
        for dim, parts in enumerate(shards.layout.parts):
            if parts > 1 and shards.shape[dim] > 1 and operand.labels[dim] is None:
                self.device.note_gather(self.name, f"needs dimension {dim} whole", shards)
        return self.device.collectives.relayout(shards, layout, self.name)

    def _collect(
        self, split: Split, index: int, labels: Labels, arrays: list[Array], how: str, narrow: Any
    ) -> Shards:
        pairs = zip(labels, arrays[0].shape, strict=True)
        shape = tuple(size if label is None else split.sizes[label] for label, size in pairs)
        terms = {share.outputs[index]: a for share, a in zip(split.shares, arrays, strict=True)}
        layout = split.outputs[index]
        blocks: dict[Block, Array]
        if split.reduced_axes:
            blocks = self.device.collectives.reduce(
                terms, shape, layout, split.reduced_axes, split.result, how, self.name
            )
            layout = split.result
        else:
            blocks = {block: array for (block, _), array in terms.items()}
        if narrow is not None:
            with np.errstate(all="ignore"):
                blocks = {block: array.astype(narrow) for block, array in blocks.items()}
        return Shards(layout, shape, arrays[0].dtype if narrow is None else narrow, blocks)
