"""The usual plan of an op: its kernel on each share of the work, then any reduction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cluster.core.dtypes import Array
from cluster.eager.call import Runner
from cluster.layout import Block
from cluster.layout.labels import Labels, Split, Where, WorkItem
from cluster.spmd.shards import Shards

if TYPE_CHECKING:
    from cluster.spmd.device import MeshDevice

Local: TypeAlias = Callable[[Runner, list[Array], Where], Sequence[Array]]
FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True, slots=True)
class Blockwise:
    """A sharded kernel that runs an op's kernel on each work item, then reduces.

    With `half`, inputs of that dtype reach `kernel` as float32, and the results round back.
    """

    device: "MeshDevice"
    name: str
    split: Split
    outputs: Sequence[Labels]
    kernel: Runner
    local: Local | None
    reduce: str
    half: np.dtype[Any] | None
    work: int  # the bytes that one share reads

    def __call__(self, inputs: Sequence[Shards]) -> list[Shards]:
        relayout, name = self.device.collectives.relayout, self.name
        pairs = zip(inputs, self.split.inputs, strict=True)
        blocks = [relayout(shards, layout, name).blocks for shards, layout in pairs]

        def run(share: WorkItem) -> Sequence[Array]:
            arrays = [each[at] for each, at in zip(blocks, share.inputs, strict=True)]
            if self.half is not None:
                arrays = [a.astype(FLOAT32) if a.dtype == self.half else a for a in arrays]
            if self.local is None:
                return self.kernel(arrays)
            return self.local(self.kernel, arrays, share.where)

        results = self.device.context.map_blocks(run, self.split.shares, self.work)
        return [self._collect(*output) for output in enumerate(zip(*results, strict=True))]

    def _collect(self, index: int, arrays: Sequence[Array]) -> Shards:
        split, dtype = self.split, arrays[0].dtype
        sizes = zip(self.outputs[index], arrays[0].shape, strict=True)
        shape = tuple([size if label is None else split.sizes[label] for label, size in sizes])
        layout, made = split.outputs[index], zip(split.shares, arrays, strict=True)
        blocks: dict[Block, Array]
        if split.reduced_axes:
            terms = {share.outputs[index]: array for share, array in made}
            axes = split.reduced_axes
            blocks = self.device.collectives.reduce(
                terms, shape, layout, axes, split.result, self.reduce, self.name, self.half
            )
            layout = split.result
        else:
            blocks = {share.outputs[index][0]: array for share, array in made}
        if self.half is not None:
            dtype = self.half
            with np.errstate(all="ignore"):
                blocks = {block: array.astype(dtype) for block, array in blocks.items()}
        return Shards(layout, shape, dtype, blocks)
