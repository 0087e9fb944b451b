"""Ops that give serialized `Summary` protos, which TensorBoard shows.

Summary    1 value, repeated
Value      1 tag, then 2 simple_value, 4 image, 5 histo, 6 audio or 8 tensor, and 9 metadata
Image      1 height, 2 width, 3 colorspace, 4 encoded_image_string
Histogram  1 min, 2 max, 3 num, 4 sum, 5 sum_squares, 6 bucket_limit, 7 bucket
Audio      1 sample_rate, 2 num_channels, 3 length_frames, 4 encoded_audio_string, 5 its type
"""

import math
import struct
import sys
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from cluster.checkpoint.pieces import varint
from cluster.core.dtypes import STRING, Array, to_code
from cluster.core.errors import InvalidArgumentError
from cluster.core.protos.tensor_pb2 import TensorProto
from cluster.core.protos.tensor_shape_pb2 import TensorShapeProto
from cluster.eager.kernels._indexing import require_scalar
from cluster.eager.kernels._media import png, wav
from cluster.eager.kernels.numerics import require_same_shape
from cluster.eager.table import Namespace, kernel

_BLANK = 1e-6  # an image with no larger magnitude is not scaled up


def field(number: int, value: bytes | int | float) -> bytes:
    """One field of a proto: a string or message, a varint or a double. A zero is left out."""
    if isinstance(value, bytes):
        return bytes([number << 3 | 2]) + varint.encode(len(value)) + value
    if isinstance(value, int):
        return bytes([number << 3]) + varint.encode(value % 2**64) if value else b""
    packed = struct.pack("<d", value)
    return bytes([number << 3 | 1]) + packed if any(packed) else b""


def _message(*values: bytes | int | float) -> bytes:
    return b"".join(field(number, value) for number, value in enumerate(values, 1))


def _summary(tag: bytes, content: bytes) -> bytes:
    return field(1, (field(1, tag) if tag else b"") + content)


def read_bytes(value: Array, name: str) -> bytes:
    require_scalar(value, name)
    content: bytes = value.item()
    return content


def strings_in(message: bytes, number: int) -> list[bytes]:
    """The values of one string or message field."""
    try:
        fields: Any = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        raise InvalidArgumentError(f"{message[:40]!r} is not a serialized proto") from None
    return [each.data for each in fields if (each.field_number, each.wire_type) == (number, 2)]


@kernel("ScalarSummary", host_only=True)
def scalar_summary(xp: Namespace, tags: Array, values: Array) -> bytes:
    require_same_shape(tags, values)
    pairs = zip(tags.flat, values.astype("<f4").flat, strict=True)
    return b"".join(_summary(tag, b"\x15" + value.tobytes()) for tag, value in pairs)


@cache
def _bucket_limits() -> Array:
    """TensorFlow's buckets grow by a tenth, from 1e-12 to 1e20, on both sides of zero."""
    limits = [1e-12]
    while limits[-1] < 1e20:
        limits.append(limits[-1] * 1.1)
    limits[-1] = sys.float_info.max
    return np.array([*(-each for each in reversed(limits)), 0, *limits])


@kernel("HistogramSummary", host_only=True)
def histogram_summary(xp: Namespace, tag: Array, values: Array) -> bytes:
    name, limits = read_bytes(tag, "tag"), _bucket_limits()
    x = values.astype(np.float64).reshape(-1)
    if not np.isfinite(x).all():
        raise InvalidArgumentError(f"the histogram {name!r} cannot hold a NaN or an infinity")
    counts = np.bincount(np.searchsorted(limits[:-1], x, "right"), minlength=len(limits))
    kept = (counts > 0) | np.append(counts[1:] > 0, True)  # a run of empty buckets becomes one
    moments = x.min(initial=limits[-1]), x.max(initial=limits[0]), x.size, x.sum(), (x * x).sum()
    buckets = (each[kept].astype("<f8").tobytes() for each in (limits, counts))
    return _summary(name, field(5, _message(*map(float, moments), *buckets)))


