"""Global initialization: the phases that bring up a job's accelerator system, once.

They follow TensorFlow's expansion of ConfigureDistributedTPU. Each waits for the one before.
"""

import threading
from typing import Any

import numpy as np

from cluster.comm.failure import LostError
from cluster.comm.peers import HostGroup, call_all
from cluster.core.topology import Topology


class System:
    """The coordinator. Only a success is remembered, so a call after a failure starts afresh."""

    def __init__(self, hosts: HostGroup, planned: bytes, timeout: float) -> None:
        self._hosts, self._planned, self._timeout = hosts, planned, timeout
        self._lock = threading.Lock()
        self._topology: bytes | None = None
        self._lost: str | None = None
        self.initializations = 0

    def initialize(self) -> bytes:
        """The serialized TopologyProto."""
        with self._lock:
            if self._lost is not None:
                raise LostError(self._lost)
            if self._topology is None:
                self._topology = self._run_phases()
                self.initializations += 1
            return self._topology

    def void(self, cause: str) -> None:
        """A host is gone, and its blocks with it."""
        with self._lock:
            self._lost, self._topology = cause, None

    def _run_phases(self) -> bytes:
        planned = Topology.from_bytes(self._planned)
        self._call("disconnect")
        devices = self._call("initialize_host", self._planned)
        if np.ndim(devices) == 3:  # the devices know their own places
            topology = Topology(np.max(devices, axis=(0, 1)) + 1, devices).to_bytes()
        else:
            topology = Topology.from_device_ids(planned.mesh_shape, devices).to_bytes()
        self._call("set_topology", topology)
        return topology

    def _call(self, phase: str, *arguments: Any) -> list[Any]:
        return call_all(self._hosts, phase, *arguments, timeout=self._timeout)
