"""`start`, and the `Job` that it returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from cluster.checkpoint.distributed.renaming import Rename
from cluster.checkpoint.distributed.report import SaveReport
from cluster.checkpoint.distributed.restoring import Missing
from cluster.config import JobConfig, load_config
from cluster.config.loading import escaped_for_ray
from cluster.core import dtypes
from cluster.core.dtypes import Array
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.core.topology import Topology
from cluster.job.announce import announce
from cluster.job.telemetry import Telemetry
from cluster.layout import Layout, Mesh
from cluster.layout.choose import ShardingRules
from cluster.layout.hosts import Hosts
from cluster.runtime import work
from cluster.runtime.host_config import HostConfig
from cluster.runtime.in_process import ThreadGang
from cluster.runtime.paths import Paths
from cluster.runtime.worker import Worker


class Gang(Protocol):
    """A job's hosts and their coordinator."""

    config: JobConfig

    def initialize(self) -> bytes: ...

    def settled_config(self) -> JobConfig:
        """`config`, once the hosts are up."""
        ...

    def run_users(self, work: work.Work) -> list[Any]:
        """Run the user's function everywhere; again, if hosts are lost and restarts are left."""
        ...

    def run(self, work: Sequence[work.Work]) -> list[Any]: ...

    def close(self) -> None: ...


class Job:
    """A running job. It can be passed to Ray tasks and actors; only the original can close it."""

    def __init__(self, gang: Gang, paths: Paths, telemetry: Telemetry) -> None:
        self._gang, self._home, self._closed = gang, paths.home, False
        self._telemetry: Telemetry | None = telemetry  # a copy has none
        self._is_storage_checked = False
        self._topologies: dict[int, Topology] = {}

    @property
    def config(self) -> JobConfig:
        """The launch file, with the number of hosts that the job has now."""
        return self._gang.config

    @property
    def mesh(self) -> Mesh:
        """The mesh of the present attempt."""
        return HostConfig.of(self.config).mesh()

    @property
    def topology(self) -> Topology:
        """Where the present attempt's devices lie."""
        if self.config.host_count not in self._topologies:
            topology = self.initialize()
            self._topologies[topology.num_tasks] = topology
        return self._topologies[self.config.host_count]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and self._telemetry is not None:
            self._telemetry.note_failure(error)
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_telemetry": None}

    def __repr__(self) -> str:
        return f"<Job {self.config.name!r} on {self.mesh}{', closed' if self._closed else ''}>"

    def initialize(self) -> Topology:
        """The system's topology. `start` has initialized it, so this costs one call."""
        return Topology.from_bytes(self._open().initialize())

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls `function(worker, ...)` on every host, and returns the results by host.

        Return arrays, not tensors. After a restart the function runs again from its top.
        """
        if not callable(function):
            raise InvalidArgumentError(f"job.run takes a function of a worker, not {function!r}")
        return self._run_users(work.call, function, args, kwargs)

    def run_program(self) -> list[Any]:
        """Run the launch file's `program` with its `args`."""
        if self.config.program is None:
            raise InvalidArgumentError("the job has no program: add `program: train.py:main`")
        if self._telemetry is not None:
            self._telemetry.note_program()
        return self._run_users(work.program)

    def put(self, name: str, array: Any, sharding: Sequence[str | None] = ()) -> None:
        """Make or replace a named variable. Each host is sent only its own blocks."""
        whole = dtypes.as_array(array)
        self._open().settled_config()
        layout = Layout.for_shape(self.mesh, sharding, whole.shape)
        make = partial(work.put, name, whole.shape, whole.dtype, layout.sharding)
        parts = (work.cut(whole, layout, held) for held in self._positions())
        self._open().run([partial(make, held) for held in parts])

    def get(self, name: str) -> Array:
        """A named variable's whole array."""
        return work.join(self._everywhere(partial(work.get, name)))

    def save(self, prefix: str | os.PathLike[str]) -> SaveReport:
        """Save every named variable, and return once the checkpoint is durable."""
        paths = self._paths()
        target = paths.for_saving(prefix)
        paths.announce(prefix)
        report: SaveReport = self._everywhere(partial(work.save, target))[0]
        return report

    def restore(
        self,
        path: str | os.PathLike[str],
        sharding: ShardingRules = None,
        *,
        rename: Rename = None,
        cast: bool = False,
        missing: Missing = "error",
    ) -> None:
        """Makes a named variable of every tensor there. No variable changes if this fails.

        The options are those of `Worker.restore`.
        """
        source = (self._paths().for_reading(path),)
        options = {"sharding": sharding, "rename": rename, "cast": cast, "missing": missing}
        self._everywhere(partial(work.call, Worker.restore, source, options))

    def close(self) -> None:
        """Wait for saves under way, then free everything. A repeat does nothing."""
        was_closed, self._closed = self._closed, True
        if not was_closed:
            with closing(self._telemetry) if self._telemetry else nullcontext():
                self._gang.close()

    def _run_users(self, task: Callable[..., Any], *arguments: Any) -> list[Any]:
        if not self._is_storage_checked and self.config.checkpoints is not None:
            task, arguments = work.checked_first, (task, *arguments)
        gang, telemetry = self._open(), self._telemetry
        with telemetry.noting_failure() if telemetry else nullcontext():
            results = gang.run_users(partial(task, *arguments))
        if telemetry is not None:
            telemetry.note_result(results)
        self._is_storage_checked = True
        return results

    def _positions(self) -> list[Sequence[int]]:
        """Each host's in the mesh. Under JAX they follow the wiring, which only the hosts know."""
        if self.config.backend == "jax":
            return self._everywhere(work.positions)
        hosts = Hosts(self.config.host_count, self.config.local_device_count)
        return list(map(hosts.devices, range(hosts.count)))

    def _paths(self) -> Paths:
        return Paths(os.getcwd(), self._home, self.config.name, self.config.is_named)

    def _everywhere(self, task: work.Work) -> list[Any]:
        gang = self._open()
        return gang.run([task] * gang.settled_config().host_count)

    def _open(self) -> Gang:
        if self._closed:
            raise FailedPreconditionError(
                f"the job {self.config.name!r} is closed: start a new one"
            )
        return self._gang


