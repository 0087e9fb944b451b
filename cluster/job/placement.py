"""Holds one bundle of resources for each host, and says what is lacking while it waits."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.errors import DeadlineExceededError, FailedPreconditionError
from cluster.job import local_ray, nodes, slices
from cluster.job.connection import connect

log = logging.getLogger("podslice")
_FIRST_NOTICE_SECONDS = 2.0
_NOTICE_SECONDS = 15.0
_POLL_SECONDS = 1.0
_GLANCE_SECONDS = 0.05
_GROWTH_SECONDS = 60.0  # then the nodes to keep away from are looked at again
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Bundle:
    """The place of one host."""

    group: PlacementGroup
    index: int
    node: nodes.Node
    resources: Mapping[str, float]
    env: Mapping[str, str]  # variables that its accelerator needs

    @property
    def node_id(self) -> str:
        return str(self.node["NodeID"])


class _Lot(NamedTuple):
    """Bundles that Ray gives, and takes back, together."""

    bundles: list[Bundle]
    release: Callable[[], None]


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


class Reservation:
    """A whole slice on TPUs. Elsewhere, as many hosts as there is room for.

    It lasts as long as the job. Only a lot that has lost a node is given back and asked for anew.
    """

    def __init__(self, config: JobConfig) -> None:
        self._config, self._counts, self._need = config, config.host_counts, config.host_resources
        self._lots: list[_Lot] = []
        self._before: list[str] = []  # the last attempt's nodes, by host
        self._lost: set[str] = set()  # nodes that Ray may still take for alive
        self._flaky: set[str] = set()

    @property
    def bundles(self) -> list[Bundle]:
        """By host. They are as many as the mesh allows."""
        held = self._held
        if self._config.platform != "tpu":
            held = _in_old_places(held, self._before)
        return held[: next((count for count in self._counts if count <= len(held)), 0)]

    @property
    def config(self) -> JobConfig:
        return self._config.with_hosts(len(self.bundles))

    @property
    def may_grow(self) -> bool:
        return len(self._held) < self._counts[0]

    def fill(
        self, deadline: float, tell: Callable[[str], None], flaky: set[str], may_shrink: bool
    ) -> None:
        """Before each attempt. It leaves the `flaky` nodes if there is room elsewhere."""
        wait = _Wait(self._config, deadline, tell)
        self._before = [bundle.node_id for bundle in self.bundles]
        while True:
            if self._drop_unsound(flaky, may_shrink) and self.bundles:
                return
            if self._config.platform == "tpu":
                self._add_slice(wait)
            else:
                self._take_back_survivors()
                self._add_hosts(wait)
            if self.bundles and not nodes.lost({bundle.node_id for bundle in self._held}):
                return

    def grow(self, is_wanted: Callable[[float], bool]) -> bool:
        """Asks for more hosts for a while, which an autoscaler sees. True if it now holds more.

        `is_wanted` waits for that many seconds.
        """
        before, deadline = len(self.bundles), time.monotonic() + _GROWTH_SECONDS
        while self.may_grow:
            more = min(n for n in self._counts if n > len(self._held)) - len(self._held)
            with ExitStack() as held:
                group = self._ask(more, self._shunned() | self._flaky, held)
                while not group.wait(_GLANCE_SECONDS):
                    if not is_wanted(_POLL_SECONDS / 4) or time.monotonic() > deadline:
                        return len(self.bundles) > before
                self._add(group, self._need, held)
            deadline = time.monotonic() + _POLL_SECONDS  # for nodes that came together
        return True

    def release(self) -> None:
        while self._lots:
            self._lots.pop().release()

    @property
    def _held(self) -> list[Bundle]:
        return [bundle for lot in self._lots for bundle in lot.bundles]

    def _shunned(self) -> set[str]:
        self._lost = nodes.lost(self._lost & _totals(()).keys())
        return self._lost | local_ray.draining_nodes()

    def _drop_unsound(self, flaky: set[str], may_shrink: bool) -> bool:
        """Whether all stay."""
        if not (lots := self._lots):
            return True
        self._lost |= (gone := nodes.lost({bundle.node_id for bundle in self._held}))
        gone |= local_ray.draining_nodes()
        self._flaky = flaky if flaky and self._can_spare(flaky, gone, may_shrink) else set()
        self._lots = []
        for lot in lots:
            placed = [bundle.node_id for bundle in lot.bundles]
            if (gone | self._flaky).isdisjoint(placed) and placed == _placed(lot.bundles[0].group):
                self._lots.append(lot)
            else:
                lot.release()
        return len(lots) == len(self._lots)

    def _can_spare(self, flaky: set[str], gone: set[str], may_shrink: bool) -> bool:
        away, free = flaky | gone, local_ray.free_resources()
        staying = [bundle for bundle in self._held if bundle.node_id not in away]
        if self._config.platform == "tpu":
            return len(staying) == len(self._held) or slices.has_idle(self._config, away)
        room = _room(self._need, [have for node, have in free.items() if node not in away])
        return len(staying) + room >= (self._counts[-1] if may_shrink else len(self.bundles))

    def _add_slice(self, wait: _Wait) -> None:
        with ExitStack() as held:
            reserved = slices.reserve_slice(
                self._config, held, wait.lacking, self._shunned, self._flaky
            )
            assert reserved.placement_group is not None
            self._add(reserved.placement_group, reserved.bundle_resources, held)

    def _take_back_survivors(self) -> None:
        """The sound nodes of a lot that was given back. They have standbys, and the snapshots."""
        sound = _totals(self._shunned() | self._flaky)
        left = Counter(node for node in self._before if node in sound)
        left -= Counter(bundle.node_id for bundle in self._held)
        if wanted := list(left.elements()):
            with ExitStack() as held:
                group = self._request([{slices.NODE_LABEL: node} for node in wanted], held)
                if group.wait(_FIRST_NOTICE_SECONDS):
                    self._add(group, self._need, held)

    def _add_hosts(self, wait: _Wait) -> None:
        """As many as there is room for now; if that is too few, it waits for the least allowed."""
        have, least = len(self._held), self._counts[-1]
        shunned = self._shunned() | self._flaky
        # What was just given back may not show as free yet, so the first try goes by the totals.
        room = _room(self._need, list(_totals(shunned).values()))
        for count in self._counts if self._flaky or have >= least else self._counts[:-1]:
            if have < count <= room:
                with ExitStack() as held:
                    group = self._ask(count - have, shunned, held)
                    if group.wait(_FIRST_NOTICE_SECONDS):
                        self._add(group, self._need, held)
                        return
                free = local_ray.free_resources()
                room = have + _room(self._need, [free[n] for n in free.keys() - shunned])
        while len(self._held) < least:
            with ExitStack() as held:
                group = self._ask(least - have, shunned := self._shunned(), held)
                while not (is_granted := group.wait(_POLL_SECONDS)) and shunned <= self._shunned():
                    totals = list(_totals(shunned).values())
                    free_now = Counter(ray.available_resources())
                    free_now.update({name: have * each for name, each in self._need.items()})
                    lack = shortage(least, self._need, totals, free_now)
                    wait.lacking(lack, _room(self._need, totals) < least)
                if is_granted:
                    self._add(group, self._need, held)

    def _ask(self, hosts: int, shunned: set[str], held: ExitStack) -> PlacementGroup:
        elsewhere = {slices.NODE_LABEL: f"!in({','.join(shunned)})"} if shunned else {}
        return self._request([elsewhere] * hosts, held)

    def _request(self, selectors: list[dict[str, str]], held: ExitStack) -> PlacementGroup:
        group: PlacementGroup = placement_group(
            [self._need] * len(selectors),
            strategy="SPREAD",
            bundle_label_selector=selectors if any(selectors) else None,
        )
        held.callback(remove_placement_group, group)
        return group

    def _add(self, group: PlacementGroup, need: Mapping[str, float], held: ExitStack) -> None:
        known = nodes.by_id()
        if not (places := [known[node] for node in _placed(group)]):
            return  # one of its nodes has died since
        # On GPUs, Ray itself shows each worker its own devices and no others.
        env = slices.environment(places) if self._config.platform == "tpu" else [{}] * len(places)
        bundles = [Bundle(group, at, node, need, env[at]) for at, node in enumerate(places)]
        self._lots.append(_Lot(bundles, held.pop_all().close))


def _in_old_places(bundles: list[Bundle], before: Sequence[str]) -> list[Bundle]:
    """A host stays on its node if it can, so that it finds its shards there."""
    by_node: dict[str, list[Bundle]] = {}
    for bundle in reversed(bundles):
        by_node.setdefault(bundle.node_id, []).append(bundle)
    kept = [by_node[node].pop() if by_node.get(node) else None for node in before[: len(bundles)]]
    placed = set(kept)
    rest = iter([bundle for bundle in bundles if bundle not in placed])
    return [*(bundle or next(rest) for bundle in kept), *rest]


def _placed(group: PlacementGroup) -> list[str]:
    """Each bundle's node, or nothing unless all have one."""
    table = ray.util.placement_group_table(group)
    count = group.bundle_count if table["state"] == "CREATED" else 0
    return [table["bundles_to_node_id"][index] for index in range(count)]


def _totals(shunned: Collection[str]) -> dict[str, Mapping[str, float]]:
    living = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in shunned)
    return {node["NodeID"]: node["Resources"] for node in living}


def _room(need: Mapping[str, float], totals: Sequence[Mapping[str, float]]) -> int:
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
    room = _room(need, totals)
    missing = wording.numbered("host", range(room if room < hosts else 0, hosts))
    wanted = " and ".join(f"{need[name]:g} {name}" for name in names)
    return f"no node has {wanted} free for {missing}"
