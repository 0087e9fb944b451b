"""A job's hosts on Ray, as the driver and as any other holder of the `Job` reach them."""

from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from actors import system, worker
from cluster.comm.failure import LostError
from cluster.config import JobConfig
from cluster.core.errors import FailedPreconditionError, UnavailableError
from cluster.job.shipping import Shipper, put_work
from cluster.runtime.work import Work


class RayGang:
    """Looks the system actor up by name, and never creates one."""

    def __init__(self, name: str, shipper: Shipper, config: JobConfig) -> None:
        self.name, self._shipper, self.config = name, shipper, config
        self._system: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RayGang, (self.name, self._shipper, self.config)

    def initialize(self) -> bytes:
        topology: bytes = self._answer(self._ask("initialize"))
        return topology

    def run(self, work: Sequence[Work]) -> list[Any]:
        return self._results(self._answer(self._begin_turn(work)))

    def settled_config(self) -> JobConfig:
        return self.config

    def run_users(self, work: Work) -> list[Any]:
        report = self._answer(self._begin_turn([work] * self.config.host_count))
        if report.outcome.left_early:
            raise UnavailableError(
                "the function left early, since should_stop() was true. Only the driver's own Job "
                "can start it again"
            )
        return self._results(report)

    def close(self) -> None:
        """A copy owns nothing."""

    def _begin_turn(self, work: Sequence[Work]) -> Any:
        """The call that gives the run's `RunReport`."""
        if worker.serving == self.name:
            raise FailedPreconditionError(
                "a job's own workers cannot give it work, since it would wait for them: "
                "use the methods of `worker` here"
            )
        distinct = {id(each): each for each in work}
        references = {key: put_work(each) for key, each in distinct.items()}
        return self._ask("run", self._shipper.code(), [references[id(each)] for each in work])

    def _results(self, report: system.RunReport) -> list[Any]:
        if report.outcome.failure is not None:
            raise report.outcome.failure.located()
        return list(ray.get(report.results))

    def _ask(self, method: str, *arguments: Any) -> Any:
        if self._system is None:
            try:
                self._system = ray.get_actor(self.name, system.NAMESPACE)
            except ValueError:
                raise self._gone() from None
        return getattr(self._system, method).remote(*arguments)

    def _answer(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:
            raise error.cause from None
        except RayActorError:
            self._system = None  # a later attempt's takes the same name
            raise self._gone() from None

    def _gone(self) -> LostError:
        return LostError(
            f"{system.WHO} of the job {self.name} is gone: it died, or the job was closed"
        )
