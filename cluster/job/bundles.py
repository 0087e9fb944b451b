"""Ray's placement groups, with one bundle of resources for each host, and the room for them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cluster.config import JobConfig
from cluster.core import wording
from cluster.job import nodes

NODE_LABEL = "ray.io/node-id"
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Bundle:
    """The place of one host."""

    group: PlacementGroup
    index: int
    node: nodes.RayNode
    resources: Mapping[str, float]
    env: Mapping[str, str]  # variables that its accelerator needs

    @property
    def node_id(self) -> str:
        return str(self.node["NodeID"])


class Allocation(NamedTuple):
    """Bundles that Ray gives, and takes back, together."""

    bundles: list[Bundle]
    release: Callable[[], None]

    @property
    def node_ids(self) -> list[str]:
        return [bundle.node_id for bundle in self.bundles]

    @property
    def is_in_place(self) -> bool:
        """Ray moves the bundles of a dead node by itself."""
        return self.node_ids == _placed(self.bundles[0].group)


def request(
    config: JobConfig, hosts: int, avoided: Collection[str], held: ExitStack
) -> PlacementGroup:
    """Asks for bundles on any nodes but the `avoided`. `held` withdraws the request.

    GPUs of one node have the fastest links between them. Other hosts gain from a node each.
    """
    selector = {NODE_LABEL: f"!in({','.join(avoided)})"}
    group: PlacementGroup = placement_group(
        [config.host_resources] * hosts,
        strategy="PACK" if config.platform == "gpu" else "SPREAD",
        bundle_label_selector=[selector] * hosts if avoided else None,
    )
    held.callback(remove_placement_group, group)
    return group


def request_on(config: JobConfig, node_ids: Sequence[str], held: ExitStack) -> PlacementGroup:
    """`request`, for a bundle on each of these nodes."""
    group: PlacementGroup = placement_group(
        [config.host_resources] * len(node_ids),
        strategy="SPREAD",
        bundle_label_selector=[{NODE_LABEL: node} for node in node_ids],
    )
    held.callback(remove_placement_group, group)
    return group


def allocate(
    group: PlacementGroup,
    resources: Mapping[str, float],
    held: ExitStack,
    environment: Callable[[Sequence[nodes.RayNode]], Sequence[Mapping[str, str]]] | None = None,
) -> list[Allocation]:
    """A granted group, which takes over `held`; or nothing, if one of its nodes has died since."""
    known = nodes.by_id()
    if not (places := [known[node] for node in _placed(group)]):
        return []
    env = environment(places) if environment else [{}] * len(places)
    bundles = [Bundle(group, at, node, resources, env[at]) for at, node in enumerate(places)]
    return [Allocation(bundles, held.pop_all().close)]


def _placed(group: PlacementGroup) -> list[str]:
    """Each bundle's node, or nothing unless all have one."""
    table = ray.util.placement_group_table(group)
    count = group.bundle_count if table["state"] == "CREATED" else 0
    return [table["bundles_to_node_id"][index] for index in range(count)]


def totals(shunned: Collection[str]) -> dict[str, Mapping[str, float]]:
    """The resources of each living node, free or not."""
    living = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in shunned)
    return {node["NodeID"]: node["Resources"] for node in living}


def room_for(need: Mapping[str, float], totals: Iterable[Mapping[str, float]]) -> int:
    """How many hosts fit on these nodes."""
    return sum(
        min(int(node.get(name, 0) / amount + _ROUNDING) for name, amount in need.items() if amount)
        for node in totals
    )


def shortage(
    hosts: int,
    need: Mapping[str, float],
    totals: list[Mapping[str, float]],
    free: Mapping[str, float],
) -> str:
    """Ray places all bundles or none, so the missing hosts are those past the ones that fit."""

    def fit(have: Mapping[str, float], name: str) -> int:
        return int(have.get(name, 0) / need[name] + _ROUNDING)

    lacks = []
    names = [name for name, amount in need.items() if amount > 0]
    for name in names:
        room = min(sum(fit(node, name) for node in totals), fit(free, name))
        if room < hosts:
            total = sum(node.get(name, 0) for node in totals)
            lacks.append(
                f"no {name} for {wording.numbered('host', range(room, hosts))} (each host needs "
                f"{need[name]:g} on one node; the cluster has {total:g}, "
                f"{free.get(name, 0):g} free)"
            )
    if lacks:
        return "; ".join(lacks)
    room = room_for(need, totals)
    missing = wording.numbered("host", range(room if room < hosts else 0, hosts))
    wanted = " and ".join(f"{need[name]:g} {name}" for name in names)
    return f"no node has {wanted} free for {missing}"
