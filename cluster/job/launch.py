"""Brings up a job's actors on Ray. Whatever goes wrong, everything reserved is freed."""

import logging
import time
import uuid
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from actors import keeper, system, worker
from actors.hosts import as_finished
from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from cluster.eager.threads import Threads
from cluster.job.connection import connect
from cluster.job.output import Relay
from cluster.job.placement import wait_for_bundles
from cluster.job.ray_gang import OwnedGang
from cluster.runtime.paths import Paths

log = logging.getLogger("podslice")
_NOTICE_SECONDS = 20.0
_Worker: Any = ray.remote(concurrency_groups=worker.GROUPS)(worker.WorkerActor)  # type: ignore[call-overload]
_System: Any = ray.remote(concurrency_groups=system.GROUPS)(system.SystemActor)  # type: ignore[call-overload]
_Keeper: Any = ray.remote(keeper.KeeperActor)


def launch(config: JobConfig, paths: Paths, address: str | None) -> tuple[OwnedGang, set[Threads]]:
    """The hosts, and the sizes that their thread pools have."""
    run_id = uuid.uuid4().hex[:12]
    name = f"{config.job_name}-{run_id}"
    with ExitStack() as cleanup:
        cleanup.enter_context(
            connect(address, working_dir=config.folder if config.program else None)
        )
        deadline = time.monotonic() + config.init_timeout
        need = dict(config.host_resources)
        group = placement_group([need] * config.host_count, strategy="SPREAD")
        cleanup.callback(remove_placement_group, group)
        nodes = wait_for_bundles(group, need, config.init_timeout, deadline)

        workers, stems = [], []
        for host, node in enumerate(nodes):
            session = Path(node["ObjectStoreSocketName"]).parent.parent
            stems.append(str(session / "logs" / f"podslice-{run_id}-host-{host}"))
            workers.append(_start_worker(config, group, host, stems[host]))
            cleanup.callback(ray.kill, workers[host])
        driver_node = ray.get_runtime_context().get_node_id()
        node_ids = [node["NodeID"] for node in nodes]
        lender = link = None
        if set(node_ids) != {driver_node}:
            lender = _start_keeper(config, driver_node)
            cleanup.callback(ray.kill, lender)
            link = keeper.RayKeeper(lender, config.hang_timeout)
        # On the driver's node, so that it is lost only when the driver is.
        here = NodeAffinitySchedulingStrategy(driver_node, soft=True)
        options = {"name": name, "namespace": system.NAMESPACE, "scheduling_strategy": here}
        singleton = _System.options(num_cpus=0, **options).remote(
            workers, config.topology.to_bytes(), config.init_timeout
        )
        cleanup.callback(ray.kill, singleton)

        shared_config, peers = ray.put(config), ray.put(workers)
        # One machine may run several of Ray's nodes.
        machines = [(node["NodeManagerHostname"], node["NodeManagerAddress"]) for node in nodes]
        crowd = Counter(machines)
        joining = {
            actor.join.remote(
                name, shared_config, host, paths, peers, crowd[machines[host]], link, driver_node
            ): host
            for host, actor in enumerate(workers)
        }
        threads = _wait_for_workers(joining, config.init_timeout, deadline)
        if lender is not None:
            _wait_for_keeper(lender, config.init_timeout, deadline)
        relay = Relay(workers, stems, node_ids)
        cleanup.callback(relay.close)
        gang = OwnedGang(name, config, node_ids, singleton, workers, relay, cleanup.pop_all())
        return gang, threads


def _runtime_env(config: JobConfig) -> dict[str, Any]:
    runtime_env = dict(config.runtime_env)
    if variables := {**runtime_env.get("env_vars", {}), **config.env}:
        runtime_env["env_vars"] = variables
    return runtime_env


def _start_keeper(config: JobConfig, node: str) -> Any:
    """It holds nothing that outlasts a save, so Ray may replace it whenever it dies."""
    return _Keeper.options(
        num_cpus=0,
        max_concurrency=keeper.THREADS,
        max_restarts=-1,
        enable_task_events=False,  # a record of each chunk would crowd out all others
        runtime_env=_runtime_env(config),
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
    ).remote()


def _wait_for_keeper(actor: Any, timeout: float, deadline: float) -> None:
    try:
        ray.get(actor.ready.remote(), timeout=max(deadline - time.monotonic(), 0.01))
    except GetTimeoutError:
        raise DeadlineExceededError(
            f"the job did not start within init_timeout ({timeout:g} s): {keeper.WHO} is not up. "
            "If runtime_env has much to install, allow longer."
        ) from None
    except RayError as error:
        raise UnavailableError(f"{keeper.WHO} could not start: {error}") from None


def _start_worker(config: JobConfig, group: Any, host: int, output_stem: str) -> Any:
    need = dict(config.host_resources)
    try:
        return _Worker.options(
            num_cpus=need.pop("CPU", 0),
            num_gpus=need.pop("GPU", 0),
            memory=need.pop("memory", None),
            resources=need,
            runtime_env=_runtime_env(config),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, host),
        ).remote(output_stem)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"Ray refuses the job's `resources` or `runtime_env`: {error}"
        ) from None


def _wait_for_workers(joining: dict[Any, int], timeout: float, deadline: float) -> set[Threads]:
    threads = set()
    while True:
        patience = min(_NOTICE_SECONDS, deadline - time.monotonic())
        for host, ready in as_finished(dict(joining), patience):
            del joining[ready]
            try:
                threads.add(ray.get(ready))
            except RayError as error:
                raise UnavailableError(f"host {host} could not start: {error}") from None
        if not joining:
            return threads
        hosts = wording.numbered("host", joining.values())
        if time.monotonic() >= deadline:
            raise DeadlineExceededError(
                f"the job did not start within init_timeout ({timeout:g} s): {hosts} got "
                "resources, but no process yet. If runtime_env has much to install, allow longer."
            )
        log.warning("waiting for the process of %s to start", hosts)
