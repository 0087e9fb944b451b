"""A job's hosts on Ray, as the driver and as any other holder of the `Job` reach them."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from actors import system, worker
from actors.hosts import as_finished
from cluster.config import JobConfig
from cluster.core import wording
from cluster.core.errors import FailedPreconditionError, UnavailableError
from cluster.job.output import Relay
from cluster.job.shipping import Shipper, put_work
from cluster.runtime.work import Work

log = logging.getLogger("podslice")


class RayGang:
    """Looks the system actor up by name, and never creates one."""

    def __init__(self, name: str, shipper: Shipper) -> None:
        self.name, self._shipper = name, shipper
        self._system: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RayGang, (self.name, self._shipper)

    def initialize(self) -> bytes:
        topology: bytes = self._ask("initialize")
        return topology

    def run(self, work: Sequence[Work]) -> list[Any]:
        if worker.serving == self.name:
            raise FailedPreconditionError(
                "a job's own workers cannot give it work, since it would wait for them: "
                "use the methods of `worker` here"
            )
        outcome = self._take_turn(work)
        if outcome.failure is not None:
            raise outcome.failure.located()
        return list(ray.get(outcome.results))

    def close(self) -> None:
        """A copy owns nothing."""

    def _take_turn(self, work: Sequence[Work]) -> system.Outcome:
        distinct = {id(each): each for each in work}
        references = {key: put_work(each) for key, each in distinct.items()}
        by_host = [references[id(each)] for each in work]
        outcome: system.Outcome = self._ask("run", self._shipper.code(), by_host)
        return outcome

    def _ask(self, method: str, *arguments: Any) -> Any:
        gone = f"the system actor of the job {self.name} is gone: the job was closed, or it died"
        if self._system is None:
            try:
                self._system = ray.get_actor(self.name, system.NAMESPACE)
            except ValueError:
                raise UnavailableError(gone) from None
        try:
            return ray.get(getattr(self._system, method).remote(*arguments))
        except RayTaskError as error:
            raise error.cause from None
        except RayActorError:
            raise UnavailableError(gone) from None


class OwnedGang(RayGang):
    """The driver's: its handles keep the actors alive, and it shows their output."""

    def __init__(
        self,
        name: str,
        config: JobConfig,
        nodes: Sequence[str],
        singleton: Any,
        workers: Sequence[Any],
        relay: Relay,
        cleanup: ExitStack,
    ) -> None:
        super().__init__(name, Shipper(str(config.folder), bool(config.program), nodes))
        self._system, self._workers, self._relay, self._cleanup = singleton, workers, relay, cleanup
        self._timeout = config.hang_timeout

    def _take_turn(self, work: Sequence[Work]) -> system.Outcome:
        try:
            outcome = super()._take_turn(work)
        except KeyboardInterrupt:
            self._system.abort.remote("the driver was interrupted")
            raise
        except UnavailableError:
            self._relay.catch_up()
            raise
        self._relay.catch_up(outcome.output_sizes if outcome.failure is None else None)
        return outcome

    def close(self) -> None:
        if not ray.is_initialized():  # the user has shut Ray down, and the actors with it
            return
        with self._cleanup:
            ending = {actor.store.remote("shut_down"): i for i, actor in enumerate(self._workers)}
            for patience, notice in (
                (5.0, "waiting for a save on %s before the job ends"),
                (self._timeout, "gave up the save on %s after hang_timeout"),
            ):
                for _, ended in as_finished(dict(ending), patience):
                    del ending[ended]
                if ending:
                    log.warning(notice, wording.numbered("host", ending.values()))
