"""TensorArrays and stacks. Each lives in its handle, and so goes with the handle's last use."""

import threading
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from cluster.core.dtypes import Array, DType, Shape
from cluster.core.errors import InvalidArgumentError, UnimplementedError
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
from cluster.eager.resources import Handle
from cluster.eager.table import Namespace, kernel

Resource = TypeVar("Resource")

_FLOW = np.zeros((), np.float32)  # its value means nothing: it only orders the ops


@dataclass(frozen=True, eq=False)
class Carrier(Handle):
    """A handle that holds its resource, until that is closed."""

    held: list[Any] = field(repr=False)


def _open(handle: Handle, kind: type[Resource]) -> Resource:
    held = handle.held[:] if isinstance(handle, Carrier) else [None]
    if not held:
        raise InvalidArgumentError(f"{handle.name!r} has been closed")
    if not isinstance(held[0], kind):
        raise InvalidArgumentError(f"resource {handle.name!r} is not a {kind.__name__}")
    return held[0]


@dataclass(slots=True)
class _Element:
    """One without a value stands for zeros."""

    shape: Shape
    value: Any = None
    was_read: bool = False


@dataclass(slots=True, eq=False)
class TensorArray:
    dtype: DType
    size: int
    element_shape: PartialShape
    dynamic_size: bool = False
    clear_after_read: bool = True
    identical_shapes: bool = False
    is_gradient: bool = False  # whose writes to one element add up
    has_summed: bool = False
    split_size: int | None = None
    elements: dict[int, _Element] = field(default_factory=dict)
    gradients: dict[str, Carrier] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def write(self, index: int, value: Any) -> None:
        require_dtype(self.dtype, dtype_of(value))
        with self.lock:
            if index < 0 or (index >= self.size and not self.dynamic_size):
                raise InvalidArgumentError(
                    f"cannot write element {index} of {self.size}: "
                    "make the TensorArray larger, or set dynamic_size"
                )
            shape = shape_of(value)
            if shape != self.element_shape:
                merged = merge_shapes(self.element_shape, shape)
                if self.identical_shapes:
                    self.element_shape = merged
            if old := self.elements.get(index):
                if old.was_read or not self.is_gradient:
                    what = "read" if old.was_read else "written"
                    raise InvalidArgumentError(f"element {index} was already {what}")
                merge_shapes(old.shape, shape)
                if old.value is not None:
                    value, self.has_summed = variants.add(old.value, value), True
            self.elements[index] = _Element(shape, value)
            if index >= self.size:
                self.size = index + 1

    def read(self, index: int) -> Any:
        with self.lock:
            if index < 0 or (index >= self.size and not self.is_gradient):
                raise InvalidArgumentError(f"a TensorArray of {self.size} has no element {index}")
            element = self.elements.get(index)
            if element is None:
                element = self.elements[index] = _Element(known(self.element_shape))
            if element.was_read and self.clear_after_read:
                raise InvalidArgumentError(
                    f"element {index} was cleared when it was read: set clear_after_read to false"
                )
            value, element.was_read = element.value, True
            if self.clear_after_read:
                element.value = None
        return zeros(np, element.shape, array_dtype(self.dtype)) if value is None else value

    def gradient(self, source: str, leading: Shape) -> "Carrier":
        with self.lock:
            self.dynamic_size = False
            if self.has_summed:
                raise InvalidArgumentError("a TensorArray that summed its writes has no gradient")
            if source not in self.gradients:
                shape = None if self.element_shape is None else leading + self.element_shape
                gradient = TensorArray(self.dtype, self.size, shape, is_gradient=True)
                gradient.identical_shapes = self.identical_shapes
                gradient.split_size = self.split_size
                for index, element in self.elements.items():
                    gradient.elements[index] = _Element(leading + element.shape)
                self.gradients[source] = Carrier("", f"TensorArray@{source}", [gradient])
            return self.gradients[source]


def _array(handle: Handle, dtype: DType) -> TensorArray:
    array = _open(handle, TensorArray)
    require_dtype(array.dtype, dtype)
    return array


@kernel("TensorArrayV3", host_only=True)
def create(
    xp: Namespace,
    size: Array,
    *,
    dtype: DType,
    element_shape: PartialShape,
    dynamic_size: bool,
    clear_after_read: bool,
    identical_element_shapes: bool,
    tensor_array_name: str,
) -> tuple[Handle, Array]:
    if (count := read_int(size, "size")) < 0:
        raise InvalidArgumentError(f"the size cannot be negative, but is {count}")
    array = TensorArray(
        dtype, count, element_shape, dynamic_size, clear_after_read, identical_element_shapes
    )
    return Carrier("", tensor_array_name or "TensorArray", [array]), _FLOW


