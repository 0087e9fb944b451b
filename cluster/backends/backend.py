"""What a host computes on. `Backend` itself is NumPy's, and others override what differs."""

from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from cluster.backends.virtual import Coordinates
from cluster.checkpoint.leaves.handler import LeafHandler
from cluster.comm.communicator import Communicator
from cluster.core.errors import FailedPreconditionError
from cluster.layout import Mesh
from cluster.layout.hosts import Hosts
from cluster.spmd import MeshDevice


class Backend:
    """One host's."""

    splits_evenly = False  # whether a sharded dimension must divide
    jax_devices: Sequence[Any] = ()  # of the whole job, by host
    has_hidden_waits = False  # for other hosts, outside podslice's collectives

    def places(self, slices: int) -> list[Coordinates] | None:
        """Where each of the job's devices lies in its topology, if they are real chips."""
        return None

    def arrange(self, hosts: Hosts, axes: Mapping[str, int]) -> Hosts:
        """`hosts`, with their devices' positions in a mesh of these axes."""
        return hosts

    def mesh_device(self, mesh: Mesh, hosts: Hosts, host: int, link: Communicator) -> MeshDevice:
        """Called once, after `arrange` and before any of the methods below."""
        return MeshDevice(mesh, hosts, host, link)

    @property
    def jax_mesh(self) -> Any:
        raise FailedPreconditionError(
            "a job on NumPy has no jax_mesh: add `backend: jax` to the launch file"
        )

    def leaf_handlers(self, host: int, hosts: int) -> Sequence[LeafHandler]:
        """For its framework's arrays, where a job's differ from the usual ones."""
        return ()

    def check_before_save(
        self, device: MeshDevice, has_mesh_tensors: bool
    ) -> Callable[[], None] | None:
        """Starts a proof that the hosts are in step, and gives the call that awaits it."""
        return None

    def for_driver(self, result: Any) -> Any:
        """A function's result, as it is sent."""
        return result

    def look(self, frames: Sequence[FrameType], uses_cpu: bool) -> tuple[bool, int | None]:
        """Whether the program may be working, and the number of its wait for a device, if any."""
        return uses_cpu, None

    def is_waiting(self, frames: Sequence[FrameType]) -> bool:
        """A quick look at whether the program is inside a call that may wait for other hosts."""
        return False

    def on_compile(self, begin: Callable[[], None] | None, end: Callable[[], None] | None) -> None:
        """Has these called around each compilation that this thread makes."""
