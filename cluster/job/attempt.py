"""An attempt: one set of a job's actors. Whatever goes wrong, all that it reserved is freed."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from actors import file_server, system, transport, worker
from actors.hosts import DEATHS, RayHosts, as_finished, death
from cluster.backends.jax_system import Hardware
from cluster.checkpoint.commit.fence import CommitFence
from cluster.checkpoint.directory.lease import Holder
from cluster.checkpoint.distributed.committer import Committer
from cluster.comm.failure import LostError
from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.errors import DeadlineExceededError, Error, InvalidArgumentError, UnavailableError
from cluster.core.topology import Topology
from cluster.job.announce import announce
from cluster.job.local_ray import draining_nodes
from cluster.job.monitor import Member, Monitor
from cluster.job.output import Relay
from cluster.job.placement import Reservation, reserve
from cluster.job.telemetry import Telemetry
from cluster.record import events
from cluster.runtime.host_config import HostConfig
from cluster.runtime.paths import Paths

log = logging.getLogger("podslice")
_NOTICE_SECONDS = 20.0
_VERDICT_SECONDS = 60.0
_SETTLE_SECONDS = 5.0
_PEERS_SECONDS = 2.0  # for the other hosts to fail in the same way
_Worker: Any = ray.remote(concurrency_groups=worker.GROUPS)(worker.WorkerActor)  # type: ignore[call-overload]
_System: Any = ray.remote(concurrency_groups=system.GROUPS)(system.SystemActor)  # type: ignore[call-overload]
_FileServer: Any = ray.remote(file_server.FileServerActor)


def logs_folder(node: Mapping[str, Any] | None = None) -> Path:
    """Ray's, on that node or on the driver's. It goes with the Ray."""
    if node is None:
        here = ray.get_runtime_context().get_node_id()
        node = next(each for each in ray.nodes() if each["NodeID"] == here)
    return Path(node["ObjectStoreSocketName"]).parent.parent / "logs"


class NodeLostError(LostError):
    """A node died while an attempt was starting."""


class Attempt:
    """`config` has this attempt's number of hosts, and `nodes` each host's node."""

    def __init__(
        self,
        config: JobConfig,
        paths: Paths,
        holder: Holder,
        number: int,
        telemetry: Telemetry,
        status_file: str,
        deadline: float,
    ) -> None:
        self.has_losses = False  # whether a process is known to be dead or frozen
        self.nodes: list[str] = []
        self._telemetry, self._publish = telemetry, telemetry.events.publish
        self._status_file, self._deadline, self._timeout = (
            status_file,
            deadline,
            config.init_timeout,
        )
        self._driver_node = ray.get_runtime_context().get_node_id()
        self._asked, self._holder, self._name = config, holder, holder.id
        self._stem = f"podslice-{self._name}-{number}-{uuid.uuid4().hex[:4]}"
        with ExitStack() as self._cleanup:
            try:
                self._start(config, paths)
            except UnavailableError as error:
                if self.wait_for_verdict_on_nodes():
                    raise NodeLostError(str(error)) from None
                raise
            kept = self._cleanup.pop_all()
        self._cleanup = kept

    @cached_property
    def system(self) -> Any:
        """On the driver's node, so that it is lost only when the driver is."""
        here = NodeAffinitySchedulingStrategy(self._driver_node, soft=False)
        options = {"name": self._name, "namespace": system.NAMESPACE, "scheduling_strategy": here}
        with _refusals_explained():  # its commits need the workers' credentials and packages
            made = _System.options(num_cpus=0, runtime_env=_runtime_env(self._asked), **options)
            return self._own(made.remote(self._status_file))

    def _tell_of_lack(self, lack: str) -> None:
        self._publish(events.Waiting(lack))
        self.system  # noqa: B018  (`podslice status` asks it)

    def _start(self, config: JobConfig, paths: Paths) -> None:
        fence = CommitFence(str(logs_folder() / f"{self._stem}.fence"), config.hang_timeout)
        self._cleanup.callback(fence.close)
        reserved = reserve(config, self._deadline, self._tell_of_lack)
        self._cleanup.callback(reserved.release)
        self._publish(events.Reserved())
        self.config = config = reserved.config
        self.nodes = [node["NodeID"] for node in reserved.nodes]

        names = [transport.Addresses.name(self._stem, i) for i in range(len(self.nodes))]
        stems = [
            str(logs_folder(at) / name) for at, name in zip(reserved.nodes, names, strict=True)
        ]
        workers = [
            self._own(_start_worker(reserved, i, names[i], stems[i])) for i in range(len(names))
        ]
        # Ray starts few processes at a time, and the workers have more to import.
        self.system  # noqa: B018
        server = link = None
        if set(self.nodes) != {self._driver_node}:
            server = self._own(_start_file_server(config, self._driver_node))
            link = file_server.RayFileServer(server, config.hang_timeout)
        pids = self._wait("the process", [actor.pid.remote() for actor in workers])
        staging = str(logs_folder() / f"{self._stem}.files")
        output_plan, collector = self._telemetry.plan_outputs(staging, server is None)
        self._cleanup.callback(collector.close)
        self.relay = Relay(workers, stems, self.nodes, self._publish, collector)
        self._cleanup.callback(self.relay.close)
        own = HostConfig.of(config)
        order = self._order_hosts(workers, reserved, own.hardware)
        self.relay.rename({bundle: host for host, bundle in enumerate(order)})
        workers, nodes = [workers[i] for i in order], [reserved.nodes[i] for i in order]
        self.hosts, self.nodes = RayHosts(workers), [node["NodeID"] for node in nodes]

        # One machine may run several of Ray's nodes.
        machines = [(node["NodeManagerHostname"], node["NodeManagerAddress"]) for node in nodes]
        crowd, addresses = Counter(machines), transport.Addresses(self._stem, order)
        shared = (self._name, ray.put(own), paths, addresses, output_plan)
        site = transport.DriversNode(self.system, link)
        joining = [
            actor.join.remote(*shared, site, host, crowd[machines[host]])
            for host, actor in enumerate(workers)
        ]
        threads = self._wait("the context", joining)
        if server is not None:
            _wait_for_file_server(server, self._timeout, self._deadline)
        memory = str(logs_folder() / f"{self._name}.podslice-contact")
        saves = partial(Committer, self._holder, fence.path, memory)
        topology, system_pid = self._initialize(workers, saves)
        members = [Member(workers[i], self.nodes[i], pids[order[i]]) for i in range(len(order))]
        coordinator = Member(self.system, self._driver_node, system_pid)
        self.monitor = Monitor(members, coordinator, config, self._publish)
        self._cleanup.callback(self.monitor.close)
        self.relay.bypass(self.monitor.silent)
        platform = "virtual" if config.platform == "cpu" else config.platform
        hosts = [
            events.HostInfo(host, each.pid, each.node, nodes[host]["NodeManagerAddress"], platform)
            for host, each in enumerate(members)
        ]
        self._publish(events.AttemptReady(hosts))
        announce(config, topology, set(threads))

    def _order_hosts(
        self, workers: list[Any], reserved: Reservation, wanted: Hardware
    ) -> Sequence[int]:
        """Each host's bundle. Under JAX the hosts count as its processes do."""
        if self.config.backend != "jax":
            return range(len(workers))
        address = reserved.nodes[0]["NodeManagerAddress"]
        [coordinator] = self._wait("JAX's port", [workers[0].choose_coordinator.remote(address)])
        starting = [
            actor.start_jax.remote(
                wanted, i, coordinator, self._timeout, self.config.heartbeat_timeout
            )
            for i, actor in enumerate(workers)
        ]
        processes = self._wait("JAX", starting)
        return sorted(range(len(workers)), key=processes.__getitem__)

    def _initialize(
        self, workers: list[Any], saves: Callable[[], Committer]
    ) -> tuple[Topology, int]:
        """The topology, and the system actor's process."""
        planned = self.config.topology.to_bytes()
        try:
            patience = max(self._deadline - time.monotonic(), 1)
            attaching = self.system.attach.remote(workers, planned, self._timeout, [ray.put(saves)])
            _, pid = ray.get([attaching, self.system.pid.remote()], timeout=patience)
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
        """Wait for the saves under way, give up the directory's lease, and retire."""
        with self._cleanup:
            self.wait_for_saves("shut_down")
            with suppress(RayError):
                ray.get(self.system.commit.remote("close"), timeout=_SETTLE_SECONDS)

    def wait_for_saves(self, method: str = "settle") -> None:
        """After a few seconds, only while one is being written: a stuck host joins no save."""
        if self.has_losses:
            self.release_hosts()
        workers, silent = self.hosts.workers, self.monitor.silent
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
        """End every actor. Once this returns, the attempt commits nothing more."""
        self._cleanup.close()

    def wait_for_verdict_on_nodes(self) -> bool:
        """Until each of its nodes has answered, or Ray knows it dead. Whether any is."""
        roll_call = {
            _answer_roll_call.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            ).remote(): number
            for number, node in enumerate(set(self.nodes) - {self._driver_node, *draining_nodes()})
        }
        self._publish(events.Waiting("Ray to tell which nodes are alive"))
        for _ in as_finished(roll_call, _VERDICT_SECONDS):
            pass
        return not {node["NodeID"] for node in ray.nodes() if node["Alive"]}.issuperset(self.nodes)


