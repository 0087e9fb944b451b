"""Moves and combines blocks: inside a host first, then inside a slice, then between slices."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from cluster.comm.communicator import Communicator
from cluster.comm.router import Chunk, Combine, Router
from cluster.core import boxes, dtypes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.layout import Block, Layout, Sharding
from cluster.layout.hosts import Hosts
from cluster.layout.moves import Cuts, Move, cuts_of, even_ranges, plan_moves
from cluster.layout.teams import Team, Teams, Term, plan_teams
from cluster.spmd.shards import Shards

COMBINERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "all": np.logical_and,
    "any": np.logical_or,
}
# A block this small is mostly message header, so sending it whole to all costs no more bytes than
# splitting it, and saves a round.
_TINY_BYTES = 256
_LEAST_CHUNK_BYTES = 4096  # among many hosts, a small block has few chunks


class Collectives:
    """Each method is collective, unless every host already holds all that it needs."""

    def __init__(self, hosts: Hosts, host: int, link: Communicator) -> None:
        self.hosts, self.host, self.link = hosts, host, link
        self.router = Router(hosts.count, host, link, hosts.slices)

    def relayout(self, shards: Shards, layout: Layout, name: str = "") -> Shards:
        """An all-gather, an all-to-all or a local cut, as the two layouts demand."""
        if layout.sharding == shards.layout.sharding:
            return shards
        name = name or ("relayout" if any(layout.sharding) else "gather")
        blocks = self.fetch(shards, cuts_of(layout, shards.shape), name)
        return Shards(layout, shards.shape, shards.dtype, blocks)

    def fetch(
        self, shards: Shards, new: Cuts, name: str, old: Cuts | None = None
    ) -> dict[Block, Array]:
        """For each of this host's blocks of `new`, the box of `shards` that it asks for."""
        held = old or cuts_of(shards.layout, shards.shape)
        plan = plan_moves(held, new, self.hosts, self.host)

        views: dict[tuple[Block, Box], Array] = {}  # one object, so that it is passed on once

        def cut(move: Move) -> Array:
            view = shards.blocks[move.source][boxes.index(move.box, held.box(move.source))]
            return views.setdefault((move.source, move.box), view)

        blocks: dict[Block, Array] = {}
        parts = []
        for move in plan.local:
            part = cut(move)
            # A small view would keep a large block alive, so only a whole block is shared.
            if move.box == plan.targets[move.target] == held.box(move.source):
                blocks[move.target] = part
            else:
                parts.append((move, part))
        if not plan.is_local:
            goal = f" to {new.layout.sharding}" if any(new.layout.sharding) else ""
            if new != cuts_of(new.layout, shards.shape):  # hosts must ask for the same window
                goal += f", part {hash(new.ranges) & 0xFFFFFF:06x}"
            sends = {peer: [cut(move) for move in moves] for peer, moves in plan.sends.items()}
            signature = f"{name}({shards}{goal})"
            swap = self.router.swap if plan.is_dense else self.link.exchange
            for peer, arrays in swap(signature, sends, plan.receives).items():
                parts += zip(plan.receives[peer], arrays, strict=True)
        for block, box in plan.targets.items():
            if block not in blocks:
                blocks[block] = np.empty(boxes.shape_of(box), shards.dtype)
        for move, part in parts:
            blocks[move.target][boxes.index(move.box, plan.targets[move.target])] = part
        return blocks

    def reduce(
        self,
        terms: Mapping[Term, Array],
        shape: Shape,
        partial: Layout,
        axes: tuple[str, ...],
        result: Layout,
        how: str,
        name: str,
        half: np.dtype[Any] | None = None,
    ) -> dict[Block, Array]:
        """An all-reduce over `axes`; a reduce-scatter where `result` splits more than `partial`.

        Each consumer of a block combines one chunk of it and hands that round, so a host sends
        about twice the block at most, however many hosts there are. No term is written to.
        `half` is the dtype that the terms were widened from.
        """
        plan, shapes, windows, largest = _plan_reduce(
            partial, axes, result, shape, self.hosts, self.host
        )
        combine, dtype = _combiner(how), next(iter(terms.values())).dtype
        sums = {}
        for team in plan.mine:
            if own := [terms[term][windows[team.block]] for term in team.terms]:
                sums[team.block] = combine(own) if plan.is_local or len(own) > 1 else own[0]
        if plan.is_local:
            return sums

        told = dtype if half is None else half
        signature = _signature(name, how, told, shape, axes, partial.sharding, result.sharding)
        flat = {block: array.reshape(-1) for block, array in sums.items()}
        if plan.in_stages:
            sizes = {block: math.prod(each) for block, each in shapes.items()}
            flat = self._reduce_in_stages(signature, plan, flat, sizes, dtype.itemsize, combine)
        else:
            in_chunks = plan.most_consumers > 2 and largest * dtype.itemsize > _TINY_BYTES
            flat = self._reduce_directly(signature, plan, flat, in_chunks, combine)
        return {block: array.reshape(shapes[block]) for block, array in flat.items()}

    def _reduce_directly(
        self,
        signature: str,
        plan: Teams,
        sums: Mapping[Block, Array],
        in_chunks: bool,
        combine: Combine,
    ) -> dict[Block, Array]:
        wanted = [team for team in plan.mine if team.providers]
        offers = [_deal(sums[team.block], team, in_chunks) for team in plan.mine if team.terms]
        totals = list(map(combine, self._swap(signature, offers, [t.providers for t in wanted])))
        if in_chunks:
            everyone = [team.consumers for team in wanted]
            offers = [dict.fromkeys(*each) for each in zip(everyone, totals, strict=True)]
            totals = list(map(np.concatenate, self._swap(signature, offers, everyone)))
        return {team.block: total for team, total in zip(wanted, totals, strict=True)}

    def _reduce_in_stages(
        self,
        signature: str,
        plan: Teams,
        sums: Mapping[Block, Array],
        sizes: Mapping[Block, int],
        itemsize: int,
        combine: Combine,
    ) -> dict[Block, Array]:
        terms: dict[Chunk, Array] = {}
        wanted: dict[Block, list[Chunk]] = {}
        for team in plan.mine:
            block, size = team.block, sizes[team.block]
            most = max(1, size * itemsize // _LEAST_CHUNK_BYTES)
            chunks = [(peer, block) for peer in team.consumers[:: -(-len(team.consumers) // most)]]
            if team.terms:
                for chunk, span in zip(chunks, even_ranges(size, len(chunks)), strict=True):
                    terms[chunk] = sums[block][slice(*span)]
            if team.providers:
                wanted[block] = chunks
        asked = [chunk for chunks in wanted.values() for chunk in chunks]
        totals = self.router.combine(signature, terms, asked, combine, plan.most_consumers > 1)
        return {
            block: np.concatenate([totals[chunk] for chunk in chunks])
            for block, chunks in wanted.items()
        }

    def _swap(
        self,
        signature: str,
        offers: Iterable[Mapping[int, Array]],
        senders: Sequence[Sequence[int]],
    ) -> list[list[Array]]:
        """One message to each peer, whatever the number of blocks, which all list in one order."""
        sends: dict[int, list[Array]] = {}
        for by_host in offers:
            for peer, array in by_host.items():
                sends.setdefault(peer, []).append(array)
        heard = self.router.round(signature, sends, {peer for peers in senders for peer in peers})
        queues = {peer: iter(arrays) for peer, arrays in heard.items()}
        return [[next(queues[peer]) for peer in peers] for peers in senders]


@lru_cache(maxsize=4096)
def _plan_reduce(
    partial: Layout, axes: tuple[str, ...], result: Layout, shape: Shape, hosts: Hosts, host: int
) -> tuple[Teams, dict[Block, Shape], dict[Block, Any], int]:
    """The teams; each block's shape, and its place in a term; and the size of the largest."""
    plan, shapes, windows = plan_teams(partial, axes, result, hosts, host), {}, {}
    for team in plan.mine:
        box = result.box(shape, team.block)
        shapes[team.block] = boxes.shape_of(box)
        if team.terms:
            windows[team.block] = boxes.index(box, partial.box(shape, team.terms[0][0]))
    return plan, shapes, windows, math.prod(result.local_shape(shape))


@lru_cache(maxsize=4096)
def _signature(
    name: str,
    how: str,
    dtype: Any,
    shape: Shape,
    axes: tuple[str, ...],
    partial: Sharding,
    result: Sharding,
) -> str:
    """Messages hold bare arrays, so all that decides their meaning must be here."""
    source = f" sharded {partial}" if any(partial) else ""
    goal = f" to {result}" if result != partial else ""
    terms = f"{dtypes.name_of(dtype)}{list(shape)}{source}"
    return f"{name}({how}, {terms} over {', '.join(axes)}{goal})"


def _deal(flat: Array, team: Team, in_chunks: bool) -> dict[int, Array]:
    if not in_chunks:
        return dict.fromkeys(team.consumers, flat)
    chunks = even_ranges(flat.size, len(team.consumers))
    return {peer: flat[slice(*chunk)] for peer, chunk in zip(team.consumers, chunks, strict=True)}


@cache
def _combiner(how: str) -> Combine:
    @np.errstate(all="ignore")
    def combine(arrays: Sequence[Array]) -> Array:
        """A new array, even for one."""
        first, *others = arrays
        if not others:
            return np.array(first, order="C")
        total = np.empty(first.shape, first.dtype)
        for i, other in enumerate(others):
            COMBINERS[how](total if i else first, other, out=total)
        return total

    return combine
