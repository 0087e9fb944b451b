"""The hardware that a job holds from its start to its end: single hosts, or whole slices."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

import ray

from cluster.config import JobConfig
from cluster.core.ray_internals import free_resources
from cluster.job import nodes
from cluster.job.bundles import (
    Allocation,
    Bundle,
    allocate,
    request,
    request_on,
    room_for,
    shortage,
    totals,
)
from cluster.job.slice_sources import SliceSource, VirtualSlices
from cluster.job.tpu_slices import TpuSlices
from cluster.job.waiting import (
    GRANT_SECONDS,
    POLL_SECONDS,
    GaveUp,
    GrowthWait,
    HardwareWait,
    StartWait,
)

T = TypeVar("T")
_GLANCE_SECONDS = 0.05
_GROWTH_SECONDS = 60.0  # then the nodes to keep away from are looked at again


class Reservation(ABC):
    """Only an allocation that has lost a node is given back and asked for anew."""

    def __init__(self, config: JobConfig) -> None:
        self._config, self._counts = config, config.host_counts
        self._allocations: list[Allocation] = []
        self._before: list[str] = []  # the last attempt's nodes, by host
        self._lost: set[str] = set()  # nodes that Ray may still take for alive
        self._flaky: set[str] = set()

    @property
    @abstractmethod
    def bundles(self) -> list[Bundle]:
        """By host. They are as many as the mesh allows."""

    @property
    def config(self) -> JobConfig:
        return self._config.with_hosts(len(self.bundles))

    @property
    def may_grow(self) -> bool:
        return len(self._held) < self._counts[0]

    def variables(self) -> Sequence[Mapping[str, str | None]]:
        """Each host's that depend on the other hosts. None unsets one."""
        return [{}] * len(self.bundles)

    def fill(
        self, deadline: float, tell: Callable[[str], None], flaky: set[str], may_shrink: bool
    ) -> None:
        """Before each attempt. It leaves the `flaky` nodes if there is room elsewhere."""
        wait = StartWait(self._config, deadline, tell)
        self._before = [bundle.node_id for bundle in self.bundles]
        while True:
            if self._drop_unsound(flaky, may_shrink) and self.bundles:
                return
            self._add(wait)
            if self.bundles and not nodes.lost({bundle.node_id for bundle in self._held}):
                return

    def grow(self, is_wanted: Callable[[float], bool]) -> bool:
        """Asks for more hosts for a while, which an autoscaler sees. True if it now holds more.

        `is_wanted` waits for that many seconds.
        """
        before, patience = len(self.bundles), _GROWTH_SECONDS
        with suppress(GaveUp):
            while self.may_grow:
                self._add_next(GrowthWait(is_wanted, patience))
                patience = POLL_SECONDS  # for nodes that came together
        return len(self.bundles) > before

    def release(self) -> None:
        while self._allocations:
            self._allocations.pop().release()

    @abstractmethod
    def _add(self, wait: HardwareWait) -> None:
        """As much as there is room for now. If that is too little, waits for the least allowed."""

    @abstractmethod
    def _add_next(self, wait: GrowthWait) -> None:
        """What the next larger size lacks."""

    @abstractmethod
    def _hosts_without(self, away: set[str]) -> int:
        """How many hosts the job could have now, if it left those nodes."""

    @property
    def _held(self) -> list[Bundle]:
        return [bundle for each in self._allocations for bundle in each.bundles]

    def _shunned(self) -> set[str]:
        self._lost = nodes.lost(self._lost & totals(()).keys())
        return self._lost | nodes.draining()

    def _drop_unsound(self, flaky: set[str], may_shrink: bool) -> bool:
        """Whether all stay."""
        if not (allocations := self._allocations):
            return True
        self._lost |= (gone := nodes.lost({bundle.node_id for bundle in self._held}))
        gone |= nodes.draining()
        needed = self._counts[-1] if may_shrink else len(self.bundles)
        self._flaky = flaky if flaky and self._hosts_without(flaky | gone) >= needed else set()
        self._allocations = []
        for each in allocations:
            if (gone | self._flaky).isdisjoint(each.node_ids) and each.is_in_place:
                self._allocations.append(each)
            else:
                each.release()
        return len(allocations) == len(self._allocations)


