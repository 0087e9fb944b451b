"""Looking rows up, and adding into them. A sharded embedding table stays where it is."""

import numpy as np

from cluster.core.dtypes import Array, is_half
from cluster.core.errors import InvalidArgumentError
from cluster.eager.call import Runner
from cluster.layout.labels import Where
from cluster.spmd.rules.table import RuleResult, dims, rule
from cluster.spmd.sharded_op import ShardedOp


def _refuse_outside(indices: Array, outside: Array, size: int) -> None:
    if outside.any():
        raise InvalidArgumentError(f"the index {indices[outside].flat[0]} is not in [0, {size})")


@rule("Gather GatherV2")
def gather(op: ShardedOp) -> RuleResult:
    """Each block gives the rows that it has, and nothing for the rest; a sum joins them."""
    table, indices = op.inputs[:2]
    axis = op.axis(op.integers(2, 0) if op.name == "GatherV2" else 0, len(table.shape))
    batch = op.attrs.get("batch_dims", 0)
    batch += len(indices.shape) if batch < 0 else 0
    if not 0 <= batch <= min(axis, len(indices.shape)):
        return None
    size = table.shape[axis]
    can_add = table.dtype.kind in "iuc" or table.dtype in (np.float32, np.float64)
    can_add = can_add or is_half(table.dtype)
    labels = dims(table, whole=() if can_add else [axis])
    picks = tuple(("index", dim) for dim in range(batch, len(indices.shape)))

    def local(kernel: Runner, arrays: list[Array], where: Where) -> list[Array]:
        block, wanted, *rest = arrays
        start, stop = where.get(axis, (0, size))
        if stop - start == size:
            return kernel(arrays)
        wide = wanted.astype(np.int64)
        _refuse_outside(wide, (wide < 0) | (wide >= size), size)
        if start == stop:
            block = np.zeros((*block.shape[:axis], 1, *block.shape[axis + 1 :]), block.dtype)
        here = (wide >= start) & (wide < stop)
        [rows] = kernel([block, np.where(here, wide - start, 0).astype(wanted.dtype), *rest])
        spread = (*here.shape[:batch], *[1] * (axis - batch), *here.shape[batch:])
        here = here.reshape(spread + (1,) * (block.ndim - axis - 1))
        # Adding -0.0 changes no value, whereas adding 0.0 would change -0.0.
        return [np.where(here, rows, np.negative(np.zeros((), rows.dtype)))]

    output = (*labels[:axis], *picks, *labels[axis + 1 :])
    return op.blockwise([labels, (*labels[:batch], *picks)], [output], local)


@rule("UnsortedSegmentSum")
def segment_sum(op: ShardedOp) -> RuleResult:
    data, ids, _ = op.inputs
    count, labels = op.integers(2, 0), dims(data)
    if count < 0:
        return None

    def local(kernel: Runner, arrays: list[Array], where: Where) -> list[Array]:
        block, segments, total = arrays
        start, stop = where["segment"]
        wide = segments.astype(np.int64)
        _refuse_outside(wide, wide >= count, count)
        own = np.where((wide >= start) & (wide < stop), wide - start, -1)  # -1 is dropped
        return kernel([block, own.astype(segments.dtype), np.array(stop - start, total.dtype)])

    rank = len(ids.shape)
    output = ("segment", *labels[rank:])
    return op.blockwise([labels, labels[:rank]], [output], local, sizes={"segment": count})
