"""Which device runs each replica, and what the graph itself calls that device."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cluster.core import wording
from cluster.core.device_name import DeviceName
from cluster.core.errors import InvalidArgumentError
from cluster.core.topology import Topology
from cluster.graph.ir import Module, Node

HOST_ENDS = ("InfeedEnqueue", "OutfeedDequeue")  # how the names of those ops begin


class Address(NamedTuple):
    """A device as the graph names it, which need not be where it is."""

    task: int
    ordinal: int


@dataclass(frozen=True, slots=True)
class ReplicaPlacement:
    """The device, host and address in the graph of each replica."""

    devices: list[int]  # counted host by host
    hosts: list[int]
    addresses: list[Address]


def place(module: Module, call: Node, topology: Topology | None) -> ReplicaPlacement:
    """On `topology`, as assigned or else in order. With none, all are on one virtual host."""
    replicas, cores = call.get("num_replicas"), call.get("num_cores_per_replica")
    in_order = [replica * cores for replica in range(replicas)]
    built_for = call.proto.attr["topology"].s if "topology" in call.proto.attr else b""
    own = Topology.from_bytes(built_for) if built_for else None
    named = (own and _assigned(call, own)) or in_order
    each = own.devices_per_task if own else _devices_per_task(module) or replicas * cores
    addresses = [Address(*divmod(device, each)) for device in named]
    if topology is None:
        return ReplicaPlacement(in_order, [0] * replicas, addresses)
    if replicas * cores > (count := topology.num_tasks * topology.devices_per_task):
        size = f" of {cores} cores" if cores > 1 else ""
        raise InvalidArgumentError(
            f"the graph has {replicas} replicas{size}, but the job has "
            f"{wording.count(count, 'device')}: run it on a larger `slice`, or outside a job"
        )
    devices = _assigned(call, topology) or in_order
    return ReplicaPlacement(devices, [d // topology.devices_per_task for d in devices], addresses)


def address_of(node: Node) -> Address:
    """Of the device that a host's end of a queue is on, unless the op names an ordinal."""
    name = DeviceName.parse(node.proto.device)
    return Address(name.task or 0, (name.id or 0) if name.type == "TPU" else 0)


def _assigned(call: Node, topology: Topology) -> list[int] | None:
    """Each replica's first core, if the assignment has places that the topology has too."""
    assignment = np.array(call.get("device_assignment"), int)
    shape = (call.get("num_replicas"), call.get("num_cores_per_replica"), 4)
    if assignment.size != np.prod(shape):
        return None
    places = topology.device_coordinates.reshape(-1, 4).tolist()
    numbers = {tuple(each): number for number, each in enumerate(places)}
    found = {
        numbers.get(tuple(each), -1): None for each in assignment.reshape(shape)[:, 0].tolist()
    }
    return list(found) if len(found) == shape[0] and -1 not in found else None


def _devices_per_task(module: Module) -> int | None:
    """As the queues' ops imply it, if they are on several tasks."""
    ends = [
        n for body in module.bodies() for n in body.nodes.values() if n.op.startswith(HOST_ENDS)
    ]
    if not any(address_of(node).task for node in ends):
        return None
    return 1 + max(max(node.get("device_ordinal") or 0, address_of(node).ordinal) for node in ends)