@kernel("TensorArrayGradV3", "TensorArrayGradWithShape", host_only=True)
def gradient_of(
    xp: Namespace, handle: Handle, flow: Array, prepend: Array | None = None, *, source: str
) -> tuple[Handle, Array]:
    leading = () if prepend is None else read_shape(prepend, "shape_to_prepend")
    return _open(handle, TensorArray).gradient(source, leading), flow


@kernel("TensorArrayWriteV3", host_only=True)
def write(xp: Namespace, handle: Handle, index: Array, value: Any, flow: Array) -> Array:
    _open(handle, TensorArray).write(read_int(index, "index"), value)
    return flow


@kernel("TensorArrayReadV3", host_only=True)
def read(xp: Namespace, handle: Handle, index: Array, flow: Array, *, dtype: DType) -> Any:
    return _array(handle, dtype).read(read_int(index, "index"))


@kernel("TensorArraySizeV3", host_only=True)
def size_of(xp: Namespace, handle: Handle, flow: Array) -> Any:
    return np.int32(_open(handle, TensorArray).size)


def _no_elements(shape: PartialShape, dtype: DType) -> Any:
    if not is_known(shape):
        raise UnimplementedError("no element gives the result a shape: give all of element_shape")
    return zeros(np, (0, *known(shape)), array_dtype(dtype))


@kernel("TensorArrayGatherV3", host_only=True)
def gather(
    xp: Namespace,
    handle: Handle,
    indices: Array,
    flow: Array,
    *,
    dtype: DType,
    element_shape: PartialShape,
) -> Any:
    array = _array(handle, array_dtype(dtype))
    with array.lock:
        array.element_shape = merge_shapes(array.element_shape, element_shape)
    values = [array.read(at) for at in read_ints(indices, "indices")]
    if not values:
        return _no_elements(element_shape, dtype)
    merge_shapes(element_shape, values[0].shape)
    return np.stack(values)


@kernel("TensorArrayScatterV3", host_only=True)
def scatter(xp: Namespace, handle: Handle, indices: Array, value: Array, flow: Array) -> Array:
    array, rows = _array(handle, value.dtype), rows_of(value)
    for at, row in zip(read_ints(indices, "indices", len(rows)), rows, strict=True):
        array.write(at, row)
    return flow


@kernel("TensorArrayConcatV3", host_only=True)
def concat(
    xp: Namespace, handle: Handle, flow: Array, *, dtype: DType, element_shape_except0: PartialShape
) -> tuple[Array, Array]:
    array = _array(handle, array_dtype(dtype))
    count = array.split_size if array.is_gradient and array.split_size is not None else array.size
    if not count:
        return _no_elements(element_shape_except0, dtype), np.zeros(0, np.int64)
    joined, lengths = join([array.read(at) for at in range(count)])
    merge_shapes(element_shape_except0, joined.shape[1:])
    return joined, lengths


@kernel("TensorArraySplitV3", host_only=True)
def split(xp: Namespace, handle: Handle, value: Array, lengths: Array, flow: Array) -> Array:
    array, pieces = _array(handle, value.dtype), cut(value, lengths)
    if len(pieces) < array.size or (len(pieces) > array.size and not array.dynamic_size):
        raise InvalidArgumentError(f"{len(pieces)} pieces do not fit a TensorArray of {array.size}")
    array.split_size = len(pieces)
    for at, piece in enumerate(pieces):
        array.write(at, piece)
    return flow


@kernel("TensorArrayCloseV3", "StackCloseV2", host_only=True)
def close(xp: Namespace, handle: Handle) -> None:
    if not isinstance(handle, Carrier):
        raise InvalidArgumentError(f"resource {handle.name!r} is not a TensorArray or a stack")
    handle.held.clear()


@dataclass(slots=True, eq=False)
class Stack:
    """A negative `capacity` is no limit."""

    dtype: DType
    capacity: int
    values: list[Any] = field(default_factory=list)


@kernel("StackV2", host_only=True)
def create_stack(xp: Namespace, max_size: Array, *, elem_type: DType, stack_name: str) -> Handle:
    return Carrier("", stack_name or "Stack", [Stack(elem_type, read_int(max_size, "max_size"))])


@kernel("StackPushV2", host_only=True)
def push(xp: Namespace, handle: Handle, value: Any) -> Any:
    stack = _open(handle, Stack)
    require_dtype(stack.dtype, dtype_of(value))
    if 0 <= stack.capacity <= len(stack.values):
        raise InvalidArgumentError(f"the stack is full: its max_size is {stack.capacity}")
    stack.values.append(value)
    return value


@kernel("StackPopV2", host_only=True)
def pop(xp: Namespace, handle: Handle, *, elem_type: DType) -> Any:
    stack = _open(handle, Stack)
    require_dtype(stack.dtype, elem_type)
    if not stack.values:
        raise InvalidArgumentError("cannot pop from an empty stack")
    return stack.values.pop()
