"""Finds a whole, idle TPU slice of the right kind among Ray's nodes, and reserves it.

Left to choose, `ray.util.tpu` goes by the number of chips alone, so it may take another shape, a
slice that has lost a host, or, for a one-host job, one host of a larger slice. So the slice is
chosen here, from the nodes' labels, and Ray is told its name.
"""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import ray
from ray.util import tpu
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.errors import InvalidArgumentError
from cluster.core.generations import find_generation, split_slice
from cluster.job import local_ray
from cluster.job.nodes import Node

NAME_LABEL, _WORKER = "ray.io/tpu-slice-name", "ray.io/tpu-worker-id"
_SHAPE, _POD_TYPE, NODE_LABEL = "ray.io/tpu-topology", "ray.io/tpu-pod-type", "ray.io/node-id"
_RAY_NAMES = {"v5e": "v5litepod"}
_ONE_CORE = ("v5e", "v6e")  # a pod type counts cores, and the other generations have two per chip
_POLL_SECONDS = 1.0
_MOST_POLLS = 60
_MOST_KINDS_SHOWN = 6


@dataclass(frozen=True, slots=True)
class Wanted:
    """A launch file's slice, in Ray's terms."""

    version: str
    shape: str
    pod_type: str
    hosts: int
    tpus: int  # the amount of Ray's TPU resource on each host

    @classmethod
    def of(cls, config: JobConfig) -> "Wanted":
        name, shape = split_slice(str(config.slice))
        generation = find_generation(name)
        sizes = generation.parse_shape(shape)[: generation.rank]
        chips, version = math.prod(sizes), _RAY_NAMES.get(generation.name, generation.name)
        pod_type = f"{version}-{chips * (1 if generation.name in _ONE_CORE else 2)}"
        tpus = chips // config.host_count * int(os.environ.get("RAY_TPU_RESOURCE_PER_CHIP", 1))
        return cls(version, "x".join(map(str, sizes)), pod_type, config.host_count, tpus)

    @property
    def head(self) -> str:
        """The resource on worker 0 by which Ray's users claim a slice."""
        return f"TPU-{self.pod_type}-head"

    def __str__(self) -> str:
        return _describe(self.pod_type, self.shape, self.hosts, self.tpus)


@dataclass(frozen=True, slots=True)
class Slice:
    """The nodes that share a slice's name, by worker id."""

    nodes: Sequence[Node]
    is_idle: bool

    def label(self, key: str) -> str:
        return str(self.nodes[0]["Labels"].get(key, ""))

    def is_kind(self, wanted: Wanted) -> bool:
        return self.label(_POD_TYPE) == wanted.pod_type and self.label(_SHAPE) in ("", wanted.shape)

    def fits(self, wanted: Wanted) -> bool:
        workers = {_worker(node) for node in self.nodes if node["Resources"]["TPU"] == wanted.tpus}
        return self.is_kind(wanted) and workers == set(range(wanted.hosts))

    def __str__(self) -> str:
        tpus = self.nodes[0]["Resources"]["TPU"]
        text = _describe(self.label(_POD_TYPE), self.label(_SHAPE), len(self.nodes), tpus)
        return text if self.is_idle else f"{text}, in use"


def _describe(pod_type: str, shape: str, hosts: int, tpus: float) -> str:
    version = pod_type.partition("-")[0]
    generation = next((ours for ours, rays in _RAY_NAMES.items() if rays == version), version)
    kind = f"{generation}:{shape}" if generation and shape else pod_type or "no pod type label"
    return f"{kind} on {wording.count(hosts, 'host')} of {tpus:g} TPU"


def _worker(node: Node) -> int:
    text = node["Labels"].get(_WORKER, "")
    return int(text) if text.isdecimal() else 0


def survey(nodes: Iterable[Node], free: Mapping[str, Mapping[str, float]]) -> list[Slice]:
    """The slices that `nodes` make up. `free` has each node's free resources, by its id."""
    by_name: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        if node["Alive"] and node["Resources"].get("TPU"):
            by_name[node["Labels"].get(NAME_LABEL) or node["NodeID"]].append(node)
    return [
        Slice(
            sorted(members, key=_worker),
            all(free.get(n["NodeID"], {}).get("TPU") == n["Resources"]["TPU"] for n in members),
        )
        for _, members in sorted(by_name.items())
    ]


def shortage(wanted: Wanted, slices: Sequence[Slice]) -> str:
    fitting = [each for each in slices if each.fits(wanted)]
    kinds = Counter(map(str, fitting or slices))
    have = [f"{wording.count(count, 'slice')} ({kind})" for kind, count in kinds.items()]
    if len(have) > _MOST_KINDS_SHOWN:
        have[_MOST_KINDS_SHOWN:] = ["others"]
    lack = f"no {'free ' if fitting else ''}TPU slice {wanted}"
    return f"{lack}; the cluster has {', '.join(have) or 'no TPU nodes'}"