@kernel("MergeSummary", host_only=True)
def merge_summaries(xp: Namespace, inputs: list[Array]) -> bytes:
    values = [value for each in inputs for text in each.flat for value in strings_in(text, 1)]
    seen = set()
    for tag in (tag for value in values for tag in strings_in(value, 1) if tag):
        if tag in seen:
            raise InvalidArgumentError(f"two summaries have the tag {tag!r}: rename one")
        seen.add(tag)
    return b"".join(field(1, value) for value in values)


@kernel("TensorSummaryV2", host_only=True)
def tensor_summary(xp: Namespace, tag: Array, tensor: Array, metadata: Array) -> bytes:
    code: Any = to_code(tensor.dtype)
    shape = TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in tensor.shape])
    proto = TensorProto(dtype=code, tensor_shape=shape)
    if tensor.dtype == STRING:
        proto.string_val.extend(tensor.flat)
    else:
        proto.tensor_content = tensor.tobytes()
    content = field(8, proto.SerializeToString()) + field(9, read_bytes(metadata, "metadata"))
    return _summary(read_bytes(tag, "tag"), content)


def _numbered(tag: Array, kind: bytes, limit: int, number: int, items: list[bytes]) -> bytes:
    stem = b"%s/%s" % (read_bytes(tag, "tag"), kind)
    return b"".join(
        _summary(b"%s/%d" % (stem, at) if limit > 1 else stem, field(number, item))
        for at, item in enumerate(items)
    )


def _pixels(image: Array, bad_color: Array) -> Array:
    """Floats fill the range of a byte: around 128 if any is negative, and else from 0."""
    if image.dtype == np.uint8:
        return image
    if bad_color.dtype != np.uint8 or bad_color.ndim != 1 or len(bad_color) < image.shape[-1]:
        raise InvalidArgumentError(f"bad_color must be {image.shape[-1]} or more uint8 values")
    values = image.astype(np.float32)
    is_finite = np.asarray(np.isfinite(values).all(axis=-1))
    peak = np.abs(values[is_finite]).max(initial=0)
    top, offset = (127, 128) if (values[is_finite] < 0).any() else (255, 0)
    scale = image.dtype.type(0 if peak < _BLANK else top / peak)
    scaled = (image * scale + offset).astype(np.uint8)
    return np.where(is_finite[..., None], scaled, bad_color[: image.shape[-1]])


@kernel("ImageSummary", host_only=True)
def image_summary(
    xp: Namespace, tag: Array, images: Array, *, max_images: int, bad_color: Array
) -> bytes:
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4) or 0 in images.shape[1:]:
        raise InvalidArgumentError("the images must have shape (batch, height, width, 1, 3 or 4)")
    items = [_message(*each.shape, png(_pixels(each, bad_color))) for each in images[:max_images]]
    return _numbered(tag, b"image", max_images, 4, items)


@kernel("AudioSummaryV2", host_only=True)
def audio_summary(
    xp: Namespace, tag: Array, clips: Array, sample_rate: Array, *, max_outputs: int
) -> bytes:
    require_scalar(sample_rate, "sample_rate")
    if clips.ndim not in (2, 3) or 0 in clips.shape[2:] or not 0 < sample_rate < 1 << 24:
        raise InvalidArgumentError(
            "the clips must have shape (batch, frames) or (batch, frames, channels), and the "
            "sample rate must be positive and below 2**24"
        )
    frames, channels = clips.shape[1], math.prod(clips.shape[2:])
    rate = max(round(float(sample_rate)), 1)
    head = b"\x0d" + sample_rate.astype("<f4").tobytes() + field(2, channels) + field(3, frames)
    items = [
        head + field(4, wav(clip.reshape(frames, channels), rate)) + field(5, b"audio/wav")
        for clip in clips[:max_outputs]
    ]
    return _numbered(tag, b"audio", max_outputs, 6, items)
