"""A job's hosts on Ray, as the driver and as any other holder of the `Job` reach them."""

from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from actors import system, worker
from cluster.config import JobConfig
from cluster.core.errors import FailedPreconditionError
from cluster.job.shipping import Shipper, put_work
from cluster.runtime.failure import LostError
from cluster.runtime.work import Work


class RayGang:
    """Looks the system actor up by name, and never creates one."""

    def __init__(self, name: str, shipper: Shipper, config: JobConfig) -> None:
        self.name, self._shipper, self.config = name, shipper, config
        self._system: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RayGang, (self.name, self._shipper, self.config)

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

    def settled_config(self) -> JobConfig:
        return self.config

    def run_users(self, work: Work) -> list[Any]:
        return self.run([work] * self.config.host_count)

    def close(self) -> None:
        """A copy owns nothing."""

    def _take_turn(self, work: Sequence[Work]) -> system.Outcome:
        distinct = {id(each): each for each in work}
        references = {key: put_work(each) for key, each in distinct.items()}
        by_host = [references[id(each)] for each in work]
        outcome: system.Outcome = self._ask("run", self._shipper.code(), by_host)
        return outcome

    def _ask(self, method: str, *arguments: Any) -> Any:
        gone = f"the system actor of the job {self.name} is gone: it died, or the job was closed"
        if self._system is None:
            try:
                self._system = ray.get_actor(self.name, system.NAMESPACE)
            except ValueError:
                raise LostError(gone) from None
        try:
            return ray.get(getattr(self._system, method).remote(*arguments))
        except RayTaskError as error:
            raise error.cause from None
        except RayActorError:
            self._system = None  # a later generation's takes the same name
            raise LostError(gone) from None
