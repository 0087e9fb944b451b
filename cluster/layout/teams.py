"""Who combines what when partial results are reduced over mesh axes."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from cluster.layout.hosts import Hosts
from cluster.layout.layout import Block, Layout

# A block of the partial result, and the coordinates on the reduced axes of the device that made it.
Term: TypeAlias = tuple[Block, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Team:
    """Makes one block of the result. Each term has one provider, and all add in one order."""

    block: Block
    providers: dict[int, list[Term]]
    consumers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Teams:
    mine: list[Team]
    is_local: bool  # every host holds all the terms of its blocks
    most_consumers: int


def term_of(layout: Layout, axes: tuple[str, ...], device: int) -> Term:
    return layout.block_of(device), tuple(layout.mesh.coordinate(device, axis) for axis in axes)


@lru_cache(maxsize=4096)
def plan_teams(
    partial: Layout, axes: tuple[str, ...], result: Layout, hosts: Hosts, host: int
) -> Teams:
    """`result` may split dimensions that `partial` does not, which makes it a reduce-scatter."""
    holders: dict[Block, dict[Term, list[int]]] = {}
    consumers: dict[Block, tuple[Block, dict[int, None]]] = {}
    for device in range(partial.mesh.size):
        term, owner = term_of(partial, axes, device), hosts.host_of(device)
        holders.setdefault(term[0], {}).setdefault(term, []).append(owner)
        consumers.setdefault(result.block_of(device), (term[0], {}))[1][owner] = None

    is_local = all(
        wanting.keys() <= set(owners)
        for source, wanting in consumers.values()
        for owners in holders[source].values()
    )
    mine = []
    for block, (source, wanting) in consumers.items():
        providers: dict[int, list[Term]] = {}
        for term, owners in sorted(holders[source].items()):
            nearest = next((owner for owner in owners if owner in wanting), owners[0])
            providers.setdefault(host if is_local else nearest, []).append(term)
        if host in wanting or (host in providers and not is_local):
            mine.append(Team(block, providers, (host,) if is_local else tuple(wanting)))
    return Teams(mine, is_local, max(len(wanting) for _, wanting in consumers.values()))
