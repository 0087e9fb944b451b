"""What a host needs of the launch file, as plain data, so that no worker imports its parser."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cluster.backends.jax_system import Hardware
from cluster.checkpoint.directory.owner import Owner
from cluster.eager.threads import Threads
from cluster.layout import Mesh
from cluster.layout.hosts import Hosts

if TYPE_CHECKING:
    from cluster.config import JobConfig


@dataclass(frozen=True, slots=True)
class HostConfig:
    """The launch file's settings that a worker uses."""

    job_name: str
    hardware: Hardware
    mesh_axes: dict[str, int]
    folder: Path
    program: str | None
    args: dict[str, Any]
    directory: str | None  # of the checkpoints
    owner: Owner
    retention: dict[str, Any]  # the arguments of Checkpointer that say what is kept
    hang_timeout: float
    context: dict[str, Any]  # Context's arguments
    custom_devices: dict[str, tuple[str, dict[str, Any]]]  # by type: what makes it, and from what

    @classmethod
    def of(cls, config: "JobConfig") -> Self:
        each, kept = config.local_device_count, config.checkpoints
        is_counted = bool(config.slice or config.devices_per_host)
        context = config.context.model_dump()
        asked = {**config.runtime_env.get("env_vars", {}), **config.env}.get("OMP_NUM_THREADS", "")
        if not context["intra_op_threads"] and re.fullmatch("[0-9]{1,3}", asked):
            context["intra_op_threads"] = int(asked)
        return cls(
            job_name=config.job_name,
            hardware=Hardware(
                config.platform,
                config.host_count,
                each,
                config.slice,
                is_counted,
                config.slice_count,
            ),
            mesh_axes=config.mesh_axes,
            folder=config.folder,
            program=config.program,
            args=config.args,
            directory=kept.directory if kept else None,
            owner=Owner.of(
                config.program, str(config.folder), config.args, kept.may_change if kept else ()
            ),
            retention=kept.model_dump(include={"keep", "keep_every", "keep_best"}) if kept else {},
            hang_timeout=config.hang_timeout,
            context=context,
            custom_devices={k: (v.device, v.args) for k, v in config.device_configs.items()},
        )

    @property
    def hosts(self) -> Hosts:
        return Hosts(self.hardware.hosts, self.hardware.devices_each, self.hardware.slices)

    def mesh(self, host: int | None = None, local: Sequence[int] = ()) -> Mesh:
        """The job's mesh as `host` sees it, at the positions `local`. The driver has none."""
        task = f"/job:{self.job_name}/replica:0/task:{host}"
        names = [f"{task}/device:TPU:{i}" for i in range(len(local))]
        return Mesh(self.mesh_axes, name=self.job_name, local_ids=local, local_devices=names)

    def threads(self, neighbours: int) -> Threads:
        """The threads of a host in this process, as one of `neighbours` on its machine."""
        options = self.context
        width = max(self.hardware.devices_each, options["cpus"] if options["asynchronous"] else 1)
        intra, inter = options["intra_op_threads"], options["inter_op_threads"]
        return Threads.choose(intra, inter, hosts=neighbours, width=width)
