"""A host whose accelerator chips are virtual: their blocks are NumPy arrays in its memory."""

from cluster.core.topology import Topology


class VirtualChips:
    """One host's side of the initialization phases."""

    def __init__(self, job: str, task: int, chips: int) -> None:
        self._job, self._task, self._chips = job, task, chips
        self.topology: Topology | None = None

    def list_devices(self) -> list[str]:
        host = f"/job:{self._job}/replica:0/task:{self._task}"
        return [f"{host}/device:CPU:0", f"{host}/device:TPU_SYSTEM:0"]

    def disconnect(self) -> int:
        """Leave any earlier system, and report the number of chips."""
        self.topology = None
        return self._chips

    def initialize_host(self, configuration: bytes) -> list[int]:
        """Report the global id of each local device. The configuration is the planned slice."""
        return [int(each) for each in Topology.from_bytes(configuration).device_ids()[self._task]]

    def set_topology(self, topology: bytes) -> None:
        self.topology = Topology.from_bytes(topology)
