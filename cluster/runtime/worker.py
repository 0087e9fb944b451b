"""The object that a user's program gets on each host."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cluster.backends.backend import Backend
from cluster.checkpoint import calls
from cluster.checkpoint.checkpointer import Checkpointer
from cluster.checkpoint.distributed.renaming import Rename
from cluster.checkpoint.distributed.report import SaveReport
from cluster.checkpoint.distributed.restoring import Missing, Options
from cluster.comm.channel import END
from cluster.core import dtypes
from cluster.core.dtypes import Shape
from cluster.core.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    Naming,
)
from cluster.core.topology import Topology
from cluster.eager import Tensor
from cluster.layout import Layout, Sharding
from cluster.layout.choose import ShardingRules
from cluster.runtime.host_collectives import HostCollectives
from cluster.runtime.job_group import JobGroup
from cluster.runtime.journal import Journal
from cluster.runtime.run import CurrentRun
from cluster.spmd import MeshDevice, Variable
from cluster.spmd.local_parts import from_local_parts
from cluster.spmd.shared_blocks import compare_shared_blocks
from cluster.storage.paths import PathLike

if TYPE_CHECKING:
    import jax


class Worker(HostCollectives):
    """One host's view of a job: the first argument of every program.

    Every host calls the collective methods, in the same order. Its attributes are `index` and
    `count` (of hosts), `slice_index` and `slice_count`, `topology`, `mesh`, the eager `context`,
    in which the mesh is the device `MESH:0`, and `variables`, the named variables, which last as
    long as the workers.
    """

    def __init__(
        self,
        topology: Topology,
        device: MeshDevice,
        current: CurrentRun,
        backend: Backend,
        group: JobGroup,
        make_checkpointer: Callable[..., Checkpointer] | None,
        journal: Journal,
        open_outputs: Callable[[], Path],
    ) -> None:
        super().__init__(device.host, device.hosts, current, device.replicas)
        self.topology, self.mesh, self.context = topology, device.mesh, device.context
        self.variables = group.variables
        self._device, self._backend, self._save_group = device, backend, group
        self._journal, self._open_outputs = journal, open_outputs
        self._checkpoints = None if make_checkpointer is None else make_checkpointer(group=self)

    @property
    def checkpoints(self) -> Checkpointer:
        """The `Checkpointer` of the launch file's `checkpoints` keys. The job closes it."""
        if self._checkpoints is None:
            raise FailedPreconditionError(
                "this job has no checkpoint directory: add `checkpoints: {directory: runs/NAME}` "
                "to the launch file"
            )
        return self._checkpoints

    @property
    def jax_mesh(self) -> "jax.sharding.Mesh":
        """`mesh` for plain JAX programs: the same axes, and the same devices in the same order."""
        mesh: jax.sharding.Mesh = self._backend.jax_mesh
        return mesh

    @cached_property
    def output_dir(self) -> Path:
        """The folder for the program's own files, which end up in the run's record."""
        return self._open_outputs()

    def report(self, /, step: Any, **metrics: Any) -> None:
        """Notes a step's metrics. It waits neither for other hosts nor for the device."""
        self._journal.report(step, metrics)

    def __repr__(self) -> str:
        return f"<Worker {self.index} of {self.count} on {self.mesh}>"

    def variable(
        self,
        name: str,
        initial: Any,
        sharding: Sequence[str | None] | None = None,
        *,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
    ) -> Variable:
        """Make a named variable, replacing any that an earlier run left under that name.

        `initial` is the whole array, a tensor, or a function from a block's slices to its array.
        A function needs `shape` and `dtype`, and lets a variable outgrow one host. Without
        `sharding`, a mesh tensor keeps its layout and anything else is replicated. The variable has
        `.value` and `.assign(value)`. The same name twice in one run is an error.
        """
        declared = self._current.get().declared
        if name in declared:
            raise AlreadyExistsError(
                f"the variable {name!r} was already made or restored in this run: "
                f"use worker.variables[{name!r}], or choose another name"
            )
        if sharding is None:
            sharding = initial.layout.sharding if self._device.holds(initial) else ()
        what = f"the initial value of {name!r}"
        if callable(initial):
            if shape is None or dtype is None:
                raise InvalidArgumentError(f"{name!r} is made by a function: give shape and dtype")
            size = tuple(map(int, shape))
            with Naming("make", name):
                layout = Layout.for_shape(self.mesh, sharding, size)
                value = self._device.build(initial, size, dtypes.as_dtype(dtype), layout)
                compare_shared_blocks(self._device, self._device.shards_of(value), what)
        else:
            if dtype is not None and not isinstance(initial, Tensor):
                initial = self.context.tensor(initial, dtype)
            with Naming("make", name):
                value = self._device.distribute(initial, sharding, what)
            _check_declared(name, value, shape, dtype)
        variable = self._device.define(name, value)
        declared.add(name)
        self.variables.put_by_driver.discard(name)
        return variable

    def distribute(self, value: Any, sharding: Sequence[str | None] = ()) -> Tensor:
        """A mesh tensor from the whole array, the same on every host, or from another layout."""
        return self._device.distribute(value, sharding)

    def distribute_local(self, part: Any, sharding: Sequence[str | None]) -> Tensor:
        """A mesh tensor from this host's blocks of it, side by side in rising order. Collective."""
        return from_local_parts(self._device, part, sharding)

    def save(self, prefix: PathLike, state: Any = None) -> SaveReport:
        """Save `state`, or the named variables, and wait until it is durable. Collective."""
        return calls.save(prefix, state, group=self)

    def restore(
        self,
        path: PathLike,
        like: Any = None,
        *,
        sharding: ShardingRules = None,
        rename: Rename = None,
        cast: bool = False,
        missing: Missing = "error",
    ) -> Any:
        """`checkpoint.restore`; without `like`, it fills the named variables. Collective.

        `sharding` lays those out: "auto", or a dict from name patterns to shardings.
        """
        if like is not None and sharding is not None:
            raise InvalidArgumentError("`like` already gives the shardings: leave `sharding` out")
        return calls.restore_path(
            self._save_group, path, like, Options(rename, cast, missing, sharding=sharding)
        )

    def export(self, folder: PathLike, state: Any = None, **options: Any) -> None:
        """`checkpoint.export` of `state`, or of the named variables. Collective."""
        calls.export(folder, state, group=self, **options)

    def _begin_run(self) -> None:
        self._device.replicas.reset()
        self.variables.begin_run()

    def _end_run(self) -> None:
        """The program's last collective, in which the hosts compare what they have not yet."""
        self._device.compare_hosts(END)
        self._save_group.warn_of_skipped()

    def _put(
        self, name: str, part: Callable[..., Any], shape: Shape, dtype: Any, sharding: Sharding
    ) -> None:
        """For `job.put`, whose blocks are cut from one array and so need no comparing."""
        with Naming("make", name):
            layout = Layout.for_shape(self.mesh, sharding, shape)
            value = self._device.build(part, shape, dtypes.as_dtype(dtype), layout)
        self._device.define(name, value)
        self.variables.put_by_driver.add(name)


def _check_declared(name: str, value: Tensor, shape: Sequence[int] | None, dtype: Any) -> None:
    if (shape is not None and tuple(shape) != value.shape) or (
        dtype is not None and dtypes.as_dtype(dtype) != value.dtype
    ):
        raise InvalidArgumentError(
            f"the initial value of {name!r} is {dtypes.name_of(value.dtype)}{list(value.shape)}, "
            "which is not the shape and dtype given: only a function needs those"
        )
