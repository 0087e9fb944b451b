"""A job's worker processes: those that work, and the standbys that wait to take their places."""

import itertools
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors import output, standby, transport, worker
from actors.hosts import as_finished
from cluster.config import JobConfig
from cluster.core.errors import InvalidArgumentError
from cluster.job import nodes
from cluster.job.bundles import Bundle

_WAKE_SECONDS = 5.0
_ACCELERATORS = {"GPU", "TPU"}
_Worker: Any = ray.remote(concurrency_groups=worker.GROUPS)(worker.WorkerActor)  # type: ignore[call-overload]


@dataclass(slots=True, eq=False)
class WorkerProcess:
    """One worker actor."""

    actor: Any
    number: int  # in its name
    node: str
    stem: str  # of its output's files
    warming: Any = None


class WorkerPool:
    """Only a bundle's first worker holds its resources, and so gets Ray's choice of devices.

    Later ones hold none, so that they can start while another works. Each takes over those devices.
    """

    def __init__(self, config: JobConfig, job_id: str) -> None:
        self.stem = f"podslice-{job_id}-{uuid.uuid4().hex[:4]}"
        self._config, self._numbers = config, itertools.count()
        self._standbys: list[WorkerProcess] = []
        self._devices: WeakKeyDictionary[Bundle, Mapping[str, str]] = WeakKeyDictionary()
        self._earlier: dict[str, list[standby.Process]] = {}  # by node, which may not have ended
        self._lock, self._is_closed = threading.Lock(), False

    def start_workers(
        self,
        bundles: Sequence[Bundle],
        variables: Sequence[Mapping[str, str | None]],
        own: Callable[[Any], Any],
    ) -> list[tuple[WorkerProcess, Any]]:
        """A worker for each bundle, with the call that `note_started` needs the answer of.

        `variables` are each host's for this attempt alone. None unsets one.
        """
        awake, started = self._wake(), []
        for bundle, own_variables in zip(bundles, variables, strict=True):
            process = next((each for each in awake if each.node == bundle.node_id), None)
            devices = self._devices.get(bundle)
            if process is None:
                process = self._start(bundle, holds_resources=devices is None)
            else:
                awake.remove(process)
                if devices is None and _ACCELERATORS & bundle.resources.keys():
                    devices = self._ask_for_devices(bundle)
            own(process.actor)
            earlier = self._earlier.get(bundle.node_id, [])
            started.append(
                (process, process.actor.take_over.remote(devices, own_variables, earlier))
            )
        for process in awake:
            ray.kill(process.actor)
        return started

    def note_started(
        self, bundles: Sequence[Bundle], answers: Sequence[tuple[standby.Process, dict[str, str]]]
    ) -> None:
        self._earlier = {}
        for bundle, (process, devices) in zip(bundles, answers, strict=True):
            self._devices[bundle] = devices
            self._earlier.setdefault(bundle.node_id, []).append(process)

    def stand_by(self, bundles: Sequence[Bundle], models: Sequence[Any]) -> list[Any]:
        """Gives each bundle a standby, with the imports of one of `models`. The calls that warm."""
        with self._lock:
            there = Counter(process.node for process in self._standbys)
            for place, bundle in enumerate(() if self._is_closed else bundles):
                there[bundle.node_id] -= 1
                if there[bundle.node_id] < 0:
                    process = self._start(bundle, holds_resources=False)
                    process.warming = process.actor.warm.remote(models[place % len(models)])
                    self._standbys.append(process)
            return [process.warming for process in self._standbys]

    def standby_on(self, node: str) -> Any:
        """None if it has none."""
        return next((process.actor for process in self._standbys if process.node == node), None)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._standbys:
                ray.kill(self._standbys.pop().actor)

    def _wake(self) -> list[WorkerProcess]:
        """The standbys that can start at once. The others are ended."""
        with self._lock:
            processes, self._standbys = self._standbys, []
        gone, awake = nodes.lost({process.node for process in processes}), []
        calls = {h.actor.wake.remote(): at for at, h in enumerate(processes) if h.node not in gone}
        for at, call in as_finished(calls, _WAKE_SECONDS):
            with suppress(RayError):
                awake += [processes[at]] if ray.get(call) else []
        for process in processes:
            if process not in awake:
                ray.kill(process.actor)
        return awake

    def _start(self, bundle: Bundle, holds_resources: bool) -> WorkerProcess:
        name = transport.Addresses.name(self.stem, number := next(self._numbers))
        stem = str(nodes.logs_folder(bundle.node) / name)
        where = {"num_cpus": 0, "scheduling_strategy": nodes.on(bundle.node_id)}
        with refusals_explained():
            actor = _Worker.options(
                name=name,
                namespace=transport.NAMESPACE,
                runtime_env=runtime_env_of(self._config, bundle.env),
                **(_inside(bundle) if holds_resources else where),
            ).remote(stem, None if holds_resources else self._devices.get(bundle))
        return WorkerProcess(actor, number, bundle.node_id, stem)

    def _ask_for_devices(self, bundle: Bundle) -> Any:
        env = runtime_env_of(self._config, bundle.env)
        task = output.call_on_node.options(runtime_env=env, **_inside(bundle))
        return task.remote(standby.device_variables)


def _inside(bundle: Bundle) -> dict[str, Any]:
    need = dict(bundle.resources)
    return {
        "num_cpus": need.pop("CPU", 0),
        "num_gpus": need.pop("GPU", 0),
        "memory": need.pop("memory", None),
        "resources": need,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(bundle.group, bundle.index),
    }


def runtime_env_of(config: JobConfig, first: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The launch file's variables win over `first`."""
    runtime_env = dict(config.runtime_env)
    if variables := {**(first or {}), **runtime_env.get("env_vars", {}), **config.env}:
        runtime_env["env_vars"] = variables
    return runtime_env


@contextmanager
def refusals_explained() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"Ray refuses the job's `resources` or `runtime_env`: {error}"
        ) from None
