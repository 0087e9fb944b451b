"""A job's actors on the driver's node: the system actor, and the file server.

They serve one attempt after another, and are replaced only if they do not answer.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from actors import committer, file_server, system
from cluster.checkpoint.commit.fence import CommitFence
from cluster.checkpoint.directory.lease import Holder
from cluster.checkpoint.distributed.committer import Committer
from cluster.config import JobConfig
from cluster.job import nodes
from cluster.job.worker_pool import refusals_explained, runtime_env_of

_ANSWER_SECONDS = 3.0
_System: Any = ray.remote(concurrency_groups=system.GROUPS)(system.SystemActor)  # type: ignore[call-overload]
_FileServer: Any = ray.remote(file_server.FileServerActor)


class Services:
    """Starts, checks and replaces the system actor and the file server."""

    def __init__(self, config: JobConfig, holder: Holder, status_file: str) -> None:
        self.node, self._logs = nodes.own_node(), nodes.logs_folder()
        self._config, self._holder, self._status_file = config, holder, status_file
        self._system: Any = None
        self._file_server: Any = None

    @property
    def system(self) -> Any:
        """On the driver's node, so that it is lost only when the driver is."""
        if self._system is None:
            with refusals_explained():  # its commits need the workers' credentials and packages
                self._system = _System.options(
                    name=self._holder.id, namespace=system.NAMESPACE, **self._here()
                ).remote(self._status_file)
        return self._system

    @property
    def file_server(self) -> Any:
        """It holds nothing that outlasts a save, so Ray may replace it whenever it dies."""
        if self._file_server is None:
            self._file_server = _FileServer.options(
                max_concurrency=file_server.THREADS,
                max_restarts=-1,
                enable_task_events=False,  # a record of each chunk would crowd out all others
                **self._here(),
            ).remote()
        return self._file_server

    def new_fence(self) -> CommitFence:
        name = f"podslice-{self._holder.id}-{uuid.uuid4().hex[:8]}.fence"
        return CommitFence(str(self._logs / name), self._config.hang_timeout)

    def admit(self, fence: str | None) -> Any:
        """The call after which only the holder of `fence` may save. A save under way is dropped."""
        memory = str(self._logs / f"{self._holder.id}.podslice-contact")
        make = partial(Committer, self._holder, memory)
        return self.system.admit.remote(fence, [ray.put(make)])

    def clear(self) -> None:
        """Once an attempt's workers are gone."""
        if self._file_server is not None and not _answer(
            self._file_server.call.remote("dismiss_all")
        ):
            ray.kill(self._file_server)
            self._file_server = None
        if self._system is not None and not _answer(self._system.detach.remote(), self.admit(None)):
            self._replace_system()

    @contextmanager
    def committing(self, afterwards: str | None) -> Iterator[Callable[..., Any]]:
        """The driver's own calls of the `Committer`. `afterwards` is the fence to admit again."""
        if self._system is not None and not _answer(self._system.pulse.remote()):
            self._replace_system()
        with closing(self.new_fence()) as fence:
            self.admit(fence.path)
            try:
                yield partial(committer.call, self.system, fence.path, self._config.hang_timeout)
            finally:
                self.admit(afterwards)

    def release_directories(self) -> None:
        if self._system is not None:
            _answer(self._system.release.remote())

    def close(self) -> None:
        self.release_directories()
        for actor in filter(None, (self._system, self._file_server)):
            ray.kill(actor)

    def _replace_system(self) -> None:
        ray.kill(self._system)
        self._system = None

    def _here(self) -> dict[str, Any]:
        env = runtime_env_of(self._config)
        return {"num_cpus": 0, "runtime_env": env, "scheduling_strategy": nodes.on(self.node)}


def _answer(*calls: Any) -> bool:
    with suppress(RayError):
        ray.get(list(calls), timeout=_ANSWER_SECONDS)
        return True
    return False
