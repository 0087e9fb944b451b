"""`backend: jax`: the job's devices are JAX's, and XLA runs the mesh's ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import jax
import numpy as np

from cluster.backends import jax_compiles
from cluster.backends.backend import Backend
from cluster.backends.jax_device import JaxMeshDevice
from cluster.backends.jax_system import places_of
from cluster.backends.jax_waits import XlaWatch, is_in_jax
from cluster.backends.jax_wiring import device_grid
from cluster.backends.virtual import Coordinates
from cluster.checkpoint.leaves.handler import LeafHandler
from cluster.checkpoint.leaves.jax_leaves import JaxLeaves, is_key, open_pytree
from cluster.comm.communicator import Communicator
from cluster.comm.jax_lockstep import Lockstep
from cluster.core import nests
from cluster.core.errors import InvalidArgumentError
from cluster.layout import Mesh
from cluster.layout.hosts import Hosts
from cluster.spmd import MeshDevice


class JaxBackend(Backend):
    """`devices` are those of the whole job, by host."""

    splits_evenly = has_hidden_waits = True

    def __init__(self, devices: Sequence[Any]) -> None:
        self.jax_devices = devices
        self._watch = XlaWatch(devices[0].platform == "cpu")

    def places(self, slices: int) -> list[Coordinates] | None:
        return places_of(self.jax_devices, slices)

    def arrange(self, hosts: Hosts, axes: Mapping[str, int]) -> Hosts:
        grid = device_grid(self.jax_devices, tuple(axes.values()), hosts.slices)
        self._mesh = jax.sharding.Mesh(grid, tuple(axes))
        positions = {device: at for at, device in enumerate(grid.flat)}
        return replace(hosts, positions=tuple(positions[device] for device in self.jax_devices))

    def mesh_device(self, mesh: Mesh, hosts: Hosts, host: int, link: Communicator) -> MeshDevice:
        self._lockstep = Lockstep(self._mesh) if hosts.count > 1 else None
        return JaxMeshDevice(mesh, hosts, host, link, self._mesh)

    @property
    def jax_mesh(self) -> jax.sharding.Mesh:
        return self._mesh

    def leaf_handlers(self, host: int, hosts: int) -> Sequence[LeafHandler]:
        return [JaxLeaves(host, hosts, self._mesh)]

    def check_before_save(
        self, device: MeshDevice, has_mesh_tensors: bool
    ) -> Callable[[], None] | None:
        if has_mesh_tensors:  # the hosts compare the ops that XLA has run, lest wrong sums be kept
            device.link.exchange("save()", {}, ())
        return self._lockstep.launch() if self._lockstep else None

    def for_driver(self, result: Any) -> Any:
        """With NumPy arrays for JAX's, which would make the driver claim devices."""
        try:
            leaves = nests.leaves_with_paths(result, open_pytree)
        except InvalidArgumentError:  # it contains itself, which pickle allows
            return result
        if not any(isinstance(leaf, jax.Array) for _, leaf in leaves):
            return result
        return nests.map_with_paths(_returned, result, _open_result)

    def look(self, frames: Sequence[FrameType], uses_cpu: bool) -> tuple[bool, int | None]:
        return self._watch.look(frames, uses_cpu)

    def is_waiting(self, frames: Sequence[FrameType]) -> bool:
        return bool(frames) and is_in_jax(frames[-1])

    def on_compile(self, begin: Callable[[], None] | None, end: Callable[[], None] | None) -> None:
        jax_compiles.calls.begin, jax_compiles.calls.end = begin, end


def _open_result(node: Any) -> nests.Opened | None:
    """A mapping that JAX does not know becomes a dict, which always pickles."""
    opened = open_pytree(node)
    if opened is None and isinstance(node, Mapping):
        return nests.open_node(dict(node), None, ())
    return opened


def _returned(path: nests.Path, leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        where = f" at {'/'.join(map(str, path))!r}" if path else ""
        raise InvalidArgumentError(
            f"the function returned an array{where}, {leaf.dtype}{list(leaf.shape)}, that is split "
            "over several hosts: save it, or return "
            "jax.experimental.multihost_utils.process_allgather(array, tiled=True)"
        )
    return np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)
