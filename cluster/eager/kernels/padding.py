"""Ops that add margins around a tensor."""

from collections.abc import Sequence
from typing import Any

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import assign, read_margins, require_scalar, zeros
from cluster.eager.table import Namespace, kernel


def padded(
    xp: Namespace, value: Array, margins: Sequence[tuple[int, int]], filler: Array | None = None
) -> Any:
    if not any(map(any, margins)):
        return value
    axes = list(zip(value.shape, margins, strict=True))
    shape = tuple(before + size + after for size, (before, after) in axes)
    inside = tuple(slice(before, before + size) for size, (before, _) in axes)
    scratch = (
        zeros(xp, shape, value.dtype) if filler is None else xp.full(shape, filler, value.dtype)
    )
    return assign(xp, scratch, inside, value)


@kernel("Pad")
def pad(xp: Namespace, value: Array, paddings: Array) -> Any:
    return padded(xp, value, read_margins(paddings, "paddings", value.ndim))


@kernel("PadV2")
def pad_with(xp: Namespace, value: Array, paddings: Array, constant_values: Array) -> Any:
    require_scalar(constant_values, "constant_values")
    return padded(xp, value, read_margins(paddings, "paddings", value.ndim), constant_values)


@kernel("MirrorPad")
def mirror_pad(xp: Namespace, value: Array, paddings: Array, *, mode: str) -> Any:
    margins = read_margins(paddings, "paddings", value.ndim)
    for axis, (size, margin) in enumerate(zip(value.shape, margins, strict=True)):
        most = size - (mode == "REFLECT")
        if max(margin) > most:
            raise InvalidArgumentError(f"{mode} can pad axis {axis} by {most}, not by {margin}")
    return xp.pad(value, margins, mode.lower()) if margins else value
