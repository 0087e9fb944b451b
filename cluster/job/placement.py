"""Reserves one bundle of resources for each host, and says what is lacking while it waits."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.errors import DeadlineExceededError, FailedPreconditionError
from cluster.job import local_ray, slices
from cluster.job.connection import connect

log = logging.getLogger("podslice")
_FIRST_NOTICE_SECONDS = 2.0
_NOTICE_SECONDS = 15.0
_POLL_SECONDS = 1.0
_ROUNDING = 1e-6


@dataclass(frozen=True, slots=True)
class Reservation:
    """Bundle i is for host i."""

    config: JobConfig  # with the number of hosts that there is room for
    group: PlacementGroup
    nodes: list[dict[str, Any]]  # as `ray.nodes` describes them
    resources: Mapping[str, float]  # of one bundle
    release: Callable[[], None]
    env: Sequence[Mapping[str, str]] = ()  # variables that each host's accelerator needs


class _Wait:
    """Hears what is lacking. It passes that on now and then, and raises once waiting is no use."""

    def __init__(self, config: JobConfig, deadline: float, tell: Callable[[str], None]) -> None:
        self._config, self._deadline, self._tell = config, deadline, tell
        self._next_notice = time.monotonic() + _FIRST_NOTICE_SECONDS
        with connect() as connection:
            self._can_grow = not connection.is_private

    def lacking(self, lack: str, needs_nodes: bool) -> None:
        platform, now = self._config.platform, time.monotonic()
        if platform != "cpu" and needs_nodes and not self._can_grow:
            raise FailedPreconditionError(
                f"platform: {platform} finds {lack}. This Ray is a private one, on this machine "
                "alone. Give the address of a cluster that has the accelerators, or use "
                "platform=cpu for virtual devices."
            )
        if now >= self._deadline:
            smaller = "another `slice`" if platform == "tpu" else "fewer `hosts` or `resources`"
            raise DeadlineExceededError(
                f"the job did not start within init_timeout ({self._config.init_timeout:g} s): "
                f"{lack}. Add nodes, end other jobs, or ask for {smaller}."
            )
        if now >= self._next_notice:
            self._next_notice = now + _NOTICE_SECONDS
            self._tell(f"resources: {lack}")
            log.warning("waiting for resources: %s", lack)


def reserve(config: JobConfig, deadline: float, tell: Callable[[str], None]) -> Reservation:
    """A whole slice on TPUs. Elsewhere, as many hosts as there is room for."""
    wait = _Wait(config, deadline, tell)
    with ExitStack() as cleanup:
        if config.platform == "tpu":
            reserved = slices.reserve_slice(config, cleanup, wait.lacking)
            group, need = reserved.placement_group, reserved.bundle_resources
            assert group is not None
        else:
            config, group = _reserve_hosts(config, cleanup, wait)
            need = config.host_resources
        by_id = {node["NodeID"]: node for node in ray.nodes()}
        placed = ray.util.placement_group_table(group)["bundles_to_node_id"]
        nodes = [by_id[placed[host]] for host in range(group.bundle_count)]
        # On GPUs, Ray itself shows each worker its own devices and no others.
        env = slices.environment(nodes) if config.platform == "tpu" else ()
        return Reservation(config, group, nodes, need, cleanup.pop_all().close, env)


def _reserve_hosts(
    config: JobConfig, cleanup: ExitStack, wait: _Wait
) -> tuple[JobConfig, PlacementGroup]:
    """As many hosts as there is room for now; if that is too few, wait for the least allowed."""
    *larger, least = config.host_counts
    # What the last attempt held may not show as free yet, so the first try goes by the totals.
    nodes = _totals()
    for count in larger:
        option = config.with_hosts(count)
        if _room(option.host_resources, nodes) >= count:
            with ExitStack() as held:
                group = _ask(option.host_resources, count, held)
                if group.wait(_FIRST_NOTICE_SECONDS):
                    cleanup.enter_context(held.pop_all())
                    return option, group
            nodes = list(local_ray.free_resources().values())
    option = config.with_hosts(least)
    need = option.host_resources
    group = _ask(need, least, cleanup)
    while not group.wait(_POLL_SECONDS):
        nodes = _totals()
        wait.lacking(
            shortage(least, need, nodes, ray.available_resources()), _room(need, nodes) < least
        )
    return option, group


def _ask(need: dict[str, float], hosts: int, held: ExitStack) -> PlacementGroup:
    group: PlacementGroup = placement_group([need] * hosts, strategy="SPREAD")
    held.callback(remove_placement_group, group)
    return group


def _totals() -> list[Mapping[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _room(need: Mapping[str, float], nodes: Sequence[Mapping[str, float]]) -> int:
    return sum(
        min(int(node.get(name, 0) / amount + _ROUNDING) for name, amount in need.items() if amount)
        for node in nodes
    )


def shortage(
    hosts: int,
    need: Mapping[str, float],
    nodes: list[Mapping[str, float]],
    free: Mapping[str, float],
) -> str:
    """Ray places all bundles or none, so the missing hosts are those past the ones that fit."""

    def fit(have: Mapping[str, float], name: str) -> int:
        return int(have.get(name, 0) / need[name] + _ROUNDING)

    lacks = []
    names = [name for name, amount in need.items() if amount > 0]
    for name in names:
        room = min(sum(fit(node, name) for node in nodes), fit(free, name))
        if room < hosts:
            total = sum(node.get(name, 0) for node in nodes)
            lacks.append(
                f"no {name} for {wording.numbered('host', range(room, hosts))} (each host needs "
                f"{need[name]:g} on one node; the cluster has {total:g}, "
                f"{free.get(name, 0):g} free)"
            )
    if lacks:
        return "; ".join(lacks)
    room = _room(need, nodes)
    missing = wording.numbered("host", range(room if room < hosts else 0, hosts))
    wanted = " and ".join(f"{need[name]:g} {name}" for name in names)
    return f"no node has {wanted} free for {missing}"
