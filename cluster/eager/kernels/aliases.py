"""Ops that are other ops under another name, or in an older form."""

from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels import arrays, blocks, elementwise
from cluster.eager.kernels._indexing import read_shape, zeros
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.kernels.shapes import ensure_shape
from cluster.eager.table import Namespace, add_kernels, kernel

add_kernels(
    {
        "AccumulateNV2": elementwise.add_n,
        "DebugGradientIdentity": arrays.identity,
        "DeepCopy": arrays.identity,  # no kernel writes to its input
        "GuaranteeConst": arrays.identity,
        "HostConst": arrays.const,
    }
)
add_kernels({"CheckNumericsV2": arrays.check_numerics}, host_only=True)


@kernel("Empty", host_only=True)
def empty(xp: Namespace, shape: Array, *, dtype: np.dtype[Any]) -> Any:
    return zeros(np, read_shape(shape, "shape"), dtype)


@kernel("ParallelConcat")
def parallel_concat(xp: Namespace, values: list[Array], *, shape: Shape | None) -> Any:
    for value in values:
        require_shape((1, *values[0].shape[1:]), values=value)
    return ensure_shape(xp, xp.concatenate(values), shape=shape)


@kernel("ToBool")
def to_bool(xp: Namespace, x: Array) -> Any:
    if x.ndim:
        return xp.asarray(x.size > 0)
    return np.asarray(x.item() != b"") if x.dtype == STRING else x != 0


@kernel("Reverse", host_only=True)
def reverse(xp: Namespace, tensor: Array, dims: Array) -> Array:
    if not tensor.ndim:
        return tensor
    require_shape((tensor.ndim,), dims=dims)
    return np.flip(tensor, tuple(np.flatnonzero(dims)))


@kernel("BiasAddV1")
def bias_add(xp: Namespace, value: Array, bias: Array) -> Any:
    if value.ndim < 2:
        raise InvalidArgumentError(f"the input must have rank 2 or more, not {value.ndim}")
    require_shape(value.shape[-1:], bias=bias)
    return value + bias


@kernel("SpaceToBatch", host_only=True)
def space_to_batch(xp: Namespace, value: Array, paddings: Array, *, block_size: int) -> Any:
    require_rank(4, input=value)
    return blocks.space_to_batch(np, value, np.full(2, block_size), paddings)


@kernel("BatchToSpace", host_only=True)
def batch_to_space(xp: Namespace, value: Array, crops: Array, *, block_size: int) -> Any:
    require_rank(4, input=value)
    return blocks.batch_to_space(np, value, np.full(2, block_size), crops)