class _HostReservation(Reservation):
    """As many hosts as there is room for."""

    @property
    def bundles(self) -> list[Bundle]:
        held = _in_old_places(self._held, lambda bundle: bundle.node_id, self._before)
        held = held[: next((count for count in self._counts if count <= len(held)), 0)]
        return _by_node(held) if self._config.platform == "gpu" else held

    def _add(self, wait: HardwareWait) -> None:
        self._take_back_survivors()
        self._add_what_fits()
        self._await_least(wait)

    def _add_next(self, wait: GrowthWait) -> None:
        more = min(count for count in self._counts if count > len(self._held)) - len(self._held)
        with ExitStack() as held:
            group = request(self._config, more, self._shunned() | self._flaky, held)
            while not group.wait(_GLANCE_SECONDS):
                wait.check(POLL_SECONDS / 4)
            self._allocations += allocate(group, self._config.host_resources, held)

    def _hosts_without(self, away: set[str]) -> int:
        free = [have for node, have in free_resources().items() if node not in away]
        staying = sum(bundle.node_id not in away for bundle in self._held)
        return staying + room_for(self._config.host_resources, free)

    def _take_back_survivors(self) -> None:
        """The sound nodes of what was given back. They have standbys, and the snapshots."""
        sound = totals(self._shunned() | self._flaky)
        left = Counter(node for node in self._before if node in sound)
        left -= Counter(bundle.node_id for bundle in self._held)
        if wanted := list(left.elements()):
            with ExitStack() as held:
                if (group := request_on(self._config, wanted, held)).wait(GRANT_SECONDS):
                    self._allocations += allocate(group, self._config.host_resources, held)

    def _add_what_fits(self) -> None:
        have, need = len(self._held), self._config.host_resources
        shunned = self._shunned() | self._flaky
        # What was just given back may not show as free yet, so the first try goes by the totals.
        room = room_for(need, totals(shunned).values())
        for count in self._counts if self._flaky or have >= self._counts[-1] else self._counts[:-1]:
            if have < count <= room:
                with ExitStack() as held:
                    group = request(self._config, count - have, shunned, held)
                    if group.wait(GRANT_SECONDS):
                        self._allocations += allocate(group, need, held)
                        return
                free = free_resources()
                room = have + room_for(need, [free[node] for node in free.keys() - shunned])

    def _await_least(self, wait: HardwareWait) -> None:
        have, least, need = len(self._held), self._counts[-1], self._config.host_resources
        while len(self._held) < least:
            with ExitStack() as held:
                group = request(self._config, least - have, shunned := self._shunned(), held)
                while not (is_granted := group.wait(POLL_SECONDS)) and shunned <= self._shunned():
                    sizes, free = list(totals(shunned).values()), Counter(ray.available_resources())
                    free.update({name: have * each for name, each in need.items()})
                    wait.lacking(shortage(least, need, sizes, free), room_for(need, sizes) < least)
                if is_granted:
                    self._allocations += allocate(group, need, held)


class _SliceReservation(Reservation):
    """Whole slices, each an allocation of its own, so that one is replaced without the others."""

    def __init__(self, config: JobConfig, source: SliceSource) -> None:
        super().__init__(config)
        self._source, self._each = source, config.hosts_per_slice

    @property
    def bundles(self) -> list[Bundle]:
        if len(self._held) < self._counts[-1]:
            return []
        firsts = self._before[:: self._each]
        slices = _in_old_places(self._allocations, lambda each: each.node_ids[0], firsts)
        return [bundle for each in slices for bundle in each.bundles]

    def variables(self) -> Sequence[Mapping[str, str | None]]:
        return self._source.variables(self.bundles)

    def _add(self, wait: HardwareWait) -> None:
        self._add_slices(max(self._counts[-1] - len(self._held), 0) // self._each, wait)

    def _add_next(self, wait: GrowthWait) -> None:
        self._add_slices(1, wait, self._flaky)

    def _hosts_without(self, away: set[str]) -> int:
        staying = sum(away.isdisjoint(each.node_ids) for each in self._allocations)
        return (staying + self._source.count_free(away)) * self._each

    def _add_slices(self, least: int, wait: HardwareWait, refused: Collection[str] = ()) -> None:
        """While it waits it holds no new slice, lest two jobs each keep half of what they need."""
        source, most = self._source, (self._counts[0] - len(self._held)) // self._each
        used = {bundle.node_id for bundle in self._held}
        with ExitStack() as demand:
            is_due: Callable[[set[str]], bool] | None = None
            while True:
                away = self._shunned().union(refused)
                if is_due is None or is_due(away):
                    demand.close()
                    is_choosy = self._flaky and source.count_free(away | self._flaky) >= least
                    avoided = away | self._flaky if is_choosy else away
                    if len(new := source.take(least, most, avoided, used, wait)) >= least:
                        self._allocations += new
                        return
                    for each in new:
                        each.release()
                    is_due = source.demand(least, away, demand)
                lack, needs_nodes = source.shortage(least, away, len(self._allocations))
                if self._counts[0] > self._each:
                    missing = max(least - source.count_free(away), 1)
                    share = f"{missing} of {least + len(self._allocations)} slices"
                    lack = f"{share} {'is' if missing == 1 else 'are'} missing: {lack}"
                wait.lacking(lack, needs_nodes)
                wait.pause()


def reservation_for(config: JobConfig) -> Reservation:
    if config.platform == "tpu":
        return _SliceReservation(config, TpuSlices(config))
    if config.slice_count > 1:
        return _SliceReservation(config, VirtualSlices(config))
    return _HostReservation(config)


def _in_old_places(
    items: Sequence[T], node_of: Callable[[T], str], before: Sequence[str]
) -> list[T]:
    """A host or a slice keeps its number if it can, so that it finds its shards on its node."""
    by_node: dict[str, list[int]] = {}
    for at in reversed(range(len(items))):
        by_node.setdefault(node_of(items[at]), []).append(at)
    kept = [by_node[node].pop() if by_node.get(node) else None for node in before[: len(items)]]
    rest = iter(sorted(at for left in by_node.values() for at in left))
    return [items[at] for at in (*(next(rest) if at is None else at for at in kept), *rest)]


def _by_node(bundles: Sequence[Bundle]) -> list[Bundle]:
    """XLA groups GPUs by node, so hosts that share one need adjacent ranks."""
    groups: dict[str, list[Bundle]] = {}
    for bundle in bundles:
        groups.setdefault(bundle.node_id, []).append(bundle)
    return [bundle for group in groups.values() for bundle in group]
