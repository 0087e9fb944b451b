"""Global initialization: the phases that bring up a job's accelerator system, once.

They follow TensorFlow's expansion of ConfigureDistributedTPU. Each waits for the one before.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.comm.failure import LostError
from cluster.comm.peers import HostGroup, call_all
from cluster.core.device_name import DeviceName
from cluster.core.errors import InternalError, InvalidArgumentError
from cluster.core.topology import Topology

SYSTEM_DEVICE = "TPU_SYSTEM"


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
        _check_system_devices(self._call("list_devices"))
        if planned.num_tasks != self._hosts.count:
            raise InvalidArgumentError(
                f"the topology is for {planned.num_tasks} hosts, but the job has "
                f"{self._hosts.count}: choose a slice of that size"
            )
        _check_equal(self._call("disconnect"), "chips")
        devices = self._call("initialize_host", self._planned)
        _check_equal([len(own) for own in devices], "devices")
        if np.ndim(devices) == 3:  # the devices know their own places
            topology = Topology(np.max(devices, axis=(0, 1)) + 1, devices).to_bytes()
        else:
            topology = Topology.from_device_ids(planned.mesh_shape, devices).to_bytes()
        self._call("set_topology", topology)
        return topology

    def _call(self, phase: str, *arguments: Any) -> list[Any]:
        return call_all(self._hosts, phase, *arguments, timeout=self._timeout)


def _check_system_devices(devices_by_host: Sequence[Sequence[str]]) -> None:
    found = []
    for host, devices in enumerate(devices_by_host):
        names = map(DeviceName.parse, devices)
        system = next((n for n in names if (n.type, n.id) == (SYSTEM_DEVICE, 0)), None)
        if system is None:
            raise InvalidArgumentError(
                f"host {host} has no {SYSTEM_DEVICE}:0 device, only {list(devices)}: "
                "run the job on hosts that have the accelerator"
            )
        found.append(system)
    for field in ("job", "replica"):
        if len(values := {str(getattr(name, field)) for name in found}) > 1:
            raise InvalidArgumentError(
                f"the {SYSTEM_DEVICE} devices lie in several {field}s "
                f"({', '.join(sorted(values))}): one system spans one {field}"
            )


def _check_equal(counts: Sequence[int], what: str) -> None:
    for host, count in enumerate(counts):
        if count != counts[0]:
            raise InternalError(
                f"host {host} has {count} {what}, but host 0 has {counts[0]}: "
                "every host of a slice must have equally many"
            )
