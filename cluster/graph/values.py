"""Tensors, shapes and attributes, between their protos and the forms that kernels take."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cluster.core import dtypes
from cluster.core.dtypes import STRING, Array, DType, Opaque, Shape
from cluster.core.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from cluster.core.limits import memory_limit
from cluster.core.protos.graph_pb2 import AttrValue, NameAttrList
from cluster.core.protos.tensor_pb2 import TensorProto
from cluster.core.protos.tensor_shape_pb2 import TensorShapeProto

REF_OFFSET = 100  # a ref type's number is its base type's plus this
# The list that holds a dtype's values, and the type that they are stored as.
_LISTS: dict[str, tuple[str, Any]] = {
    "float32": ("float_val", np.float32),
    "float64": ("double_val", np.float64),
    "complex64": ("scomplex_val", np.float32),
    "complex128": ("dcomplex_val", np.float64),
    "float16": ("half_val", np.uint16),
    "bfloat16": ("half_val", np.uint16),
    "int64": ("int64_val", np.int64),
    "uint32": ("uint32_val", np.uint32),
    "uint64": ("uint64_val", np.uint64),
    "bool": ("bool_val", np.bool_),
}


def decode_dtype(code: int) -> DType:
    return dtypes.from_code(code - REF_OFFSET if code > REF_OFFSET else code)


def decode_shape(proto: TensorShapeProto) -> Shape | None:
    """None is an unknown rank, and -1 an unknown size."""
    return None if proto.unknown_rank else tuple(max(dim.size, -1) for dim in proto.dim)


def encode_shape(shape: Shape | None) -> TensorShapeProto:
    if shape is None:
        return TensorShapeProto(unknown_rank=True)
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in shape])


def decode_tensor(proto: TensorProto) -> Array:
    """A read-only array. One value that fills a shape takes no more memory than the value."""
    dtype, shape = decode_dtype(proto.dtype), decode_shape(proto.tensor_shape)
    if isinstance(dtype, Opaque):
        raise UnimplementedError(f"a constant of type {dtype} holds TensorFlow's private data")
    if shape is None or -1 in shape or len(shape) > 64:
        raise InvalidArgumentError(f"a constant cannot have the shape {shape}")
    count = math.prod(shape)
    if content := proto.tensor_content:
        if dtype == STRING:
            flat = _unpack_strings(content, count)
        elif len(content) == count * dtype.itemsize:
            flat = np.frombuffer(content, dtype)
        else:
            raise InvalidArgumentError(f"{len(content)} bytes are not a {dtype} of shape {shape}")
    else:
        flat = _listed(proto, dtype)[:count]
    if len(flat) < count:
        require_memory(count * dtype.itemsize, f"a {dtypes.name_of(dtype)} of shape {shape}")
        last = flat[-1:] if len(flat) else np.array([b"" if dtype == STRING else 0], dtype)
        if len(flat) <= 1:
            return np.broadcast_to(last.reshape(()), shape)
        flat = np.concatenate([flat, np.broadcast_to(last, count - len(flat))])
    flat.setflags(write=False)
    return flat.reshape(shape)


def declared_bytes(proto: TensorProto) -> int:
    """A tensor's size in memory. A file needs only one value to fill any shape."""
    count = math.prod(max(dim.size, 0) for dim in proto.tensor_shape.dim[:64])
    try:
        dtype = decode_dtype(proto.dtype)
    except UnimplementedError:
        return 0
    return 0 if isinstance(dtype, Opaque) else count * dtype.itemsize


def require_memory(size: int, what: str) -> None:
    """Half of the memory is for constants, since an op holds its input and its result at once."""
    if size > (limit := memory_limit()) // 2:
        raise ResourceExhaustedError(
            f"{what} would take {size:,} bytes, over half of this process's {limit:,} bytes of "
            "memory: check that the file is not corrupt, or use a machine with more memory"
        )


