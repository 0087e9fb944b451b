"""The save task: plan who writes what, fan out one bundle per device, then merge and commit."""

import os
import shutil
import time
import uuid
from dataclasses import dataclass
from typing import TypeAlias

from cluster import checkpoint
from cluster.checkpoint.plan import TensorSpec, device_prefix, saving_spec
from cluster.core import wording
from cluster.core.boxes import Box
from cluster.layout.hosts import Hosts
from cluster.runtime.transport import HostGroup

Orders: TypeAlias = dict[str, list[tuple[str, Box]]]  # a bundle's prefix, and the blocks in it


@dataclass(frozen=True, slots=True)
class SaveRequest:
    prefix: str
    specs: list[TensorSpec]
    hosts: Hosts
    timeout: float


@dataclass(frozen=True, slots=True)
class DeviceReport:
    host: int
    device: int
    blocks: int
    size: int


@dataclass(frozen=True, slots=True)
class SaveReport:
    """Who saved what. It can be passed wherever the prefix can."""

    prefix: str
    tensors: int
    devices: tuple[DeviceReport, ...]
    seconds: float

    def __fspath__(self) -> str:
        return self.prefix

    def __str__(self) -> str:
        size = wording.byte_size(sum(device.size for device in self.devices))
        writers = wording.count(len(self.devices), "device")
        return (
            f"saved {wording.count(self.tensors, 'tensor')} ({size}) from {writers} "
            f"to {self.prefix} in {self.seconds:.2f} s"
        )

    def table(self) -> str:
        return "\n".join(
            f"  host {each.host}, device {each.device}: {wording.count(each.blocks, 'block')}, "
            f"{wording.byte_size(each.size)}"
            for each in self.devices
        )


def run_save(request: SaveRequest, group: HostGroup) -> SaveReport:
    """Hosts write from the blocks that they have set aside; no tensor bytes come here."""
    started, hosts = time.monotonic(), request.hosts
    plan = saving_spec(request.specs)
    scratch = f"{request.prefix}_temp_{uuid.uuid4().hex}"
    stem = os.path.join(scratch, os.path.basename(request.prefix))
    parts = {
        device: device_prefix(stem, device, hosts.count * hosts.devices_each) for device in plan
    }
    orders: dict[int, Orders] = {}
    for device, blocks in plan.items():
        named = [(spec.name, box) for spec, box in blocks]
        orders.setdefault(hosts.host_of(device), {})[parts[device]] = named
    try:
        arguments = {host: (bundles,) for host, bundles in orders.items()}
        written = group.call("write_bundles", arguments, request.timeout)
        checkpoint.merge(list(parts.values()), request.prefix)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    devices = tuple(
        DeviceReport(host, device, len(plan[device]), written[host][part])
        for device, part in parts.items()
        for host in [hosts.host_of(device)]
    )
    return SaveReport(request.prefix, len(request.specs), devices, time.monotonic() - started)
