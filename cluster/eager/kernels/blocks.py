"""Ops that move spatial blocks into the batch or the channels, and back."""

import math
from typing import Any

from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_ints, read_margins, require_rank
from cluster.eager.kernels.padding import padded
from cluster.eager.table import Namespace, kernel


def _read_block(value: Array, block_shape: Array) -> Shape:
    block = read_ints(block_shape, "block_shape")
    if min(block, default=1) < 1:
        raise InvalidArgumentError(f"'block_shape' must be positive, but is {block}")
    require_rank(value, "input", 1 + len(block))
    return block


def _divided(size: int, block: int, name: str) -> int:
    if size % block:
        raise InvalidArgumentError(f"the {name} {size} must be a multiple of {block}")
    return size // block


@kernel("SpaceToBatchND")
def space_to_batch(xp: Namespace, value: Array, block_shape: Array, paddings: Array) -> Any:
    block = _read_block(value, block_shape)
    rank, batch, rest = len(block), value.shape[0], value.shape[1 + len(block) :]
    margins = read_margins(paddings, "paddings", rank)
    value = padded(xp, value, [(0, 0), *margins, *[(0, 0)] * len(rest)])
    grid = [_divided(value.shape[1 + axis], step, "padded size") for axis, step in enumerate(block)]
    paired = [size for pair in zip(grid, block, strict=True) for size in pair]
    order = (*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), 2 * rank + 1)
    moved = value.reshape(batch, *paired, math.prod(rest)).transpose(order)
    return moved.reshape(batch * math.prod(block), *grid, *rest)


@kernel("BatchToSpaceND")
def batch_to_space(xp: Namespace, value: Array, block_shape: Array, crops: Array) -> Any:
    block = _read_block(value, block_shape)
    rank = len(block)
    grid, rest = value.shape[1 : 1 + rank], value.shape[1 + rank :]
    batch = _divided(value.shape[0], math.prod(block), "batch size")
    space = [size * step for size, step in zip(grid, block, strict=True)]
    kept = [slice(None)]
    for size, (before, after) in zip(space, read_margins(crops, "crops", rank), strict=True):
        if before + after > size:
            raise InvalidArgumentError(f"cannot crop {before} and {after} from a size of {size}")
        kept.append(slice(before, size - after))
    paired = [each for axis in range(rank) for each in (rank + 1 + axis, axis)]
    moved = value.reshape(*block, batch, *grid, math.prod(rest)).transpose(rank, *paired, -1)
    return moved.reshape(batch, *space, *rest)[tuple(kept)]


def _image_shape(value: Array, data_format: str) -> Shape:
    if data_format != "NHWC":
        raise InvalidArgumentError(f"a CPU takes only NHWC, not {data_format}: transpose the input")
    if value.ndim != 4:
        raise InvalidArgumentError(f"the input must have rank 4, not {value.ndim}")
    return value.shape


@kernel("SpaceToDepth")
def space_to_depth(xp: Namespace, value: Array, *, block_size: int, data_format: str) -> Any:
    batch, height, width, depth = _image_shape(value, data_format)
    rows, columns = _divided(height, block_size, "height"), _divided(width, block_size, "width")
    blocks = value.reshape(batch, rows, block_size, columns, block_size, depth)
    return blocks.swapaxes(2, 3).reshape(batch, rows, columns, depth * block_size**2)


@kernel("DepthToSpace")
def depth_to_space(xp: Namespace, value: Array, *, block_size: int, data_format: str) -> Any:
    batch, rows, columns, channels = _image_shape(value, data_format)
    depth = _divided(channels, block_size**2, "depth")
    blocks = value.reshape(batch, rows, columns, block_size, block_size, depth)
    return blocks.swapaxes(2, 3).reshape(batch, rows * block_size, columns * block_size, depth)
