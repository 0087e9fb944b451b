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
from cluster.core.errors import DeadlineExceededError

log = logging.getLogger("podslice")
_FIRST_NOTICE_SECONDS = 2.0
_NOTICE_SECONDS = 15.0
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


def reserve(config: JobConfig, deadline: float, tell: Callable[[str], None]) -> Reservation:
    """As many hosts as there is room for now; if that is too few, wait for the least allowed."""
    *larger, least = map(config.with_hosts, config.host_counts)
    for option in (*larger, least):
        need = option.host_resources
        room = _room(need, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        if option is not least and room < option.host_count:
            continue
        with ExitStack() as cleanup:
            group = placement_group([need] * option.host_count, strategy="SPREAD")
            cleanup.callback(remove_placement_group, group)
            if option is least or group.wait(_FIRST_NOTICE_SECONDS):
                nodes = wait_for_bundles(group, need, config.init_timeout, deadline, tell)
                return Reservation(option, group, nodes, need, cleanup.pop_all().close)
    raise AssertionError("the last option is waited for")


def _room(need: Mapping[str, float], nodes: Sequence[Mapping[str, float]]) -> int:
    return sum(
        min(int(node.get(name, 0) / amount + _ROUNDING) for name, amount in need.items() if amount)
        for node in nodes
    )


def wait_for_bundles(
    group: PlacementGroup,
    need: Mapping[str, float],
    timeout: float,
    deadline: float,
    tell: Callable[[str], None],
) -> list[dict[str, Any]]:
    """Each host's node, as `ray.nodes` describes it."""
    patience = _FIRST_NOTICE_SECONDS
    while not group.wait(max(min(patience, deadline - time.monotonic()), 0.01)):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        lack = shortage(group.bundle_count, need, nodes, ray.available_resources())
        if time.monotonic() >= deadline:
            raise DeadlineExceededError(
                f"the job did not start within init_timeout ({timeout:g} s): {lack}. "
                "Add nodes, end other jobs, or ask for fewer `hosts` or `resources`."
            )
        tell(f"resources: {lack}")
        log.warning("waiting for resources: %s", lack)
        patience = _NOTICE_SECONDS
    by_id = {node["NodeID"]: node for node in ray.nodes()}
    placed = ray.util.placement_group_table(group)["bundles_to_node_id"]
    return [by_id[placed[host]] for host in range(group.bundle_count)]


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