def start(
    config: str | os.PathLike[str] | Mapping[str, Any] | JobConfig,
    *,
    address: str | None = None,
    in_process: bool = False,
) -> Job:
    """Start a job's hosts and initialize its system.

    It joins the Ray at `address`, or the one that is running, or else starts a local one.
    With `in_process` there is no Ray: the hosts are threads of this process.
    """
    config = load_config(config)
    if in_process:
        _refuse_without_ray(config, address)
    paths = paths_of(config)
    return launch(config, paths, Telemetry(config, paths), address, in_process)


def paths_of(config: JobConfig) -> Paths:
    """It refuses a checkpoint directory that would not last, before Ray starts."""
    paths = Paths(str(config.folder), str(Path.home()), config.name, config.is_named)
    if config.checkpoints is not None:
        paths.for_saving(config.checkpoints.directory)
        paths.announce(config.checkpoints.directory)
    if config.output is not None:
        paths.announce(config.output)
    return paths


def launch(
    config: JobConfig, paths: Paths, telemetry: Telemetry, address: str | None, in_process: bool
) -> Job:
    """`start`, for a caller that listens to the job's events from its first."""
    with ExitStack() as cleanup, telemetry.noting_failure():
        cleanup.callback(telemetry.close)
        if in_process:
            sized = config.with_hosts(config.host_count)
            gang = ThreadGang(sized, paths, telemetry.events, telemetry.plan_outputs)
            job = Job(gang, paths, telemetry)
            announce(sized, job.topology, {host.threads for host in gang.hosts})
        else:
            from cluster.job.controller import Controller

            job = Job(
                Controller(escaped_for_ray(config), paths, address, telemetry), paths, telemetry
            )
            job.topology  # noqa: B018  (so that it can still be read once the job is closed)
        cleanup.pop_all()
    return job


def _refuse_without_ray(config: JobConfig, address: str | None) -> None:
    given = {
        "address": address,
        "env": config.env,
        "runtime_env": config.runtime_env,
        "restarts": config.restarts,
    }
    if keys := [key for key, value in given.items() if value]:
        raise InvalidArgumentError(
            f"{' and '.join(keys)} cannot apply to a job that runs in this process: leave that out"
        )
