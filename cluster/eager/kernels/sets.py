"""Set operations. A tensor's last axis holds the members of each set."""

import operator
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._sparse import require_canonical, sparse_shape
from cluster.eager.kernels.nn_inputs import require_rank
from cluster.eager.table import Namespace, add_kernels, kernel

_OPERATIONS = {
    "a-b": operator.sub,
    "b-a": lambda a, b: b - a,
    "intersection": operator.and_,
    "union": operator.or_,
}


class _Sets(NamedTuple):
    shape: Shape  # without the last axis
    members: defaultdict[Shape, set[Any]]


def _read_sets(parts: tuple[Array, ...], validate_indices: bool) -> _Sets:
    """From a dense tensor, or the three parts of a sparse one."""
    shape = parts[0].shape if len(parts) == 1 else sparse_shape(*parts)
    if len(shape) < 2:
        raise InvalidArgumentError(f"a tensor of sets must have rank 2 or more, not shape {shape}")
    members: defaultdict[Shape, set[Any]] = defaultdict(set)
    if len(parts) == 1:
        members.update((at, set(parts[0][at].tolist())) for at in np.ndindex(shape[:-1]))
    else:
        if validate_indices:
            require_canonical(parts[0])
        for index, value in zip(parts[0].tolist(), parts[1].tolist(), strict=True):
            members[tuple(index[:-1])].add(value)
    return _Sets(shape[:-1], members)


def _combine(
    first_parts: int,
    xp: Namespace,
    *parts: Array,
    set_operation: str,
    validate_indices: bool,
    T: Any,
) -> tuple[Array, Array, Array]:
    if (operation := _OPERATIONS.get(set_operation.lower())) is None:
        raise InvalidArgumentError(f"{set_operation!r} is not one of {', '.join(_OPERATIONS)}")
    a = _read_sets(parts[:first_parts], validate_indices)
    b = _read_sets(parts[first_parts:], validate_indices)
    if a.shape != b.shape:
        raise InvalidArgumentError(f"cannot pair {a.shape} sets with {b.shape} sets")
    indices, values, width = list[Shape](), [], 0
    for at in sorted({*a.members, *b.members}):
        found = sorted(operation(a.members[at], b.members[at]))
        indices += [(*at, column) for column in range(len(found))]
        values += found
        width = max(width, len(found))
    sizes = np.array([*a.shape, width], np.int64)
    return np.array(indices, np.int64).reshape(-1, len(sizes)), np.array(values, T), sizes


add_kernels(
    {
        "DenseToDenseSetOperation": partial(_combine, 1),
        "DenseToSparseSetOperation": partial(_combine, 1),
        "SparseToSparseSetOperation": partial(_combine, 3),
    },
    host_only=True,
)


@kernel("SetSize", host_only=True)
def set_size(xp: Namespace, *parts: Array, validate_indices: bool) -> Array:
    sets = _read_sets(parts, validate_indices)
    sizes = np.zeros(sets.shape, np.int32)
    for at, members in sets.members.items():
        sizes[at] = len(members)
    return sizes


@kernel("ListDiff", host_only=True)
def list_diff(xp: Namespace, x: Array, y: Array, *, out_idx: np.dtype[Any]) -> tuple[Array, Array]:
    require_rank(1, x=x, y=y)
    removed = set(y.tolist())
    kept = np.array([at for at, each in enumerate(x.tolist()) if each not in removed], out_idx)
    return x[kept], kept
