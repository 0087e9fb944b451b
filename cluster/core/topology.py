"""Where each host's devices sit in a slice, and TensorFlow's TopologyProto for it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike, NDArray

from cluster.core.errors import InvalidArgumentError
from cluster.core.generations import find_generation, split_slice
from cluster.core.protos.topology_pb2 import TopologyProto
from cluster.core.wording import count

MAX_DEVICES = 1 << 20
"""The most places that a mesh may have."""

MeshShape = tuple[int, int, int, int]

# Devices are counted with the core fastest, then x, then y, then z.
_SLOWEST_FIRST = [2, 1, 0, 3]


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Topology:
    """A mesh of (x, y, z, core) places, and the place of each device of each task (host).

    `device_coordinates` is a read-only array, [task][device][4]. A place may be empty, but no
    two devices share one.
    """

    mesh_shape: MeshShape
    device_coordinates: NDArray[np.int32]

    def __init__(self, mesh_shape: Iterable[int], device_coordinates: ArrayLike) -> None:
        shape = _checked_shape(mesh_shape)
        places = _integers(device_coordinates, "device coordinates")
        if places.ndim != 3 or places.shape[2] != 4:
            raise InvalidArgumentError(
                f"device coordinates must have the shape [tasks, devices, 4], not {places.shape}"
            )
        outside = np.argwhere(((places < 0) | (places >= shape)).any(axis=2))
        if len(outside):
            task, device = outside[0]
            raise InvalidArgumentError(
                f"device {device} of task {task} is at {places[task, device].tolist()}, "
                f"outside the mesh {list(shape)}"
            )
        # An array over bytes cannot be made writable again.
        frozen = np.frombuffer(places.astype(np.int32).tobytes(), np.int32).reshape(places.shape)
        object.__setattr__(self, "mesh_shape", shape)
        object.__setattr__(self, "device_coordinates", frozen)
        self._refuse_shared_places()

    def _refuse_shared_places(self) -> None:
        ids = self.device_ids()
        values, counts = np.unique(ids, return_counts=True)
        if (counts > 1).any():
            first, second = np.argwhere(ids == values[counts.argmax()])[:2]
            raise InvalidArgumentError(
                f"device {first[1]} of task {first[0]} and device {second[1]} of task {second[0]} "
                f"are both at {self.device_coordinates[tuple(first)].tolist()}"
            )

    @classmethod
    def for_slice(cls, generation: str, shape: str) -> "Topology":
        """The topology of a TPU slice, such as `for_slice("v4", "2x2x4")`."""
        wiring = find_generation(generation)
        x, y, z = chips = wiring.parse_shape(shape)
        mesh_shape = _checked_shape((*chips, wiring.devices_per_chip))
        width, height, _ = wiring.host_block(chips)
        ids = np.arange(math.prod(mesh_shape)).reshape(z, y // height, height, x // width, -1)
        hosts = z * (y // height) * (x // width)
        return cls.from_device_ids(mesh_shape, ids.swapaxes(2, 3).reshape(hosts, -1))

    @classmethod
    def for_hosts(cls, hosts: int, devices_per_host: int) -> "Topology":
        """A topology for hosts that are no slice: host y owns row y, so its ids are contiguous."""
        if hosts < 1 or devices_per_host < 1:
            raise InvalidArgumentError(
                f"a job needs at least one host and one device on each, not {hosts} hosts of "
                f"{devices_per_host} devices"
            )
        mesh_shape = _checked_shape((devices_per_host, hosts, 1, 1))
        ids = np.arange(hosts * devices_per_host).reshape(hosts, devices_per_host)
        return cls.from_device_ids(mesh_shape, ids)

    @classmethod
    def from_device_ids(cls, mesh_shape: Iterable[int], ids: ArrayLike) -> "Topology":
        """The inverse of `device_ids`."""
        shape = _checked_shape(mesh_shape)
        table = _integers(ids, "device ids")
        if table.ndim != 2:
            raise InvalidArgumentError(
                f"device ids must have the shape [tasks, devices], not {table.shape}"
            )
        outside = table[(table < 0) | (table >= math.prod(shape))]
        if outside.size:
            raise InvalidArgumentError(
                f"device id {outside[0]} is outside the mesh {list(shape)}, whose ids are "
                f"0 to {math.prod(shape) - 1}"
            )
        # Not np.unravel_index: in NumPy 2.4 it misreads a column of more than 8,192 ids.
        places, rest = np.empty((*table.shape, 4), np.int64), table.astype(np.int64)
        for axis in reversed(_SLOWEST_FIRST):
            rest, places[..., axis] = np.divmod(rest, shape[axis])
        return cls(shape, places)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Topology":
        """Read a serialized TopologyProto."""
        try:
            proto = TopologyProto.FromString(data)
        except (DecodeError, TypeError) as error:
            raise InvalidArgumentError(f"not a serialized TopologyProto: {error}") from None
        tasks, devices = proto.num_tasks, proto.num_tpu_devices_per_task
        if not (0 <= tasks <= MAX_DEVICES and 0 <= devices <= MAX_DEVICES):
            raise InvalidArgumentError(
                f"the topology has {tasks} tasks of {devices} devices: each count must be "
                f"from 0 to {MAX_DEVICES:,}"
            )
        if len(proto.device_coordinates) != tasks * devices * 4:
            raise InvalidArgumentError(
                f"the topology has {len(proto.device_coordinates)} coordinates, but {tasks} tasks "
                f"of {devices} devices need {tasks * devices * 4}"
            )
        places = np.fromiter(proto.device_coordinates, np.int32).reshape(tasks, devices, 4)
        return cls(proto.mesh_shape, places)

    def to_bytes(self) -> bytes:
        """The serialized TopologyProto, byte for byte as TensorFlow writes it."""
        return TopologyProto(
            mesh_shape=self.mesh_shape,
            num_tasks=self.num_tasks,
            num_tpu_devices_per_task=self.devices_per_task,
            device_coordinates=self.device_coordinates.ravel().tolist(),
        ).SerializeToString()

    @property
    def num_tasks(self) -> int:
        return int(self.device_coordinates.shape[0])

    @property
    def devices_per_task(self) -> int:
        return int(self.device_coordinates.shape[1])

    def stacked(self, slices: int) -> "Topology":
        """That many slices like this one. TopologyProto has one mesh, so they lie along z."""
        x, y, z, cores = self.mesh_shape
        shape = _checked_shape((x, y, z * slices, cores))
        places = [self.device_coordinates + np.array([0, 0, z * i, 0]) for i in range(slices)]
        return Topology(shape, np.concatenate(places))

    def device_ids(self) -> NDArray[np.int64]:
        """Global ids, [task][device]. As in libtpu they run over the whole mesh, not by host."""
        ids = np.zeros(self.device_coordinates.shape[:2], np.int64)
        for axis in _SLOWEST_FIRST:
            ids = ids * self.mesh_shape[axis] + self.device_coordinates[..., axis]
        return ids

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Topology):
            return NotImplemented
        return self.mesh_shape == other.mesh_shape and np.array_equal(
            self.device_coordinates, other.device_coordinates
        )

    def __hash__(self) -> int:
        return hash((self.mesh_shape, self.device_coordinates.tobytes()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.mesh_shape, self.device_coordinates)

    def __repr__(self) -> str:
        return f"<Topology: {describe(self)}>"


def parse_slice(text: str) -> Topology:
    """The topology of a slice written as `v4:2x2x2`."""
    return Topology.for_slice(*split_slice(text))


def describe(topology: Topology) -> str:
    """One line, such as `2 hosts of 4 devices, 2x2x2 chips`."""
    *chips, cores = topology.mesh_shape
    hosts = count(topology.num_tasks, "host")
    line = f"{hosts} of {count(topology.devices_per_task, 'device')}"
    line += f", {'x'.join(map(str, chips))} chips"
    return line if cores == 1 else f"{line} of {cores} devices"


def _integers(values: Any, what: str) -> NDArray[np.integer[Any]]:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InvalidArgumentError(f"{what} must be equally many for every task") from None
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{what} must be integers, not {array.dtype}")
    return array


def _checked_shape(mesh_shape: Iterable[int]) -> MeshShape:
    sizes = list(mesh_shape)
    if len(sizes) != 4 or not all(isinstance(n, int | np.integer) and n > 0 for n in sizes):
        raise InvalidArgumentError(
            f"a mesh shape is four positive integers (x, y, z, devices per chip), not {sizes[:8]}"
        )
    x, y, z, cores = map(int, sizes)
    if x * y * z * cores > MAX_DEVICES:
        raise InvalidArgumentError(
            f"the mesh {[x, y, z, cores]} has {x * y * z * cores:,} devices, "
            f"and the limit is {MAX_DEVICES:,}"
        )
    return x, y, z, cores
