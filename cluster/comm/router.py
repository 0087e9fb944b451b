"""Collectives among many hosts, in stages, so that no host writes to all the others."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from cluster.comm.communicator import Communicator
from cluster.core.dtypes import Array
from cluster.core.routes import plan_stages, plan_stages_by_slice

# The host that makes its total, and the block that it is of.
Chunk: TypeAlias = tuple[int, tuple[int, ...]]
Combine: TypeAlias = Callable[[list[Array]], Array]
# Past this, a message costs less than copying its content once more.
_MOST_BYTES_PASSED_ON = 256 << 10


@dataclass(frozen=True, slots=True)
class Router:
    """One host's side of the collectives that go in stages."""

    count: int
    host: int
    link: Communicator
    slices: int = 1

    def swap(
        self, signature: str, sends: Mapping[int, Any], sources: Collection[int]
    ) -> dict[int, Any]:
        """`link.exchange`, for when most hosts write to most others.

        An object that is bound for several hosts crosses each hop once.
        """
        if len(plan_stages(self.count, self.host)) == 1:
            return self.link.exchange(signature, sends, sources)
        large = {to: each for to, each in sends.items() if _size(each) > _MOST_BYTES_PASSED_ON}
        small = {to: each for to, each in sends.items() if to not in large}
        heard, _ = self.spread(signature, small)
        return heard | self.link.exchange(signature, large, set(sources) - heard.keys())

    def spread(
        self, signature: str, sends: Mapping[int, Any], level: int = 0
    ) -> tuple[dict[int, Any], int]:
        """What the hosts sent to this one, whichever did, and the highest `level` of any host."""
        parcels = {(to, self.host): each for to, each in sends.items()}
        for stage in plan_stages(self.count, self.host):
            bags: dict[int, dict[tuple[int, int], Any]] = {peer: {} for peer in stage.partners}
            for address, parcel in parcels.items():
                bags[stage.towards(address[0])][address] = parcel
            heard = self.round(signature, {to: (bags[to], level) for to in bags}, stage.sources)
            parcels = _merged(bag for bag, _ in heard.values())
            level = max(theirs for _, theirs in heard.values())
        return {sender: parcel for (_, sender), parcel in parcels.items()}, level

    def combine(
        self,
        signature: str,
        terms: Mapping[Chunk, Array],
        wanted: Iterable[Chunk],
        combine: Combine,
        hands_back: bool,
    ) -> Mapping[Chunk, Array]:
        """The `wanted` totals. Terms are combined where they meet, inside each slice first.

        With `hands_back`, each total then retraces the way of the requests for it.
        """
        trail = []
        for stage in plan_stages_by_slice(self.count, self.host, self.slices):
            bags: dict[int, tuple[dict[Chunk, Array], list[Chunk]]]
            bags = {peer: ({}, []) for peer in stage.partners}
            for chunk, term in terms.items():
                bags[stage.towards(chunk[0])][0][chunk] = term
            for chunk in wanted:
                bags[stage.towards(chunk[0])][1].append(chunk)
            met: dict[Chunk, list[Array]] = {}
            requests = {}
            for peer, (theirs, asked) in self.round(signature, bags, stage.sources).items():
                requests[peer] = asked
                for chunk, term in theirs.items():
                    met.setdefault(chunk, []).append(term)
            terms = {chunk: combine(arrays) for chunk, arrays in met.items()}
            wanted = dict.fromkeys(chunk for asked in requests.values() for chunk in asked)
            trail.append((stage, requests))
        for stage, requests in reversed(trail) if hands_back else ():
            answers = {peer: {c: terms[c] for c in asked} for peer, asked in requests.items()}
            terms = _merged(self.round(signature, answers, stage.partners).values())
        return terms

    def round(
        self, signature: str, sends: Mapping[int, Any], sources: Collection[int]
    ) -> dict[int, Any]:
        """`link.exchange`, where a host may write to itself. Answers are in `sources`' order."""
        host = self.host
        others = {peer: payload for peer, payload in sends.items() if peer != host}
        heard = self.link.exchange(signature, others, [peer for peer in sources if peer != host])
        return {peer: sends[host] if peer == host else heard[peer] for peer in sources}


def _merged(bags: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    return {key: value for bag in bags for key, value in bag.items()}


def _size(payload: Any) -> int:
    return sum(map(_size, payload)) if isinstance(payload, list) else getattr(payload, "nbytes", 0)
