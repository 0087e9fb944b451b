"""An attempt: one set of a job's workers. Whatever goes wrong, all of them are ended."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from actors import file_server, system, transport
from actors.hosts import DEATHS, RayHosts, as_finished, death
from cluster.backends.jax_system import Hardware
from cluster.comm.failure import LostError
from cluster.core import wording
from cluster.core.errors import DeadlineExceededError, Error, UnavailableError
from cluster.core.topology import Topology
from cluster.job import nodes
from cluster.job.announce import announce
from cluster.job.monitor import Member, Monitor
from cluster.job.output import OutputRelay
from cluster.job.preparations import Preparations
from cluster.job.reservation import Reservation
from cluster.job.services import Services
from cluster.job.snapshots import RaySnapshotStore
from cluster.job.telemetry import Telemetry
from cluster.job.worker_pool import WorkerPool
from cluster.record import events
from cluster.runtime.host_config import HostConfig
from cluster.runtime.paths import Paths

log = logging.getLogger("podslice")
_NOTICE_SECONDS = 20.0
_SETTLE_SECONDS = 5.0
_PEERS_SECONDS = 2.0  # for the other hosts to fail in the same way


@dataclass(frozen=True, slots=True)
class JobResources:
    """What a job keeps from one attempt to the next."""

    name: str
    paths: Paths
    telemetry: Telemetry
    reservation: Reservation
    pool: WorkerPool
    services: Services
    snapshots: RaySnapshotStore


class NodeLostError(LostError):
    """A node died while an attempt was starting."""


class Attempt:
    """One set of workers, from their start to their end.

    `config` has this attempt's number of hosts, and `nodes` each host's node.
    """

    def __init__(self, job: JobResources, deadline: float, needs_standbys: bool) -> None:
        self.has_losses = False  # whether a process is known to be dead or frozen
        self._job, self._deadline, self._publish = job, deadline, job.telemetry.events.publish
        self._bundles, self.config = job.reservation.bundles, job.reservation.config
        self._timeout, self.nodes = self.config.init_timeout, [b.node_id for b in self._bundles]
        with ExitStack() as self._cleanup:
            try:
                self._start(needs_standbys)
            except UnavailableError as error:
                if nodes.lost(self.nodes):
                    raise NodeLostError(str(error)) from None
                raise
            kept = self._cleanup.pop_all()
        self._cleanup = kept

    def _start(self, needs_standbys: bool) -> None:
        job, config, services, bundles = self._job, self.config, self._job.services, self._bundles
        self.fence = self._cleanup.enter_context(closing(services.new_fence())).path
        variables = job.reservation.variables()
        processes, starting = zip(
            *job.pool.start_workers(bundles, variables, self._own), strict=True
        )
        workers = [process.actor for process in processes]
        # Ray starts few processes at a time, and the workers have more to import.
        self.system = services.system
        server = link = None
        if set(self.nodes) != {services.node}:
            server = services.file_server
            link = file_server.RayFileServer(server, config.hang_timeout)
        started = self._wait("the process", list(starting))
        job.pool.note_started(bundles, started)
        staging = self.fence.removesuffix("fence") + "files"
        output_plan, collector = job.telemetry.plan_outputs(staging, server is None)
        self._cleanup.callback(collector.close)
        stems = [process.stem for process in processes]
        self.relay = OutputRelay(
            workers, stems, self.nodes, self._publish, collector, job.pool.standby_on
        )
        self._cleanup.callback(self.relay.close)
        own = HostConfig.of(config)
        order = self._order_hosts(workers, own.hardware)
        self.relay.rename({bundle: host for host, bundle in enumerate(order)})
        places = [bundles[i].node for i in order]
        self.members = [Member(workers[i], self.nodes[i], started[i][0].pid) for i in order]
        workers, self.nodes = [m.actor for m in self.members], [m.node for m in self.members]
        self.hosts = RayHosts(workers)

        # One machine may run several of Ray's nodes.
        machines = [(node["NodeManagerHostname"], node["NodeManagerAddress"]) for node in places]
        crowd = Counter(machines)
        addresses = transport.Addresses(job.pool.stem, [processes[i].number for i in order])
        held = job.snapshots.catalog.newest()
        shared = (job.name, ray.put(own), job.paths, addresses, output_plan, held)
        driver = transport.DriversNode(self.system, self.fence, link)
        joining = [
            actor.join.remote(*shared, driver, host, crowd[machines[host]])
            for host, actor in enumerate(workers)
        ]
        threads = self._wait("the context", joining)
        if server is not None:
            _wait_for_file_server(server, self._timeout, self._deadline)
        topology, system_pid = self._initialize(workers)
        coordinator = Member(self.system, services.node, system_pid)
        self._cleanup.enter_context(job.snapshots.serving(self.members, config.hosts_per_slice))
        self.monitor = Monitor(self.members, coordinator, config, self._publish)
        self._cleanup.callback(self.monitor.close)
        self.relay.bypass(self.monitor.silent)
        self.preparations = Preparations(
            job.reservation, job.pool, job.snapshots, workers, needs_standbys
        )
        self._cleanup.callback(self.preparations.close)
        platform = "virtual" if config.platform == "cpu" else config.platform
        hosts = [
            events.HostInfo(
                host,
                each.pid,
                each.node,
                node["NodeManagerAddress"],
                platform,
                host // config.hosts_per_slice,
            )
            for host, (each, node) in enumerate(zip(self.members, places, strict=True))
        ]
        self._publish(events.AttemptReady(hosts))
        announce(config, topology, set(threads))

    def _order_hosts(self, workers: list[Any], wanted: Hardware) -> Sequence[int]:
        """Each host's bundle. Under JAX the hosts count as its processes do."""
        if self.config.backend != "jax":
            return range(len(workers))
        address = self._bundles[0].node["NodeManagerAddress"]
        [coordinator] = self._wait("JAX's port", [workers[0].choose_coordinator.remote(address)])
        starting = [
            actor.start_jax.remote(
                wanted, i, coordinator, self._timeout, self.config.heartbeat_timeout
            )
            for i, actor in enumerate(workers)
        ]
        processes = self._wait("JAX", starting)
        return sorted(range(len(workers)), key=processes.__getitem__)

    def _initialize(self, workers: list[Any]) -> tuple[Topology, int]:
        """The topology, and the system actor's process."""
        planned = self.config.topology.to_bytes()
        try:
            patience = max(self._deadline - time.monotonic(), 1)
            attaching = self.system.attach.remote(workers, planned, self._timeout)
            calls = [attaching, self._job.services.admit(self.fence), self.system.pid.remote()]
            *_, pid = ray.get(calls, timeout=patience)
            return Topology.from_bytes(ray.get(self.system.initialize.remote())), pid
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            if _is_death(error):
                raise LostError(f"{system.WHO} died while the job was starting") from None
            raise UnavailableError(f"{system.WHO} could not start: {error}") from None

    def _own(self, actor: Any) -> Any:
        self._cleanup.callback(ray.kill, actor)
        return actor

    def _wait(self, what: str, calls: list[Any]) -> list[Any]:
        waiting = {call: host for host, call in enumerate(calls)}
        while waiting:
            hosts = wording.numbered("host", waiting.values())
            self._publish(events.Waiting(f"{what} of {hosts} to start"))
            patience = min(_NOTICE_SECONDS, self._deadline - time.monotonic())
            for host, ready in as_finished(dict(waiting), patience):
                del waiting[ready]
                try:
                    ray.get(ready)
                except RayError as error:
                    raise _why_not_started(host, error, waiting) from None
            hosts = wording.numbered("host", waiting.values())
            if waiting and time.monotonic() >= self._deadline:
                raise DeadlineExceededError(
                    f"the job did not start within init_timeout ({self._timeout:g} s): {what} of "
                    f"{hosts} is not up. If runtime_env has much to install, allow longer."
                )
            if waiting:
                log.warning("waiting for %s of %s to start", what, hosts)
        return list(ray.get(calls))

    def release_hosts(self) -> None:
        """For when the system actor cannot."""
        self.hosts.release(None, "the job has lost an actor", host_died=True)

    def finish(self) -> None:
        """Wait for the saves under way, save the newest snapshots, and retire."""
        with self._cleanup:
            self.wait_for_saves("shut_down")
            self.write_snapshots()

    def write_snapshots(self) -> None:
        helpers = [m for i, m in enumerate(self.members) if i not in self.monitor.silent]
        self._job.snapshots.save([] if self.has_losses else helpers, self.fence)

    def wait_for_saves(self, method: str = "settle") -> None:
        """After a few seconds, only while one is being written: a stuck host joins no save."""
        if self.has_losses:
            self.release_hosts()
        workers, gone = self.hosts.workers, nodes.lost(self.nodes) if self.has_losses else ()
        silent = self.monitor.silent | {i for i, node in enumerate(self.nodes) if node in gone}
        ending = {w.store.remote(method): i for i, w in enumerate(workers) if i not in silent}
        deadline, has_told = time.monotonic() + self.config.hang_timeout, False
        while True:
            for _, ended in as_finished(dict(ending), _SETTLE_SECONDS):
                del ending[ended]
                with suppress(RayError):
                    ray.get(ended)
            if not ending:
                return
            hosts, pulses = wording.numbered("host", ending.values()), self.monitor.pulses
            is_moving = pulses[0].is_saving or any(pulses[i].is_busy for i in ending.values())
            joined = {pulse.pending_save for pulse in pulses}  # it may wait for queued JAX steps
            is_moving |= len(joined) == 1 and None not in joined
            if self.has_losses or not is_moving or time.monotonic() > deadline:
                log.warning("gave up the save on %s", hosts)
                return
            if not has_told:
                has_told = True
                log.warning("waiting for a save on %s", hosts)

    def retire(self) -> None:
        """End every worker. Once this returns, the attempt commits nothing more."""
        self._cleanup.close()


