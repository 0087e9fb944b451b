"""What the kernels of TPU ops can reach: the system, and in a graph its queues and a replica."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

from cluster.core.dtypes import Array
from cluster.core.topology import Topology
from cluster.eager.cross_replica import Collective


class TpuSystem:
    """The TPU system as ops see it. This one, of a process with no job, is one virtual host."""

    host, hosts = 0, 1
    topology: Topology | None = None  # None if there is room for any number of replicas
    has_xla = False  # whether `compile` works
    timeout = 600.0  # for a queue's reader

    def configure(self) -> bytes:
        """The serialized TopologyProto, from whoever initializes the system once."""
        return _virtual_topology()

    def compile(self, planner: Any, plan: Any, own_inputs: int, devices: Sequence[int]) -> Any:
        """A cluster's function as one XLA program, with a replica on each of those devices."""
        raise NotImplementedError

    def share(self, signature: str, value: Any) -> list[Any]:
        """Every host's value."""
        return [value]

    def swap(
        self, signature: str, sends: Mapping[int, Any], sources: Collection[int]
    ) -> dict[int, Any]:
        return {}

    def add_up(self, array: Array) -> Array:
        return array


@cache
def _virtual_topology() -> bytes:
    return Topology.for_slice("v3", "2x2").to_bytes()


class Queues(Protocol):
    """One end of the infeed and the outfeed. A host names the device by its ordinal, or by -1."""

    def put(self, ordinal: int, values: Sequence[Array]) -> None: ...

    def take(self, ordinal: int) -> Sequence[Array]: ...


class Replica(ABC):
    """One replica of a TPU computation, as its cross-replica ops see it."""

    index: int
    count: int

    @abstractmethod
    def meet(self, collective: Collective, value: Array) -> Array:
        """This replica's result, once every replica has made the same call."""


@dataclass(frozen=True, slots=True)
class TpuAccess:
    """The system, queues and replica that a TPU op's kernel may use."""

    system: TpuSystem = field(default_factory=TpuSystem)
    queues: Queues | None = None
    replica: Replica | None = None