@ray.remote(num_cpus=0, max_retries=-1)  # it is tried again until the node is known to be dead
def _answer_roll_call() -> None:
    pass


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


def _runtime_env(config: JobConfig) -> dict[str, Any]:
    runtime_env = dict(config.runtime_env)
    if variables := {**runtime_env.get("env_vars", {}), **config.env}:
        runtime_env["env_vars"] = variables
    return runtime_env


def _start_file_server(config: JobConfig, node: str) -> Any:
    """It holds nothing that outlasts a save, so Ray may replace it whenever it dies."""
    return _FileServer.options(
        num_cpus=0,
        max_concurrency=file_server.THREADS,
        max_restarts=-1,
        enable_task_events=False,  # a record of each chunk would crowd out all others
        runtime_env=_runtime_env(config),
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
    ).remote()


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


def _start_worker(reserved: Reservation, host: int, name: str, output_stem: str) -> Any:
    need, runtime_env = dict(reserved.resources), _runtime_env(reserved.config)
    if reserved.env:
        runtime_env["env_vars"] = {**reserved.env[host], **runtime_env.get("env_vars", {})}
    with _refusals_explained():
        return _Worker.options(
            name=name,
            namespace=transport.NAMESPACE,
            num_cpus=need.pop("CPU", 0),
            num_gpus=need.pop("GPU", 0),
            memory=need.pop("memory", None),
            resources=need,
            runtime_env=runtime_env,
            scheduling_strategy=PlacementGroupSchedulingStrategy(reserved.group, host),
        ).remote(output_stem)


@contextmanager
def _refusals_explained() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"Ray refuses the job's `resources` or `runtime_env`: {error}"
        ) from None