def _is_death(error: RayError) -> bool:
    """An actor whose constructor raised would do so again."""
    return isinstance(error, DEATHS) and not getattr(error, "actor_init_failed", False)


def _why_not_started(host: int, first: RayError, others: Mapping[Any, int]) -> Error:
    """Under JAX, a death may first show as another host's exception."""
    errors = {host: first}
    for other, call in as_finished(others, _PEERS_SECONDS):
        try:
            ray.get(call)  # Ray would print each error that goes unread
        except RayError as error:
            errors[other] = error
    if isinstance(first, RayTaskError) and isinstance(first.cause, Error):
        return type(first.cause)(f"on host {host}, {first.cause}")
    for victim, each in errors.items():
        if _is_death(each):
            return LostError(f"while the job was starting, {death(victim, each)}")
    return UnavailableError(f"host {host} could not start: {first}")


def _wait_for_file_server(actor: Any, timeout: float, deadline: float) -> None:
    try:
        ray.get(actor.ready.remote(), timeout=max(deadline - time.monotonic(), 0.01))
    except GetTimeoutError:
        raise DeadlineExceededError(
            f"the job did not start within init_timeout ({timeout:g} s): {file_server.WHO} is not "
            "up. If runtime_env has much to install, allow longer."
        ) from None
    except RayError as error:
        raise UnavailableError(f"{file_server.WHO} could not start: {error}") from None
