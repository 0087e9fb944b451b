"""Moves and combines blocks: inside a host first, then straight between hosts."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from cluster.core import boxes, dtypes
from cluster.core.dtypes import Array, Shape
from cluster.layout import Block, Layout
from cluster.layout.hosts import Hosts
from cluster.layout.moves import Cuts, Move, even_ranges, plan_moves
from cluster.layout.teams import Team, Term, plan_teams
from cluster.spmd.communicator import Communicator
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
cuts_of = lru_cache(maxsize=4096)(Cuts.of)


@dataclass(frozen=True, slots=True)
class Collectives:
    """Each method is collective, unless every host already holds all that it needs."""

    hosts: Hosts
    host: int
    link: Communicator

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

        def cut(move: Move) -> Array:
            return shards.blocks[move.source][boxes.index(move.box, held.box(move.source))]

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
            for peer, arrays in self.link.exchange(signature, sends, plan.receives).items():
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
    ) -> dict[Block, Array]:
        """An all-reduce over `axes`; a reduce-scatter where `result` splits more than `partial`.

        Each consumer of a block combines one chunk of it and hands that round, so a host sends
        less than twice the block, however many hosts there are.
        """
        plan = plan_teams(partial, axes, result, self.hosts, self.host)
        combine, dtype = _combiner(COMBINERS[how]), next(iter(terms.values())).dtype
        sums = {}
        for team in plan.mine:
            if mine := team.providers.get(self.host):
                at = boxes.index(result.box(shape, team.block), partial.box(shape, mine[0][0]))
                sums[team.block] = combine(terms[term][at] for term in mine)
        if plan.is_local:
            return sums

        signature = f"{name}({how}, {dtypes.name_of(dtype)}{list(shape)} over {', '.join(axes)})"
        size = math.prod(result.local_shape(shape)) * dtype.itemsize
        in_chunks = plan.most_consumers > 2 and size > _TINY_BYTES
        wanted = [team for team in plan.mine if self.host in team.consumers]
        offers = {
            team.block: _deal(sums[team.block].reshape(-1), team, in_chunks)
            for team in plan.mine
            if team.block in sums
        }
        heard = self._swap(signature, offers, {team.block: team.providers for team in wanted})
        flat = {block: combine(parts) for block, parts in heard.items()}
        if in_chunks:
            offers = {
                team.block: dict.fromkeys(team.consumers, flat[team.block]) for team in wanted
            }
            heard = self._swap(signature, offers, {team.block: team.consumers for team in wanted})
            flat = {block: np.concatenate(parts) for block, parts in heard.items()}
        return {
            block: array.reshape(boxes.shape_of(result.box(shape, block)))
            for block, array in flat.items()
        }

    def _swap(
        self,
        signature: str,
        offers: Mapping[Block, Mapping[int, Array]],
        senders: Mapping[Block, Iterable[int]],
    ) -> dict[Block, list[Array]]:
        """One message to each peer, whatever the number of blocks. Answers in senders' order."""
        sends: dict[int, dict[Block, Array]] = {}
        for block, by_host in offers.items():
            for peer, array in by_host.items():
                sends.setdefault(peer, {})[block] = array
        own = sends.pop(self.host, {})
        sources = {peer for peers in senders.values() for peer in peers} - {self.host}
        heard = self.link.exchange(signature, sends, sources) | {self.host: own}
        return {block: [heard[peer][block] for peer in peers] for block, peers in senders.items()}


def _deal(flat: Array, team: Team, in_chunks: bool) -> dict[int, Array]:
    if not in_chunks:
        return dict.fromkeys(team.consumers, flat)
    chunks = even_ranges(flat.size, len(team.consumers))
    return {peer: flat[slice(*chunk)] for peer, chunk in zip(team.consumers, chunks, strict=True)}


def _combiner(ufunc: np.ufunc) -> Callable[[Iterable[Array]], Array]:
    def combine(arrays: Iterable[Array]) -> Array:
        first, *others = arrays
        total: Any = (
            np.array(first, order="C") if not others else np.empty(first.shape, first.dtype)
        )
        with np.errstate(all="ignore"):
            for i, other in enumerate(others):
                ufunc(total if i else first, other, out=total)
        return total  # type: ignore[no-any-return]

    return combine
