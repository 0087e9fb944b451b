"""Finds the podslice layout that puts the same blocks on the same devices as a JAX sharding."""

from typing import Any

import numpy as np
from jax.sharding import Mesh as JaxMesh
from jax.sharding import Sharding

from cluster.core.dtypes import Shape
from cluster.layout import Layout, Mesh


def layout_of(sharding: Sharding, shape: Shape, mesh: Mesh, jax_mesh: JaxMesh) -> Layout | None:
    """On `mesh` if its axes will do, else on another mesh of the same devices in the same order.

    None if the sharding uses other devices, or deals its blocks out in another order.
    """
    devices = list(jax_mesh.devices.flat)
    if sharding.device_set != set(devices):
        return None
    indices, steps = sharding.devices_indices_map(shape), sharding.shard_shape(shape)
    runs = {}  # by dimension: how many neighbours share a part, and the number of parts
    for dim, (size, step) in enumerate(zip(shape, steps, strict=True)):
        if step == size:
            continue
        held = np.array([indices[device][dim].start // step for device in devices])
        stride, parts = int(np.argmax(held != 0)), size // step
        if not stride or not np.array_equal(held, np.arange(len(devices)) // stride % parts):
            return None
        runs[dim] = (stride, parts)
    for candidate in (mesh, _mesh_with(list(runs.values()), len(devices))):
        if candidate is not None and (axes := _axes_by_run(candidate)).keys() >= {*runs.values()}:
            return Layout(candidate, tuple(axes.get(runs.get(dim)) for dim in range(len(shape))))
    return None


def _axes_by_run(mesh: Mesh) -> dict[Any, str]:
    axes, stride = {}, 1
    for axis, size in reversed(list(mesh.axes.items())):
        axes[stride, size] = axis
        stride *= size
    return axes


def _mesh_with(runs: list[tuple[int, int]], devices: int) -> Mesh | None:
    """A mesh with an axis for each run, and others to fill the gaps between them."""
    sizes, covered = [], 1
    for stride, parts in [*sorted(runs), (devices, 1)]:
        if stride % covered:
            return None
        sizes += [stride // covered, parts]
        covered = stride * parts
    return Mesh({f"by{i}": size for i, size in enumerate(reversed(sizes)) if size > 1} or {"x": 1})
