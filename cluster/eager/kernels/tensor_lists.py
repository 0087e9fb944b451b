"""Tensor lists: immutable, yet a push, a pop or a change of one item does not copy the list."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cluster.core.dtypes import VARIANT, Array, DType, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels import variants
from cluster.eager.kernels._elements import (
    PartialShape,
    array_dtype,
    cut,
    dtype_of,
    is_known,
    join,
    known,
    merge_shapes,
    require_dtype,
    rows_of,
    shape_of,
)
from cluster.eager.kernels._indexing import read_int, read_ints, read_shape, zeros
from cluster.eager.kernels._slots import Slots
from cluster.eager.table import Namespace, kernel


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class TensorList(variants.Variant):
    """An item that was never set reads as zeros. A `capacity` of -1 is no limit."""

    element_dtype: DType
    element_shape: PartialShape
    items: Slots
    capacity: int = -1

    def __repr__(self) -> str:
        return f"<list of {self.items.length} tensors>"

    def holding(self, items: Slots) -> "TensorList":
        return TensorList(self.element_dtype, self.element_shape, items, self.capacity)

    def zeros_like(self) -> "TensorList":
        items = self.items.mapped(variants.zeros_like)
        return TensorList(self.element_dtype, self.element_shape, items)

    def plus(self, other: "TensorList") -> "TensorList":
        require_dtype(self.element_dtype, other.element_dtype)
        shape = merge_shapes(self.element_shape, other.element_shape)
        if self.items.length != other.items.length:
            raise InvalidArgumentError(
                f"cannot add lists of {self.items.length} and {other.items.length} tensors"
            )
        return TensorList(self.element_dtype, shape, self.items.merged(other.items, variants.add))

    def require_index(self, index: int) -> None:
        if not 0 <= index < self.items.length:
            raise InvalidArgumentError(f"a list of {self.items.length} has no item {index}")

    def require_room(self, index: int) -> None:
        if self.capacity != -1 and index >= self.capacity:
            raise InvalidArgumentError(f"the list is full: its max_num_elements is {self.capacity}")

    def settled_shape(self, hint: Array, witnesses: Iterable[Any]) -> Shape:
        """The shape of an unset item. If need be, the items that are set decide it."""
        shape = merge_shapes(self.element_shape, _read_shape(hint))
        if not is_known(shape):
            for item in witnesses:
                if item is not None:
                    shape = merge_shapes(shape, shape_of(item))
        return known(shape)

    def zero(self, shape: Shape) -> Any:
        if self.element_dtype is VARIANT and not shape:
            return variants.Variant()
        return zeros(np, shape, array_dtype(self.element_dtype))

    def stacked(self, items: list[Any], hint: Array) -> Array:
        shape = self.settled_shape(hint, items)
        result: Array = zeros(np, (len(items), *shape), array_dtype(self.element_dtype))
        for at, item in enumerate(items):
            if item is not None:
                merge_shapes(shape, item.shape)
                result[at, ...] = item
        return result


def _list(value: Any, dtype: DType | None = None) -> TensorList:
    if not isinstance(value, TensorList):
        raise InvalidArgumentError(f"the input is a {type(value).__name__}, not a tensor list")
    if dtype is not None:
        require_dtype(value.element_dtype, dtype)
    return value


def _read_shape(value: Array) -> PartialShape:
    if value.ndim == 0 and value == -1:
        return None
    shape = read_ints(value, "element_shape")
    if min(shape, default=0) < -1:
        raise InvalidArgumentError(f"{list(shape)} is not a shape: an unknown size is -1")
    return shape


def _read_length(value: Array, name: str, least: int = 0) -> int:
    if (length := read_int(value, name)) < least:
        raise InvalidArgumentError(f"{name!r} must be at least {least}, but is {length}")
    return length


@kernel("EmptyTensorList", host_only=True)
def empty(xp: Namespace, shape: Array, capacity: Array, *, element_dtype: DType) -> TensorList:
    limit = read_int(capacity, "max_num_elements")
    return TensorList(element_dtype, _read_shape(shape), Slots(), limit)


@kernel("TensorListReserve", host_only=True)
def reserve(xp: Namespace, shape: Array, length: Array, *, element_dtype: DType) -> TensorList:
    items = Slots(_read_length(length, "num_elements"))
    return TensorList(element_dtype, _read_shape(shape), items)


@kernel("TensorListFromTensor", host_only=True)
def from_tensor(xp: Namespace, tensor: Array, element_shape: Array) -> TensorList:
    rows, shape = rows_of(tensor), _read_shape(element_shape)
    merge_shapes(shape, tensor.shape[1:])
    return TensorList(tensor.dtype, shape, Slots.of(rows))


@kernel("TensorListLength", host_only=True)
def length_of(xp: Namespace, handle: Any) -> Any:
    return np.int32(_list(handle).items.length)


@kernel("TensorListElementShape", host_only=True)
def element_shape_of(xp: Namespace, handle: Any, *, shape_type: np.dtype[Any]) -> Array:
    shape = _list(handle).element_shape
    return np.array(-1 if shape is None else shape, shape_type)


@kernel("TensorListPushBack", host_only=True)
def push_back(xp: Namespace, handle: Any, item: Any, *, element_dtype: DType) -> TensorList:
    old = _list(handle, element_dtype)
    merge_shapes(old.element_shape, shape_of(item))
    old.require_room(old.items.length)
    return old.holding(old.items.put(old.items.length, item))


@kernel("TensorListPopBack", host_only=True)
def pop_back(
    xp: Namespace, handle: Any, shape: Array, *, element_dtype: DType
) -> tuple[TensorList, Any]:
    old = _list(handle, element_dtype)
    if not old.items.length:
        raise InvalidArgumentError("cannot pop from an empty list")
    last = old.items.length - 1
    if (item := old.items.get(last)) is None:
        item = old.zero(old.settled_shape(shape, ()))
    return old.holding(old.items.resized(last)), item


@kernel("TensorListGetItem", host_only=True)
def get_item(
    xp: Namespace, handle: Any, index: Array, shape: Array, *, element_dtype: DType
) -> Any:
    held, at = _list(handle, element_dtype), read_int(index, "index", or_vector=True)
    held.require_index(at)
    item = held.items.get(at)
    return held.zero(held.settled_shape(shape, held.items.values())) if item is None else item


@kernel("TensorListSetItem", host_only=True)
def set_item(
    xp: Namespace,
    handle: Any,
    index: Array,
    item: Any,
    *,
    element_dtype: DType,
    resize_if_index_out_of_bounds: bool,
) -> TensorList:
    old, at = _list(handle, element_dtype), read_int(index, "index", or_vector=True)
    if at < 0 or not resize_if_index_out_of_bounds:
        old.require_index(at)
    elif at >= old.items.length:
        old.require_room(at)
    merge_shapes(old.element_shape, shape_of(item))
    return old.holding(old.items.put(at, item))


@kernel("TensorListResize", host_only=True)
def resize(xp: Namespace, handle: Any, size: Array) -> TensorList:
    old = _list(handle)
    return old.holding(old.items.resized(_read_length(size, "size")))


@kernel("TensorListStack", host_only=True)
def stack(
    xp: Namespace, handle: Any, shape: Array, *, element_dtype: DType, num_elements: int
) -> Array:
    held = _list(handle, element_dtype)
    if num_elements not in (-1, held.items.length):
        raise InvalidArgumentError(f"the list has {held.items.length} items, not {num_elements}")
    return held.stacked(list(held.items.values()), shape)


@kernel("TensorListGather", host_only=True)
def gather(
    xp: Namespace, handle: Any, indices: Array, shape: Array, *, element_dtype: DType
) -> Array:
    held, places = _list(handle, element_dtype), indices.reshape(-1).tolist()
    for at in places:
        held.require_index(at)
    return held.stacked([held.items.get(at) for at in places], shape)


def _scattered(old: TensorList, tensor: Array, indices: Array) -> TensorList:
    rows, items = rows_of(tensor), old.items
    for at, row in zip(read_shape(indices, "indices", len(rows)), rows, strict=True):
        items = items.put(at, row)
    return old.holding(items)


@kernel("TensorListScatterIntoExistingList", host_only=True)
def scatter_into(xp: Namespace, handle: Any, tensor: Array, indices: Array) -> TensorList:
    return _scattered(_list(handle, dtype_of(tensor)), tensor, indices)


@kernel("TensorListScatter", "TensorListScatterV2", host_only=True)
def scatter(
    xp: Namespace, tensor: Array, indices: Array, shape: Array, size: Array | None = None
) -> TensorList:
    length = -1 if size is None else _read_length(size, "num_elements", -1)
    blank = TensorList(tensor.dtype, _read_shape(shape), Slots(max(length, 0)))
    result = _scattered(blank, tensor, indices)
    if length not in (-1, result.items.length):
        raise InvalidArgumentError(f"a list of {length} has no item {indices.max()}")
    return result


@kernel("TensorListSplit", host_only=True)
def split(xp: Namespace, tensor: Array, element_shape: Array, lengths: Array) -> TensorList:
    pieces, shape = cut(tensor, lengths), _read_shape(element_shape)
    merge_shapes(_without_rows(shape), tensor.shape[1:])
    return TensorList(tensor.dtype, shape, Slots.of(pieces))


def _without_rows(shape: PartialShape) -> PartialShape:
    if shape == ():
        raise InvalidArgumentError("scalars cannot be joined or cut: stack or unstack them")
    return shape and shape[1:]


def _concatenated(held: TensorList, hint: PartialShape, leading: list[int]) -> tuple[Array, Array]:
    items, dtype = list(held.items.values()), array_dtype(held.element_dtype)
    tail = merge_shapes(_without_rows(hint), _without_rows(held.element_shape))
    present = [item for item in items if item is not None]
    for item in present:
        if not is_known(held.element_shape):
            merge_shapes(hint, item.shape)
        tail = merge_shapes(tail, _without_rows(item.shape))
    tail, lengths = known(tail), set(map(len, present))
    if is_known(held.element_shape):
        lengths = set(known(held.element_shape)[:1] if leading else ())
    if len(lengths) == 1:  # past the end of `leading`, an unset item is as long as all the others
        leading = leading + [*lengths] * len(items)
    for at, item in enumerate(items):
        if item is None:
            if at >= len(leading):
                raise InvalidArgumentError(f"item {at} is unset, and leading_dims lacks its length")
            items[at] = zeros(np, (leading[at], *tail), dtype)
    return join(items) if items else (zeros(np, (0, *tail), dtype), np.zeros(0, np.int64))


@kernel("TensorListConcat", host_only=True)
def concat(
    xp: Namespace, handle: Any, *, element_dtype: DType, element_shape: PartialShape
) -> tuple[Array, Array]:
    return _concatenated(_list(handle, element_dtype), element_shape, [])


@kernel("TensorListConcatV2", host_only=True)
def concat_v2(
    xp: Namespace, handle: Any, shape: Array, leading_dims: Array, *, element_dtype: DType
) -> tuple[Array, Array]:
    leading = leading_dims.reshape(-1).tolist()
    return _concatenated(_list(handle, element_dtype), _read_shape(shape), leading)
