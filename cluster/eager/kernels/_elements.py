"""What tensor lists and TensorArrays share: partly known shapes, and joining and cutting."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from cluster.core.dtypes import RESOURCE, Array, DType, Opaque, Shape, name_of
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._indexing import read_shape, require_rank

PartialShape: TypeAlias = Shape | None  # None is an unknown rank, and -1 an unknown size


def merge_shapes(first: PartialShape, second: PartialShape) -> PartialShape:
    """All that the two say together."""
    if first is None or second is None or first == second:
        return second if first is None else first
    if len(first) != len(second) or any(
        a != b and min(a, b) >= 0 for a, b in zip(first, second, strict=True)
    ):
        raise InvalidArgumentError(f"the element shapes {first} and {second} are not compatible")
    return tuple(map(max, first, second))


def is_known(shape: PartialShape) -> bool:
    return shape is not None and -1 not in shape


def known(shape: PartialShape) -> Shape:
    if shape is None or -1 in shape:
        raise InvalidArgumentError(
            f"no element was written to give a shape, and element_shape is "
            f"{'unknown' if shape is None else shape}: give all of it"
        )
    return shape


def shape_of(element: Any) -> Shape:
    return getattr(element, "shape", ())  # a handle is a scalar


def dtype_of(element: Any) -> DType:
    return getattr(element, "dtype", RESOURCE)


def require_dtype(held: DType, wanted: DType) -> None:
    if held != wanted:
        raise InvalidArgumentError(f"the elements are {name_of(held)}, not {name_of(wanted)}")


def array_dtype(dtype: DType) -> np.dtype[Any]:
    if isinstance(dtype, Opaque):
        raise UnimplementedError(f"a {dtype} can only be a scalar: move such elements one by one")
    return dtype


def rows_of(value: Array) -> list[Array]:
    require_rank(value, "value", 1)
    return [value[at, ...] for at in range(len(value))]


def cut(value: Array, lengths: Array) -> list[Array]:
    require_rank(value, "value", 1)
    sizes = read_shape(lengths, "lengths")
    if sum(sizes) != len(value):
        raise InvalidArgumentError(f"the lengths add up to {sum(sizes)}, not to {len(value)} rows")
    return [value[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def join(elements: Sequence[Array]) -> tuple[Array, Array]:
    """The elements end to end, and the length of each."""
    return np.concatenate(elements), np.array([len(each) for each in elements], np.int64)
