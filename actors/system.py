"""The system actor: a job's singleton. It initializes the system, and gives runs their turns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayTaskError

from actors.hosts import DEATHS, RayHosts, as_finished, death
from cluster.core.errors import Error, InvalidArgumentError, UnavailableError
from cluster.runtime.failure import Failure, still_busy
from cluster.runtime.system import System

NAMESPACE = "podslice"
# Runs take turns in the default group, so every host sees them in one order.
GROUPS = {"initialize": 1, "control": 1}
_STACK_SECONDS = 10.0
_ROLL_CALL_SECONDS = 5.0  # Ray takes about 2 s to find a node unreachable


@dataclass(frozen=True, slots=True)
class Outcome:
    failure: Failure | None
    results: list[Any]  # references, so that no result passes through this actor
    output_sizes: dict[int, tuple[int, int]]


class SystemActor:
    def __init__(self, status_file: str) -> None:
        self._status_file = status_file
        self._attached = False

    def attach(self, workers: Sequence[Any], planned: bytes, timeout: float) -> None:
        self._hosts = RayHosts(workers)
        self._system = System(self._hosts, planned, timeout)
        self._timeout = timeout
        self._runs = 0
        self._unfinished: dict[Any, int] = {}
        self._attached = True

    @ray.method(concurrency_group="control")
    def status(self) -> str:
        return Path(self._status_file).read_text()

    @ray.method(concurrency_group="control")
    def pid(self) -> int:
        return os.getpid()

    def _check_attached(self) -> None:
        if not self._attached:
            raise UnavailableError("the job is replacing its workers: try again")

    @ray.method(concurrency_group="initialize")
    def initialize(self) -> bytes:
        self._check_attached()
        return self._system.initialize()

    @ray.method(concurrency_group="control")
    def initializations(self) -> int:
        return self._system.initializations

    @ray.method(concurrency_group="control")
    def abort(self, cause: str) -> None:
        self._release_hosts(cause, host_died=False)

    def _release_hosts(self, cause: str, host_died: bool) -> None:
        for worker in self._hosts.workers:
            worker.control.remote("abort", self._runs, cause, host_died)

    def run(self, code: Any, work: Sequence[Any]) -> Outcome:
        """Returns when every host has finished, or as soon as one has failed."""
        self._check_attached()
        self._system.initialize()
        self._wait_for_last_run()
        self._runs += 1
        results, sizes = [], {}
        for host, worker in enumerate(self._hosts.workers):
            status, result = worker.run.remote(self._runs, code, [work[host]])
            self._unfinished[status] = host
            results.append(result)
        for host, status in as_finished(dict(self._unfinished), None):
            del self._unfinished[status]
            try:
                failure, sizes[host] = self._status(host, status)
            except RayTaskError as error:  # the result would not pickle
                failure = Failure.of(_unsendable(error.cause), host)
            if failure is not None:
                self._release_hosts(failure.summary(), host_died=False)
                self._look_for_deaths()
                return Outcome(failure, [], sizes)
        return Outcome(None, results, sizes)

    def _status(self, host: int, status: Any) -> Any:
        try:
            return ray.get(status)
        except DEATHS as error:
            lost = death(host, error)
            self._system.void(str(lost))
            self._release_hosts(str(lost), host_died=True)
            raise lost from None

    def _look_for_deaths(self) -> None:
        """Under JAX, or in a save, a peer's death may first show as an exception."""
        roll_call = {
            worker.control.remote("progress"): i for i, worker in enumerate(self._hosts.workers)
        }
        for host, answer in as_finished(roll_call, _ROLL_CALL_SECONDS):
            self._status(host, answer)

    def _wait_for_last_run(self) -> None:
        for _, status in as_finished(dict(self._unfinished), self._timeout):
            del self._unfinished[status]
        for host in self._unfinished.values():
            stack = self._hosts.call("stack", {host: ()}, _STACK_SECONDS)[host]
            raise still_busy(host, stack, self._timeout)


def _unsendable(cause: BaseException) -> Error:
    return InvalidArgumentError(f"the function's result cannot be sent to the driver: {cause}")
