"""A host's accelerator chips, as initialization sees them. Virtual ones lie where planned."""

from typing import TypeAlias

from cluster.core.topology import Topology

Coordinates: TypeAlias = tuple[int, int, int, int]  # x, y, z, core


class VirtualChips:
    """One host's side of the initialization phases. Only real chips have `places` of their own."""

    def __init__(
        self, job: str, task: int, chips: int, places: list[Coordinates] | None = None
    ) -> None:
        self._job, self._task, self._chips, self._places = job, task, chips, places
        self.topology: Topology | None = None

    def list_devices(self) -> list[str]:
        host = f"/job:{self._job}/replica:0/task:{self._task}"
        return [f"{host}/device:CPU:0", f"{host}/device:TPU_SYSTEM:0"]

    def disconnect(self) -> int:
        """Leave any earlier system, and report the number of chips."""
        self.topology = None
        return self._chips

    def initialize_host(self, configuration: bytes) -> list[int] | list[Coordinates]:
        """Report each local device's place, or else its id in the planned slice, which is given."""
        if self._places is not None:
            return self._places
        return [int(each) for each in Topology.from_bytes(configuration).device_ids()[self._task]]

    def set_topology(self, topology: bytes) -> None:
        self.topology = Topology.from_bytes(topology)
