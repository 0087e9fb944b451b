"""A job's slice, as the TPU ops of a host's graphs see it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cluster.comm.channel import Channel
from cluster.comm.router import Router
from cluster.core.dtypes import Array
from cluster.core.topology import Topology
from cluster.eager.tpu import TpuSystem
from cluster.layout.hosts import Hosts
from cluster.runtime.host_collectives import HostCollectives
from cluster.runtime.run import MAIN, CurrentRun
from cluster.runtime.transport import Transport


class JobTpuSystem(TpuSystem):
    def __init__(
        self,
        host: int,
        hosts: Hosts,
        topology: Topology,
        jax_devices: Sequence[Any],
        timeout: float,
        current: CurrentRun,
        peers: Transport,
    ) -> None:
        self.host, self.hosts, self.topology = host, hosts.count, topology
        self._jax_devices, self.has_xla, self.timeout = jax_devices, bool(jax_devices), timeout
        self._current, self._peers = current, peers
        self._collectives = HostCollectives(host, hosts, current, current)

    def configure(self) -> bytes:
        return self._peers.initialize()

    def compile(self, planner: Any, plan: Any, own_inputs: int, devices: Sequence[int]) -> Any:
        from cluster.graph.tracing.clusters import CompiledCluster

        return CompiledCluster(planner, plan, own_inputs, [self._jax_devices[d] for d in devices])

    def share(self, signature: str, value: Any) -> list[Any]:
        return self._channel.broadcast(signature, self._channel.gather(signature, value))

    def swap(
        self, signature: str, sends: Mapping[int, Any], sources: Collection[int]
    ) -> dict[int, Any]:
        return Router(self.hosts, self.host, self._channel).swap(signature, sends, sources)

    def add_up(self, array: Array) -> Array:
        return self._collectives.all_reduce(array)

    @property
    def _channel(self) -> Channel:
        return self._current.get().channels[MAIN]
