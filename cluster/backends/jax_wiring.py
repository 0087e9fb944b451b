"""Arranges a job's devices as a mesh whose axes follow the links between the chips."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils
from numpy.typing import NDArray


def device_grid(devices: Sequence[Any], shape: Sequence[int], slices: int) -> NDArray[Any]:
    """Each slice as `jax.make_mesh` arranges it, one after another along the first axis.

    `devices` are listed host by host, and so slice by slice. JAX's own hybrid mesh is the same,
    but it goes by a `slice_index` that only TPUs have.
    """
    each, own_shape = len(devices) // slices, (shape[0] // slices, *shape[1:])
    grids = []
    for start in range(0, len(devices), each):
        by_id = sorted(devices[start : start + each], key=lambda device: device.id)
        # A physical axis is split only for a shape that fits in no other way.
        grids.append(
            mesh_utils.create_device_mesh(own_shape, by_id, allow_split_physical_axes=True)
        )
    return np.concatenate(grids)