def _without(shunned: Collection[str]) -> list[Slice]:
    staying = [node for node in ray.nodes() if node["NodeID"] not in shunned]
    return survey(staying, local_ray.free_resources())


def has_idle(config: JobConfig, shunned: Collection[str]) -> bool:
    return any(each.is_idle and each.fits(Wanted.of(config)) for each in _without(shunned))


def reserve_slice(
    config: JobConfig,
    cleanup: ExitStack,
    lacking: Callable[[str, bool], None],
    shunned: Callable[[], set[str]],
    flaky: set[str],
) -> tpu.SlicePlacementGroup:
    """A slice whose bundle i is placed on worker i. `cleanup` frees it.

    While there is none, `lacking` hears why and whether more nodes are needed. It ends the wait
    by raising. A slice with a `flaky` node is the last resort.
    """
    wanted, attempts = Wanted.of(config), 0
    asked_for: dict[str, str] | None = None

    def is_granted(group: PlacementGroup) -> bool:
        # Each attempt waits longer, or a slow Ray would never get to place a large slice.
        for _ in range(min(2**attempts, _MOST_POLLS)):
            if group.wait(_POLL_SECONDS):
                return True
            busy = f"{wanted.head} or the job's `resources` are not free there"
            lacking(f"{shortage(wanted, slices)}, but {busy}", False)
        return False

    with ExitStack() as demand:
        while True:
            away = shunned()
            slices = _without(away | flaky if flaky and has_idle(config, away | flaky) else away)
            fitting = [each for each in slices if each.fits(wanted)]
            if idle := [each for each in fitting if each.is_idle]:
                demand.close()
                chosen, attempts, asked_for = idle[attempts % len(idle)], attempts + 1, None
                with ExitStack() as held:
                    if reserved := _take(chosen, wanted, config, held, is_granted):
                        cleanup.enter_context(held.pop_all())
                        return reserved
                continue
            lacking(shortage(wanted, slices), not fitting)
            if (selector := _shunning(wanted, slices)) != asked_for:
                # A pending claim is what makes an autoscaler add a slice.
                demand.close()
                _claim(wanted, selector, demand)
                asked_for = selector
            time.sleep(_POLL_SECONDS)


def _shunning(wanted: Wanted, slices: Sequence[Slice]) -> dict[str, str]:
    """Selects no slice that has the wanted number of chips in another shape."""
    alike = (each for each in slices if each.label(_POD_TYPE) == wanted.pod_type)
    names = [
        each.label(NAME_LABEL)
        for each in alike
        if each.label(NAME_LABEL) and not each.is_kind(wanted)
    ]
    return {NAME_LABEL: f"!in({','.join(names)})"} if names else {}


def _claim(wanted: Wanted, selector: dict[str, str], held: ExitStack) -> PlacementGroup:
    head: PlacementGroup = placement_group([{wanted.head: 1}], bundle_label_selector=[selector])
    held.callback(remove_placement_group, head)
    return head


def _take(
    chosen: Slice,
    wanted: Wanted,
    config: JobConfig,
    held: ExitStack,
    is_granted: Callable[[PlacementGroup], bool],
) -> tpu.SlicePlacementGroup | None:
    """None if something else got there first."""
    first = chosen.nodes[0]
    selector = (
        {NAME_LABEL: chosen.label(NAME_LABEL)}
        if wanted.hosts > 1
        else {NODE_LABEL: first["NodeID"]}
    )
    has_head = wanted.head in first["Resources"]  # a lone host without a name has none
    if has_head and not is_granted(_claim(wanted, selector, held)):
        return None
    try:
        reserved: tpu.SlicePlacementGroup = tpu.slice_placement_group(
            wanted.shape,
            wanted.version,
            resources_per_bundle={"CPU": 0, **config.host_resources},
            bundle_label_selector=[selector] * wanted.hosts,
        )
    except ValueError as error:
        raise InvalidArgumentError(f"Ray cannot reserve slice {config.slice}: {error}") from None
    held.callback(reserved.shutdown)
    group = reserved.placement_group
    return reserved if group is not None and is_granted(group) else None


def environment(nodes: Sequence[Node]) -> list[dict[str, str]]:
    """What libtpu needs on each worker to find the others."""
    addresses = [node["NodeManagerAddress"] for node in nodes]
    return [tpu.get_jax_env_vars(addresses, worker) for worker in range(len(nodes))]
