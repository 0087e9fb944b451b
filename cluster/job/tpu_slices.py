"""Finds whole, idle TPU slices of the right kind among Ray's nodes, and reserves them.

Left to choose, `ray.util.tpu` goes by the number of chips alone, so it may take another shape, a
slice that has lost a host, or, for a one-host job, one host of a larger slice. So the slice is
chosen here, from the nodes' labels, and Ray is told its name.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import ray
from ray.util import tpu
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.errors import InvalidArgumentError
from cluster.core.generations import find_generation, split_slice
from cluster.core.ray_internals import free_resources
from cluster.job.bundles import NODE_LABEL, Allocation, Bundle, allocate
from cluster.job.nodes import RayNode
from cluster.job.slice_sources import SliceSource
from cluster.job.waiting import POLL_SECONDS, HardwareWait

_NAME, _WORKER = "ray.io/tpu-slice-name", "ray.io/tpu-worker-id"
_SHAPE, _POD_TYPE = "ray.io/tpu-topology", "ray.io/tpu-pod-type"
_RAY_NAMES = {"v5e": "v5litepod"}
_ONE_CORE = ("v5e", "v6e")  # a pod type counts cores, and the other generations have two per chip
_MEGASCALE = tuple(tpu.get_tpu_coordinator_env_vars("", 0, 0))
_MOST_POLLS = 60
_MOST_KINDS_SHOWN = 6


@dataclass(frozen=True, slots=True)
class SliceSpec:
    """A launch file's slice, in Ray's terms."""

    version: str
    shape: str
    pod_type: str
    hosts: int
    chips: int  # of each host

    @classmethod
    def of(cls, config: JobConfig) -> "SliceSpec":
        name, shape = split_slice(str(config.slice))
        generation = find_generation(name)
        sizes = generation.parse_shape(shape)[: generation.rank]
        chips, version = math.prod(sizes), _RAY_NAMES.get(generation.name, generation.name)
        pod_type = f"{version}-{chips * (1 if generation.name in _ONE_CORE else 2)}"
        hosts = config.hosts_per_slice
        return cls(version, "x".join(map(str, sizes)), pod_type, hosts, chips // hosts)

    @property
    def head(self) -> str:
        """The resource on worker 0 by which Ray's users claim a slice."""
        return f"TPU-{self.pod_type}-head"

    def __str__(self) -> str:
        return _describe(self.pod_type, self.shape, self.hosts, self.chips)


@dataclass(frozen=True, slots=True)
class Slice:
    """The nodes that share a slice's name, by worker id."""

    nodes: Sequence[RayNode]
    is_idle: bool

    def label(self, key: str) -> str:
        return str(self.nodes[0]["Labels"].get(key, ""))

    def is_kind(self, wanted: SliceSpec) -> bool:
        return self.label(_POD_TYPE) == wanted.pod_type and self.label(_SHAPE) in ("", wanted.shape)

    @property
    def tpus(self) -> float:
        """Ray's count on each host: of chips, or of devices, as for v7x on a plain VM."""
        return float(self.nodes[0]["Resources"]["TPU"])

    def fits(self, wanted: SliceSpec) -> bool:
        workers = {_worker(node) for node in self.nodes if node["Resources"]["TPU"] == self.tpus}
        is_whole = workers == set(range(wanted.hosts)) and self.tpus % wanted.chips == 0
        return self.is_kind(wanted) and is_whole

    def __str__(self) -> str:
        text = _describe(self.label(_POD_TYPE), self.label(_SHAPE), len(self.nodes), self.tpus)
        return text if self.is_idle else f"{text}, in use"


def _describe(pod_type: str, shape: str, hosts: int, tpus: float) -> str:
    version = pod_type.partition("-")[0]
    generation = next((ours for ours, rays in _RAY_NAMES.items() if rays == version), version)
    kind = f"{generation}:{shape}" if generation and shape else pod_type or "no pod type label"
    return f"{kind} on {wording.count(hosts, 'host')} of {tpus:g} TPU"


def _worker(node: RayNode) -> int:
    text = node["Labels"].get(_WORKER, "")
    return int(text) if text.isdecimal() else 0


def survey(nodes: Iterable[RayNode], free: Mapping[str, Mapping[str, float]]) -> list[Slice]:
    """The slices that `nodes` make up. `free` has each node's free resources, by its id."""
    by_name: dict[str, list[RayNode]] = defaultdict(list)
    for node in nodes:
        if node["Alive"] and node["Resources"].get("TPU"):
            by_name[node["Labels"].get(_NAME) or node["NodeID"]].append(node)
    return [
        Slice(
            sorted(members, key=_worker),
            all(free.get(n["NodeID"], {}).get("TPU") == n["Resources"]["TPU"] for n in members),
        )
        for _, members in sorted(by_name.items())
    ]


def shortage(wanted: SliceSpec, slices: Sequence[Slice]) -> str:
    fitting = [each for each in slices if each.fits(wanted)]
    kinds = Counter(map(str, fitting or slices))
    have = [f"{wording.count(count, 'slice')} ({kind})" for kind, count in kinds.items()]
    if len(have) > _MOST_KINDS_SHOWN:
        have[_MOST_KINDS_SHOWN:] = ["others"]
    kind = "other " if any(each.is_idle for each in fitting) else ""
    kind += "free " if not all(each.is_idle for each in fitting) else ""
    lack = f"no {kind}TPU slice {wanted}"
    return f"{lack}; the cluster has {', '.join(have) or 'no TPU nodes'}"