def encode_tensor(array: Array) -> TensorProto:
    code: Any = dtypes.to_code(array.dtype)
    proto = TensorProto(dtype=code, tensor_shape=encode_shape(array.shape))
    if array.dtype == STRING:
        proto.string_val.extend(array.flat)
    elif array.size == 1 and array.dtype in (np.int32, np.int64, np.bool_):
        # Some of TensorFlow's passes read small scalars from the lists alone.
        getattr(proto, _LISTS.get(array.dtype.name, ("int_val",))[0]).append(array.item())
    else:
        proto.tensor_content = array.tobytes()
    return proto


def row_major(values: Sequence[Any]) -> Sequence[Any]:
    """NumPy adds in memory order, so a view and a folded copy of it would round differently."""
    for each in values:
        if type(each) is np.ndarray and not each.flags.c_contiguous:
            break
    else:
        return values
    return [
        each.copy() if type(each) is np.ndarray and not each.flags.c_contiguous else each
        for each in values
    ]


def _listed(proto: TensorProto, dtype: np.dtype[Any]) -> Array:
    if dtype == STRING:
        return np.array(list(proto.string_val), object)
    if dtype.name.startswith(("float8", "float4")):
        return np.frombuffer(proto.float8_val, dtype)
    if dtype.name not in _LISTS:
        return np.array(proto.int_val, np.int32).astype(dtype)
    field, stored = _LISTS[dtype.name]
    values = np.array(getattr(proto, field)).astype(stored)
    if dtype.kind == "c" and len(values) % 2:
        raise InvalidArgumentError("a complex constant has a real part with no imaginary one")
    return values.view(dtype)


def _unpack_strings(content: bytes, count: int) -> Array:
    """A varint length for each string, then all of their bytes."""
    lengths, length, shift, position = list[int](), 0, 0, 0
    while len(lengths) < count and position < len(content) and shift < 64:
        byte, position = content[position], position + 1
        length, shift = length | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            lengths.append(length)
            length = shift = 0
    if len(lengths) < count or position + sum(lengths) != len(content):
        raise InvalidArgumentError(f"{len(content)} bytes are not {count} strings")
    ends = np.cumsum([position, *lengths]).tolist()
    return np.array([content[ends[i] : ends[i + 1]] for i in range(count)], object)


def _text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")


# A function stays a NameAttrList: its name, and the values of its own attributes.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": _text,
    "i": int,
    "f": float,
    "b": bool,
    "type": decode_dtype,
    "shape": decode_shape,
    "tensor": decode_tensor,
    "func": lambda function: function,
}


def decode_attr(value: AttrValue) -> Any:
    """Lists become tuples."""
    kind = value.WhichOneof("value")
    if kind == "list" or kind is None:
        filled = [(field.name, items) for field, items in value.list.ListFields()]
        return tuple(map(_DECODERS[filled[0][0]], filled[0][1])) if filled else ()
    if kind == "placeholder":
        raise InvalidArgumentError(f"no caller has given ${value.placeholder} a value")
    return _DECODERS[kind](getattr(value, kind))


def encode_attr(value: Any) -> AttrValue:
    """The kind follows from the type. Give a shape as `encode_shape` makes it."""
    if isinstance(value, AttrValue):
        return value
    if not isinstance(value, list | tuple):
        kind, item = _encoded(value)
        return AttrValue(**{kind: item})
    pairs = [_encoded(item) for item in value]
    items: dict[str, Any] = {pairs[0][0]: [item for _, item in pairs]} if pairs else {}
    return AttrValue(list=AttrValue.ListValue(**items))


def _encoded(value: Any) -> tuple[str, Any]:
    if isinstance(value, np.dtype | Opaque):
        return "type", dtypes.to_code(value)
    if isinstance(value, np.ndarray):
        return "tensor", encode_tensor(value)
    if isinstance(value, str):
        return "s", value.encode(errors="surrogateescape")
    kinds = {
        bytes: "s",
        bool: "b",
        int: "i",
        float: "f",
        TensorShapeProto: "shape",
        NameAttrList: "func",
    }
    return kinds[type(value)], value
