"""Shapes and slices as TensorFlow stores them. Bad ones raise ValueError.

A piece's key is 00, the escaped name, 00 01, the rank, then each dimension's start and length as
signed numbers that sort bytewise.
"""

import functools
import math
from typing import TypeAlias

from cluster.checkpoint.pieces.tiling import describe, fits
from cluster.core.boxes import Box
from cluster.core.dtypes import Shape
from cluster.core.protos.tensor_shape_pb2 import TensorShapeProto
from cluster.core.protos.tensor_slice_pb2 import TensorSliceProto

# A (start, length) per dimension. (0, WHOLE) and (0, size) are one box but different keys.
Extents: TypeAlias = tuple[tuple[int, int], ...]
WHOLE = -1
_MAX_RANK = 64  # NumPy's


def check_shape(shape: Shape) -> Shape:
    if len(shape) > _MAX_RANK:
        raise ValueError(f"a shape has {len(shape)} dimensions, and the limit is {_MAX_RANK}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 63:
        raise ValueError(f"the shape {shape} is impossible")
    return shape


def decode_shape(shape: TensorShapeProto) -> Shape:
    if shape.unknown_rank:
        raise ValueError("a shape has no rank")
    return check_shape(tuple([dim.size for dim in shape.dim]))


def encode_shape(shape: Shape) -> TensorShapeProto:
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in shape])


def decode_slice(piece: TensorSliceProto, shape: Shape) -> tuple[Extents, Box]:
    return _decode_slice(piece.SerializeToString(), shape)


@functools.lru_cache(maxsize=1 << 14)  # tensors of one shape are mostly cut alike
def _decode_slice(encoded: bytes, shape: Shape) -> tuple[Extents, Box]:
    extents = tuple(
        (extent.start, extent.length if extent.HasField("length") else WHOLE)
        for extent in TensorSliceProto.FromString(encoded).extent
    )
    if len(extents) != len(shape):
        raise ValueError(f"a piece has {len(extents)} dimensions, but the shape is {shape}")
    box = tuple(
        (0, size) if (start, length) == (0, WHOLE) else (start, start + length)
        for (start, length), size in zip(extents, shape, strict=True)
    )
    if not fits(box, shape):
        raise ValueError(f"the piece {describe(box)} is outside the shape {shape}")
    return extents, box


def encode_slice(extents: Extents) -> TensorSliceProto:
    extent = TensorSliceProto.Extent
    return TensorSliceProto(
        extent=[
            extent() if length == WHOLE else extent(start=start, length=length)
            for start, length in extents
        ]
    )


def extents_of(box: Box, shape: Shape) -> Extents:
    return tuple(
        (0, WHOLE) if stop - start == size else (start, stop - start)
        for (start, stop), size in zip(box, shape, strict=True)
    )


def piece_key(name: bytes, extents: Extents) -> bytes:
    return piece_stem(name) + key_suffix(extents)


def piece_stem(name: bytes) -> bytes:
    if 0 in name or 0xFF in name:
        name = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    return b"\0" + name + b"\0\1"


@functools.lru_cache(maxsize=1 << 14)
def key_suffix(extents: Extents) -> bytes:
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return rank + b"".join(_signed(value) for extent in extents for value in extent)


def _signed(value: int) -> bytes:
    """n one-bits, then the value in 7n bits, for the least n that leaves its top bit clear."""
    if value == WHOLE:
        return b"\x7f"
    length = value.bit_length() // 7 + 1
    return (((1 << length) - 1) << 7 * length | value).to_bytes(length)


def encode_name(name: str) -> bytes:
    return name.encode(errors="surrogateescape")  # TensorFlow's names may be any bytes


def decode_name(key: bytes) -> str:
    return key.decode(errors="surrogateescape")
