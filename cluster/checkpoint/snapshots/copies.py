"""Where a snapshot's second copies go, and whether the nodes have room. A plan is data."""

from collections import Counter
from collections.abc import Mapping, Sequence

from cluster.core.errors import ResourceExhaustedError

_USABLE = 0.8  # past this, Ray's object store spills to disk


def partners(nodes: Sequence[str], slices: Mapping[str, str]) -> list[int] | None:
    """For each host on `nodes`, one on another node, and in another slice if that can be.

    None if they all share a node.
    """
    hosts: dict[str, list[int]] = {}
    for host, node in enumerate(nodes):
        hosts.setdefault(node, []).append(host)
    if len(hosts) == 1:
        return None
    ring = sorted(hosts, key=lambda node: slices.get(node, ""))
    sizes = Counter(slices.get(node, "") for node in ring)
    stride = min(max(sizes.values()), len(ring) // 2) if len(sizes) > 1 else 1
    found = [0] * len(nodes)
    for place, node in enumerate(ring):
        others = hosts[ring[(place + stride) % len(ring)]]
        for turn, host in enumerate(hosts[node]):
            found[host] = others[turn % len(others)]
    return found


def check_room(
    sizes: Sequence[int],
    nodes: Sequence[str],
    second_nodes: Sequence[str],
    stores: Mapping[str, float],
) -> None:
    """A node holds two of each of its hosts' shares. Of a partner's, a third is in transit."""
    needs = Counter[str]()
    for size, node in zip(sizes, nodes, strict=True):
        needs[node] += 2 * size
    for size, node in zip(sizes, second_nodes, strict=False):
        needs[node] += 3 * size
    for node, need in needs.items():
        if need > _USABLE * stores[node]:
            raise ResourceExhaustedError(
                f"snapshots of this state ({_mib(sum(sizes))}) need {_mib(need)} of Ray's object "
                f"store on the node {node[:8]}, which has {_mib(stores[node])} and can use "
                f"{_USABLE:.0%} of that: start the nodes with `--object-store-memory "
                f"{int(need / _USABLE) + 1}` or more, use more nodes, or only save"
            )


def _mib(size: float) -> str:
    return f"{size / (1 << 20):,.0f} MiB"
