"""DTensor's ops. On a CPU a tensor is whole, and the mesh device has rules for the layouts."""

import os
from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array, DType, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_path
from cluster.eager.kernels.saving import restore
from cluster.eager.table import Namespace, kernel
from cluster.layout import Layout


@kernel("Relayout", "CopyToMesh", "RelayoutLike", "CopyToMeshGrad")
def same_value(xp: Namespace, value: Array, *like: Array) -> Array:
    return value


@kernel("DTensorShardedPrefix", host_only=True)
def sharded_prefix(
    xp: Namespace,
    prefix: Array,
    names: Array,
    slices: Array,
    mesh: Array,
    layouts: Array,
    tensors: list[Any],
) -> Array:
    """`tensors` give only their local shapes."""
    from cluster.checkpoint.dtensor_prefixes import sharded_prefixes

    def texts(value: Array) -> list[str]:
        return list(map(os.fsdecode, value.flat))

    found = sharded_prefixes(
        read_path(prefix, "prefix"),
        texts(names),
        texts(slices),
        read_path(mesh, "mesh"),
        texts(layouts),
        [each.shape for each in tensors],
    )
    return np.array(list(map(os.fsencode, found)), STRING)


@kernel("DTensorRestoreV2", host_only=True)
def restore_whole(
    xp: Namespace,
    prefix: Array,
    names: Array,
    slices: Array,
    *,
    input_shapes: tuple[Shape, ...],
    input_layouts: tuple[str, ...],
    dtypes: tuple[DType, ...],
) -> list[Array]:
    if not len(input_shapes) == len(input_layouts) == len(dtypes):
        raise InvalidArgumentError(f"give a shape and a layout for each of {len(dtypes)} tensors")
    for text in input_layouts:
        Layout.from_string(text)
    values = restore(xp, prefix, names, slices, dtypes=dtypes)
    for name, value, shape in zip(names.flat, values, input_shapes, strict=True):
        if value.shape != shape:
            raise InvalidArgumentError(
                f"{os.fsdecode(name)!r} is stored with shape {value.shape}, not {shape}"
            )
    return values