class TpuSlices(SliceSource):
    """In each slice, bundle i is on worker i."""

    def __init__(self, config: JobConfig) -> None:
        super().__init__(config)
        self._wanted, self._refusals = SliceSpec.of(config), 0

    def count_free(self, away: set[str]) -> int:
        return len(self._idle(away))

    def _offers(
        self, least: int, away: set[str], used: set[str], wait: HardwareWait
    ) -> Iterator[Allocation]:
        idle = [each for each in self._idle(away) if each.nodes[0]["NodeID"] not in used]
        if len(idle) < least:
            return
        first = self._refusals % len(idle) if idle else 0
        for chosen in idle[first:] + idle[:first]:
            with ExitStack() as held:
                new = self._take(chosen, held, wait)
            self._refusals += not new
            yield from new

    def demand(self, count: int, away: set[str], held: ExitStack) -> Callable[[set[str]], bool]:
        wanted, is_pending = self._wanted, True
        heads = _claim(wanted, [selector := _shunning(wanted, _survey_without(away))] * count, held)

        def is_due(now_away: set[str]) -> bool:
            nonlocal is_pending
            if is_pending and heads.wait(
                0.01
            ):  # it asks for nothing more, and only keeps others out
                is_pending = False
                held.close()
            slices = _survey_without(now_away)
            idle = sum(each.is_idle and each.fits(wanted) for each in slices)
            return idle >= count or _shunning(wanted, slices) != selector

        return is_due

    def shortage(self, count: int, away: set[str], held: int) -> tuple[str, bool]:
        slices = _survey_without(away)
        fitting = sum(each.fits(self._wanted) for each in slices)
        return shortage(self._wanted, slices), fitting < count + held

    def variables(self, bundles: Sequence[Bundle]) -> Sequence[Mapping[str, str | None]]:
        """With one slice they are unset: a stale one would make libtpu wait for ever."""
        each = self._wanted.hosts
        if (count := len(bundles) // each) == 1:
            return [dict.fromkeys(_MEGASCALE)] * each
        address = bundles[0].node["NodeManagerAddress"]
        own = {**self._config.runtime_env.get("env_vars", {}), **self._config.env}
        port = [own["MEGASCALE_PORT"]] if "MEGASCALE_PORT" in own else []
        return [
            tpu.get_tpu_coordinator_env_vars(address, count, host // each, *port)
            for host in range(len(bundles))
        ]

    def _idle(self, away: set[str]) -> list[Slice]:
        return [each for each in _survey_without(away) if each.is_idle and each.fits(self._wanted)]

    def _take(self, chosen: Slice, held: ExitStack, wait: HardwareWait) -> list[Allocation]:
        """Nothing if something else got there first."""
        wanted, first = self._wanted, chosen.nodes[0]
        selector = (
            {_NAME: chosen.label(_NAME)} if wanted.hosts > 1 else {NODE_LABEL: first["NodeID"]}
        )
        has_head = wanted.head in first["Resources"]  # a lone host without a name has none
        if has_head and not self._is_granted(_claim(wanted, [selector], held), wait):
            return []
        try:
            reserved = tpu.slice_placement_group(
                wanted.shape,
                wanted.version,
                resources_per_bundle={"CPU": 0, **self._config.host_resources},
                bundle_label_selector=[selector] * wanted.hosts,
                tpu_resource_per_chip=int(chosen.tpus) // wanted.chips,
            )
        except ValueError as error:
            raise InvalidArgumentError(
                f"Ray cannot reserve slice {self._config.slice}: {error}"
            ) from None
        held.callback(reserved.shutdown)
        if (group := reserved.placement_group) is None or not self._is_granted(group, wait):
            return []
        return allocate(group, reserved.bundle_resources, held, _environment)

    def _is_granted(self, group: PlacementGroup, wait: HardwareWait) -> bool:
        # Each try waits longer, or a slow Ray would never get to place a large slice.
        for _ in range(min(2**self._refusals, _MOST_POLLS)):
            if group.wait(POLL_SECONDS):
                return True
            busy = f"{self._wanted.head} or the job's `resources` are not free there"
            wait.lacking(f"a TPU slice {self._wanted} is idle, but {busy}", False)
        return False


def _survey_without(away: Collection[str]) -> list[Slice]:
    return survey([node for node in ray.nodes() if node["NodeID"] not in away], free_resources())


def _shunning(wanted: SliceSpec, slices: Sequence[Slice]) -> dict[str, str]:
    """Selects no slice that has the wanted number of chips in another shape."""
    alike = (each for each in slices if each.label(_POD_TYPE) == wanted.pod_type)
    names = [each.label(_NAME) for each in alike if each.label(_NAME) and not each.is_kind(wanted)]
    return {_NAME: f"!in({','.join(names)})"} if names else {}


def _claim(wanted: SliceSpec, selectors: list[dict[str, str]], held: ExitStack) -> PlacementGroup:
    """Asks for the heads of as many slices as there are selectors, all or none."""
    heads: PlacementGroup = placement_group(
        [{wanted.head: 1}] * len(selectors), strategy="SPREAD", bundle_label_selector=selectors
    )
    held.callback(remove_placement_group, heads)
    return heads


def _environment(nodes: Sequence[RayNode]) -> list[dict[str, str]]:
    """What libtpu needs on each worker to find the others of its slice."""
    addresses = [node["NodeManagerAddress"] for node in nodes]
    return [tpu.get_jax_env_vars(addresses, worker) for worker in range(len(nodes))]
