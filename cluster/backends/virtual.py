"""A host's accelerator chips, as initialization sees them. Virtual ones lie where planned."""

from typing import TypeAlias

from cluster.core.topology import Topology

Coordinates: TypeAlias = tuple[int, int, int, int]  # x, y, z, core


class VirtualChips:
    """One host's side of the initialization phases. Only real chips have `places` of their own."""

    def __init__(self, task: int, places: list[Coordinates] | None = None) -> None:
        self._task, self._places = task, places
        self.topology: Topology | None = None

    def disconnect(self) -> None:
        """Leave any earlier system."""
        self.topology = None

    def initialize_host(self, configuration: bytes) -> list[int] | list[Coordinates]:
        """Report each local device's place, or else its id in the planned slice, which is given."""
        if self._places is not None:
            return self._places
        return [int(each) for each in Topology.from_bytes(configuration).device_ids()[self._task]]

    def set_topology(self, topology: bytes) -> None:
        self.topology = Topology.from_bytes(topology)
