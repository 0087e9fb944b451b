"""The save task's home in the system actor, and how host 0 reaches it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import GetTimeoutError, RayTaskError

from actors import output
from actors.hosts import DEATHS
from cluster.comm.failure import LostError
from cluster.core.errors import DeadlineExceededError

if TYPE_CHECKING:
    from cluster.checkpoint.directory.lease import Holder
    from cluster.checkpoint.directory.run_directory import DirectorySpec
    from cluster.layout.hosts import Hosts
    from cluster.runtime.file_server import FileServerLink
    from cluster.runtime.save_task import SaveTask
    from cluster.runtime.transport import HostGroup

_GRACE_SECONDS = 60.0  # so that the task's own deadline, which names the late hosts, comes first


@dataclass(frozen=True, slots=True)
class Settings:
    """What the system actor makes the save task from, when it is first needed."""

    hosts: Hosts
    timeout: float
    directory: DirectorySpec | None
    holder: Holder
    memory: str
    keeper: FileServerLink | None
    office: str

    def build(self, group: HostGroup) -> SaveTask:
        from cluster.checkpoint.directory.run_directory import RunDirectory
        from cluster.runtime.save_task import SaveTask

        spec = self.directory
        directory = None if spec is None else RunDirectory(spec, self.holder, self.memory)
        return SaveTask(group, self.hosts, self.timeout, directory, self.keeper, self.office)


def call(system: Any, timeout: float, method: str, *arguments: Any) -> Any:
    """Calls a method of the `SaveTask`."""
    try:
        result, records = ray.get(
            system.save_task.remote(method, *arguments), timeout=timeout + _GRACE_SECONDS
        )
    except RayTaskError as error:
        raise error.cause from None
    except GetTimeoutError:
        raise DeadlineExceededError(
            f"the save task did not answer within hang_timeout ({timeout:g} s): "
            "check the checkpoints' storage, or allow longer"
        ) from None
    except DEATHS:
        raise LostError("the system actor, which runs the save task, died") from None
    output.replay(records)
    return result
