"""`start`, and the `Job` that it returns."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from cluster.config import JobConfig, load_config
from cluster.core import dtypes, wording
from cluster.core.dtypes import Array
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from cluster.core.topology import Topology, describe
from cluster.layout import Layout
from cluster.layout.choose import ShardingRules
from cluster.layout.hosts import Hosts
from cluster.runtime import work
from cluster.runtime.host import job_mesh
from cluster.runtime.in_process import ThreadGang
from cluster.runtime.paths import Paths
from cluster.runtime.save_task import SaveReport
from cluster.runtime.worker import Worker

log = logging.getLogger("podslice")


class Gang(Protocol):
    """A job's hosts and their coordinator."""

    def initialize(self) -> bytes: ...

    def run(self, work: Sequence[work.Work]) -> list[Any]: ...

    def close(self) -> None: ...


class Job:
    """A running job. It can be passed to Ray tasks and actors; only the original can close it."""

    def __init__(self, config: JobConfig, gang: Gang, paths: Paths) -> None:
        self.config, self.mesh = config, job_mesh(config)
        self._gang: Gang | None = gang
        self._home = paths.home
        self.topology = self.initialize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Job {self.config.name!r} on {self.mesh}{'' if self._gang else ', closed'}>"

    def initialize(self) -> Topology:
        """The system's topology. `start` has initialized it, so this costs one call."""
        return Topology.from_bytes(self._open().initialize())

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call `function(worker, ...)` on every host, and return the results by host."""
        if not callable(function):
            raise InvalidArgumentError(f"job.run takes a function of a worker, not {function!r}")
        return self._everywhere(partial(work.call, function, args, kwargs))

    def run_program(self) -> list[Any]:
        """Run the launch file's `program` with its `args`."""
        if self.config.program is None:
            raise InvalidArgumentError("the job has no program: add `program: train.py:main`")
        return self._everywhere(work.program)

    def put(self, name: str, array: Any, sharding: Sequence[str | None] = ()) -> None:
        """Make or replace a named variable. Each host is sent only its own blocks."""
        whole = dtypes.as_array(array)
        layout = Layout.for_shape(self.mesh, sharding, whole.shape)
        hosts = Hosts(self.config.host_count, self.config.local_device_count)
        make = partial(work.put, name, whole.shape, whole.dtype, layout.sharding)
        parts = (work.cut(whole, layout, hosts.devices(host)) for host in range(hosts.count))
        self._open().run([partial(make, held) for held in parts])

    def get(self, name: str) -> Array:
        """A named variable's whole array."""
        return work.join(self._everywhere(partial(work.get, name)))

    def save(self, prefix: str | os.PathLike[str]) -> SaveReport:
        """Save every named variable, and return once the checkpoint is durable."""
        paths = self._paths()
        paths.announce(prefix)
        report: SaveReport = self.run(Worker.save, paths.for_writing(prefix))[0]
        return report

    def restore(self, path: str | os.PathLike[str], sharding: ShardingRules = None) -> None:
        """Make a named variable of every tensor there. No variable changes if this fails."""
        self.run(Worker.restore, self._paths().for_reading(path), sharding=sharding)

    def close(self) -> None:
        """Wait for saves under way, then free everything. A repeat does nothing."""
        gang, self._gang = self._gang, None
        if gang is not None:
            gang.close()

    def _paths(self) -> Paths:
        return Paths(os.getcwd(), self._home, self.config.name)

    def _everywhere(self, task: work.Work) -> list[Any]:
        return self._open().run([task] * self.config.host_count)

    def _open(self) -> Gang:
        if self._gang is None:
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
    _refuse_unimplemented(config)
    paths = Paths(str(config.folder), str(Path.home()), config.name)
    if config.checkpoints is not None:
        paths.announce(config.checkpoints.directory)
    gang: Gang
    if in_process:
        _refuse_without_ray(config, address)
        gang = local = ThreadGang(config, paths)
        threads = {host.threads for host in local.hosts}
    else:
        from cluster.job.launch import launch

        gang, threads = launch(config, paths, address)
    try:
        job = Job(config, gang, paths)
    except BaseException:
        gang.close()
        raise
    axes = ", ".join(f"{axis}={size}" for axis, size in job.mesh.axes.items())
    hosts = wording.count(config.host_count, "virtual host")
    where = f"{hosts} of {wording.count(config.local_device_count, 'device')}"
    if config.slice:
        where = f"the virtual slice {config.slice} ({describe(job.topology)})"
    log.info("%s is up on %s, with the mesh %s", config.name, where, axes)
    log.info("each host has %s", ", or ".join(sorted(map(str, threads))))
    return job


def _refuse_unimplemented(config: JobConfig) -> None:
    asked = {
        "backend": config.backend != "numpy",
        "platform": config.platform != "cpu",
        "restarts": config.restarts,
    }
    if keys := [key for key, value in asked.items() if value]:
        raise UnimplementedError(
            f"this version of podslice has only the default of {', '.join(keys)}: leave that out"
        )


def _refuse_without_ray(config: JobConfig, address: str | None) -> None:
    given = {"address": address, "env": config.env, "runtime_env": config.runtime_env}
    if keys := [key for key, value in given.items() if value]:
        raise InvalidArgumentError(
            f"{' and '.join(keys)} cannot apply to a job that runs in this process: leave that out"
        )
