"""Ragged tensors: flat values, and a partition into rows for each ragged axis."""

from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels import sparse
from cluster.eager.kernels._indexing import read_int, read_ints, require_below
from cluster.eager.kernels._indexing import require_rank as require_least_rank
from cluster.eager.kernels._sparse import ragged_places, row_lengths, row_splits
from cluster.eager.kernels.nn_inputs import require_rank
from cluster.eager.kernels.numerics import is_integer
from cluster.eager.table import Namespace, kernel


def _nested_lengths(splits: list[Array], values: Array) -> list[Array]:
    require_least_rank(values, "values", 1)
    totals = [*(each.size - 1 for each in splits[1:]), len(values)]
    return list(map(row_lengths, splits, totals))


def _dense_indices(lengths: list[Array]) -> Array:
    """The index in the dense tensor of each flat value."""
    indices = np.arange(len(lengths[0]))[:, None]
    for level in lengths:
        rows, columns = ragged_places(level)
        indices = np.column_stack([indices[rows], columns])
    return indices


def _bounding_shape(lengths: list[Array], values: Array) -> Shape:
    return (len(lengths[0]), *(int(level.max(initial=0)) for level in lengths), *values.shape[1:])


@kernel("RaggedRange", host_only=True)
def ragged_range(xp: Namespace, *bounds: Array, Tsplits: Any) -> tuple[Array, Array]:
    if len({each.shape for each in bounds} - {()}) > 1 or max(each.ndim for each in bounds) > 1:
        raise InvalidArgumentError("the bounds and steps must be scalars, or vectors of one size")
    starts, limits, deltas = np.broadcast_arrays(*map(np.atleast_1d, bounds))
    if not deltas.all():
        raise InvalidArgumentError("no step can be 0")
    if is_integer(starts):  # Python's integers do not overflow
        steps = -((starts.astype(object) - limits.astype(object)) // deltas.astype(object))
    else:
        steps = np.ceil((limits - starts) / deltas).astype(np.float64)
    if not (steps < np.iinfo(Tsplits).max).all():
        raise InvalidArgumentError(f"a row has more values than {Tsplits} can count")
    lengths = np.maximum(steps, 0).astype(np.int64)
    splits, (rows, columns) = row_splits(lengths, Tsplits), ragged_places(lengths)
    if is_integer(starts):
        return splits, (starts[rows] + columns * deltas[rows]).astype(starts.dtype)
    # TensorFlow adds the step again and again, and so its rounding errors too.
    terms = np.where(columns == 0, starts[rows], deltas[rows])
    return splits, np.concatenate([row.cumsum() for row in np.split(terms, splits[1:-1])])


@kernel("RaggedGather", host_only=True)
def gather(
    xp: Namespace, splits: list[Array], values: Array, indices: Array, *, OUTPUT_RAGGED_RANK: int
) -> tuple[list[Array], Array]:
    lengths, dtype = _nested_lengths(splits, values), splits[0].dtype
    if (rank := indices.ndim + len(splits) - 1) != OUTPUT_RAGGED_RANK:
        raise InvalidArgumentError(f"OUTPUT_RAGGED_RANK must be {rank}, not {OUTPUT_RAGGED_RANK}")
    require_below(np, indices, "indices", len(lengths[0]))
    shape, picked = indices.shape, indices.reshape(-1)
    taken = [np.full(shape[:axis], shape[axis]).reshape(-1) for axis in range(1, len(shape))]
    for starts, level in zip(splits, lengths, strict=True):
        taken.append(level[picked])
        rows, columns = ragged_places(taken[-1])
        picked = starts[picked][rows] + columns
    return [row_splits(level, dtype) for level in taken[0 if shape else 1 :]], values[picked]


@kernel("RaggedTensorToSparse", host_only=True)
def to_sparse(xp: Namespace, splits: list[Array], values: Array) -> tuple[Array, Array, Array]:
    lengths = _nested_lengths(splits, values)
    rows, *inner = np.indices(values.shape).reshape(values.ndim, values.size)
    indices = np.column_stack([_dense_indices(lengths)[rows], *inner])
    return indices, values.reshape(-1), np.array(_bounding_shape(lengths, values), np.int64)


def _partition_lengths(kinds: tuple[str, ...], parts: list[Array], values: Array) -> list[Array]:
    require_least_rank(values, "values", 1)
    skipped = kinds[:1] == ("FIRST_DIM_SIZE",)
    if len(kinds) != len(parts) or len(kinds) == skipped:
        raise InvalidArgumentError(f"row_partition_types {kinds} must name each partition's type")
    count = read_int(parts[0], "the first dimension") if skipped else parts[0].size - 1
    lengths = []
    for kind, part in zip(kinds[skipped:], parts[skipped:], strict=True):
        require_rank(1, row_partition_tensors=part)
        if kind == "ROW_SPLITS" and len(part) == count + 1 > 0:
            lengths.append(row_lengths(part, int(part[-1])))
        elif kind == "VALUE_ROWIDS" and (skipped or lengths) and (part[1:] >= part[:-1]).all():
            require_below(np, part, "value_rowids", count)
            lengths.append(np.bincount(part, minlength=count))
        else:
            raise InvalidArgumentError(
                f"{kind} {part} is not the ROW_SPLITS or the sorted VALUE_ROWIDS of {count} rows"
            )
        count = int(lengths[-1].sum())
    if count != len(values):
        raise InvalidArgumentError(f"the rows hold {count} values, but there are {len(values)}")
    return lengths


@kernel("RaggedTensorToTensor", host_only=True)
def to_dense(
    xp: Namespace,
    sizes: Array,
    values: Array,
    default: Array,
    partitions: list[Array],
    *,
    row_partition_types: tuple[str, ...],
) -> Array:
    lengths = _partition_lengths(row_partition_types, partitions, values)
    bounds, outer = _bounding_shape(lengths, values), len(lengths) + 1
    is_unknown = sizes.ndim == 0 and sizes == -1
    wanted = bounds if is_unknown else read_ints(sizes, "shape", len(bounds))
    shape = tuple(bound if n == -1 else n for n, bound in zip(wanted, bounds, strict=True))
    if shape[outer:] != values.shape[1:]:
        raise InvalidArgumentError(f"the shape {wanted} must end in {values.shape[1:]}")
    result = np.broadcast_to(np.broadcast_to(default, shape[outer:]), shape).copy()
    indices = _dense_indices(lengths)
    inside = (indices < shape[:outer]).all(axis=1)
    result[tuple(indices[inside].T)] = values[inside]
    return result


@kernel("RaggedFillEmptyRows", host_only=True)
def fill_empty_rows(
    xp: Namespace, rows: Array, values: Array, count: Array, default: Array
) -> tuple[Array, ...]:
    require_rank(1, value_rowids=rows)
    require_rank(0, nrows=count)
    indices, *rest = sparse.fill_empty_rows(np, rows[:, None], values, count[None], default)
    return indices[:, 0], *rest
