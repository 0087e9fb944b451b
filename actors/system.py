"""The system actor: a job's singleton. It initializes the system, gives runs their turns, and
runs the save task."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray.exceptions import RayTaskError

from actors import output, signals
from actors.hosts import DEATHS, RayHosts, as_finished, death
from cluster.comm.failure import Failure, LostError, still_busy
from cluster.core.collector import freeze_imports, no_full_collections
from cluster.core.errors import Error, InvalidArgumentError, UnavailableError
from cluster.runtime.system import System

if TYPE_CHECKING:
    from actors.save_task import Settings
    from cluster.runtime.save_task import SaveTask

NAMESPACE = "podslice"
WHO = "the system actor"
# Runs take turns in the default group, so every host sees them in one order.
GROUPS = {"initialize": 1, "control": 1, "saves": 1}
_POLL_SECONDS = 1.0
_STACK_SECONDS = 10.0
_ROLL_CALL_SECONDS = 5.0  # Ray takes about 2 s to find a node unreachable


class HostOutcome(NamedTuple):
    failure: Failure | None
    output_sizes: output.Offsets
    left_early: bool
    is_terminated: bool


@dataclass(frozen=True, slots=True)
class Outcome:
    failure: Failure | None
    results: list[Any]  # references, so that no result passes through this actor
    output_sizes: dict[int, output.Offsets]
    left_early: bool  # because should_stop() was true
    terminated: list[int]  # the hosts that have had SIGTERM


class SystemActor:
    def __init__(self, status_file: str) -> None:
        signals.on_sigterm()  # it must last until the workers have saved, and ends with the job
        self._status_file = status_file
        self._attached = False
        self._save_task: SaveTask | None = None

    def attach(
        self, workers: Sequence[Any], planned: bytes, timeout: float, saves: list[Any]
    ) -> None:
        """`saves` holds a reference to the `Settings`, whose imports would slow the start."""
        self._saves = saves
        self._ended: Error | None = None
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

    @ray.method(concurrency_group="control")
    def pulse(self) -> None:
        """Answers while the process runs."""

    @ray.method(concurrency_group="saves")
    def save_task(self, method: str, *arguments: Any) -> tuple[Any, list[output.Record]]:
        if self._save_task is None:
            if method == "close":
                return None, []
            settings: Settings = ray.get(self._saves[0])
            self._save_task = settings.build(self._hosts)
            freeze_imports()
        with output.recording() as records, no_full_collections():
            return getattr(self._save_task, method)(*arguments), records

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

    @ray.method(concurrency_group="control")
    def end_run(self, error: Error) -> None:
        """The driver has found a hang or a frozen host, which the run itself would wait for."""
        self._ended = error
        if isinstance(error, LostError):
            self._system.void(str(error))
        self._release_hosts(str(error), host_died=isinstance(error, LostError))

    def _release_hosts(self, cause: str, host_died: bool) -> None:
        for worker in self._hosts.workers:
            worker.control.remote("abort", self._runs, cause, host_died)

    def run(self, code: Any, work: Sequence[Any]) -> Outcome:
        """Returns when every host has finished, or as soon as one has failed."""
        self._check_attached()
        self._system.initialize()
        self._wait_for_last_run()
        self._runs += 1
        self._ended, results, heard = None, [], dict[int, HostOutcome]()
        for host, worker in enumerate(self._hosts.workers):
            status, result = worker.run.remote(self._runs, code, [work[host]])
            self._unfinished[status] = host
            results.append(result)
        failure = None
        while self._unfinished and failure is None:
            failure = self._hear_from_hosts(heard)
            if self._ended is not None:
                raise self._ended
        terminated = {host for host, each in heard.items() if each.is_terminated}
        if failure is not None:
            self._release_hosts(failure.summary(), host_died=False)
            terminated |= self._roll_call()
        return Outcome(
            failure,
            results if failure is None else [],
            {host: each.output_sizes for host, each in heard.items()},
            any(each.left_early for each in heard.values()),
            sorted(terminated),
        )

    def _hear_from_hosts(self, heard: dict[int, HostOutcome]) -> Failure | None:
        for host, status in as_finished(dict(self._unfinished), _POLL_SECONDS):
            del self._unfinished[status]
            try:
                heard[host] = self._status(host, status)
            except RayTaskError as error:  # the result would not pickle
                return Failure.of(_unsendable(error.cause), host)
            if heard[host].failure is not None:
                return heard[host].failure
        return None

    def _status(self, host: int, status: Any) -> Any:
        try:
            return ray.get(status)
        except DEATHS as error:
            lost = death(host, error)
            self._system.void(str(lost))
            self._release_hosts(str(lost), host_died=True)
            raise lost from None

    def _roll_call(self) -> set[int]:
        """Raises if a host is dead, and gives those that have had SIGTERM.

        Under JAX, or in a save, a peer's end may first show as an exception.
        """
        calls = {worker.pulse.remote(): i for i, worker in enumerate(self._hosts.workers)}
        answers = as_finished(calls, _ROLL_CALL_SECONDS)
        return {host for host, answer in answers if self._status(host, answer).is_terminated}

    def _wait_for_last_run(self) -> None:
        for _, status in as_finished(dict(self._unfinished), self._timeout):
            del self._unfinished[status]
        for host in self._unfinished.values():
            stack = self._hosts.call("stack", {host: ()}, _STACK_SECONDS)[host]
            raise still_busy(host, stack, self._timeout)


def _unsendable(cause: BaseException) -> Error:
    return InvalidArgumentError(f"the function's result cannot be sent to the driver: {cause}")
