"""Who combines what when partial results are reduced over mesh axes."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from cluster.core.routes import FAN
from cluster.layout.hosts import Hosts
from cluster.layout.layout import Block, Layout

# A block of the partial result, and the coordinates on the reduced axes of the device that made it.
Term: TypeAlias = tuple[Block, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Team:
    """Makes one block of the result. Each term has one provider, and all add in one order."""

    block: Block
    terms: list[Term]  # those that this host provides
    providers: tuple[int, ...]  # empty unless this host is a consumer
    consumers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Teams:
    """One host's plan for a reduction."""

    mine: list[Team]
    is_local: bool  # every host holds all the terms of its blocks
    most_consumers: int
    in_stages: bool  # the hosts are too many to write to each other, or lie in several slices


def term_of(layout: Layout, axes: tuple[str, ...], device: int) -> Term:
    return layout.block_of(device), tuple(layout.mesh.coordinate(device, axis) for axis in axes)


@lru_cache(maxsize=4096)
def plan_teams(
    partial: Layout, axes: tuple[str, ...], result: Layout, hosts: Hosts, host: int
) -> Teams:
    """`result` may split dimensions that `partial` does not, which makes it a reduce-scatter."""
    holders: dict[Block, dict[Term, dict[int, None]]] = {}
    consumers: dict[Block, tuple[Block, dict[int, None]]] = {}
    for device in range(partial.mesh.size):
        term, owner = term_of(partial, axes, device), hosts.host_of(device)
        holders.setdefault(term[0], {}).setdefault(term, {})[owner] = None
        consumers.setdefault(result.block_of(device), (term[0], {}))[1][owner] = None

    is_local = all(
        wanting.keys() <= owners.keys()
        for source, wanting in consumers.values()
        for owners in holders[source].values()
    )
    held = sorted({term_of(partial, axes, device) for device in hosts.devices(host)})
    mine = []
    for block, (source, wanting) in consumers.items():
        owners, terms = holders[source], [term for term in held if term[0] == source]
        if is_local:
            if host in wanting:
                mine.append(Team(block, terms, (host,), (host,)))
            continue
        terms = [term for term in terms if _provider(owners[term], wanting) == host]
        if host in wanting:
            providers = dict.fromkeys(_provider(owners[term], wanting) for term in sorted(owners))
            mine.append(Team(block, terms, tuple(providers), tuple(wanting)))
        elif terms:
            mine.append(Team(block, terms, (), tuple(wanting)))
    widest = max(len(set().union(*owners.values())) for owners in holders.values())
    most_consumers = max(len(wanting) for _, wanting in consumers.values())
    crosses_slices = 1 < hosts.slices < hosts.count and next(iter(partial.mesh.axes)) in axes
    return Teams(mine, is_local, most_consumers, widest > FAN or crosses_slices)


def _provider(owners: dict[int, None], consumers: dict[int, None]) -> int:
    """The lowest host that holds a term and needs the result, or else that holds it."""
    return min(owners.keys() & consumers.keys(), default=next(iter(owners)))
