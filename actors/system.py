"""The system actor: a job's singleton. It initializes the system, gives runs their turns, and
commits their saves."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from actors import output, signals
from actors.hosts import RayHosts, answer, as_finished
from cluster.comm.failure import LostError
from cluster.core.collector import freeze_imports, no_full_collections
from cluster.core.errors import Error, FailedPreconditionError, UnavailableError
from cluster.runtime.runner import Outcome, Runner
from cluster.runtime.system import System

if TYPE_CHECKING:
    from actors.snapshots import StoredCopy
    from cluster.checkpoint.distributed.committer import Committer

NAMESPACE = "podslice"
WHO = "the system actor"
# Runs take turns in the default group, so every host sees them in one order.
GROUPS = {"initialize": 1, "control": 1, "saves": 1, "snapshots": 2}
_POLL_SECONDS = 1.0
_ROLL_CALL_SECONDS = 5.0  # Ray takes about 2 s to find a node unreachable


@dataclass(frozen=True, slots=True)
class RunReport:
    """What the driver hears of one run on all hosts."""

    outcome: Outcome
    results: list[Any]  # references, so that no result passes through this actor
    terminated: list[int]  # the hosts that have had SIGTERM


class SystemActor:
    """A job's singleton, on the driver's node. It outlasts the attempts."""

    def __init__(self, status_file: str) -> None:
        signals.on_sigterm()  # it must last until the workers have saved, and ends with the job
        self._status_file = status_file
        self._attached = False
        self._committer: Committer | None = None
        self._fence: str | None = None

    def attach(self, workers: Sequence[Any], planned: bytes, timeout: float) -> None:
        self._ended: Error | None = None
        self._hosts = RayHosts(workers)
        self._system = System(self._hosts, planned, timeout)
        self._runner = Runner(self._hosts, timeout, _POLL_SECONDS)
        self._attached = True

    def detach(self) -> None:
        """It answers once the last attempt's runs have ended."""
        self._attached = False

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
    def admit(self, fence: str | None, make_committer: list[Any]) -> None:
        """`make_committer` holds a reference, since loading it here would slow the start."""
        self._fence, self._make_committer = fence, make_committer
        if self._committer is not None:
            self._committer.abort()

    @ray.method(concurrency_group="saves")
    def release(self) -> None:
        """Leaves the job's directories to other writers."""
        if self._committer is not None:
            self._committer.close()

    @ray.method(concurrency_group="snapshots", num_returns=2, enable_task_events=False)
    def copy_snapshot(self, copy: StoredCopy) -> tuple[None, Any]:
        return None, copy.open()

    @ray.method(concurrency_group="snapshots")
    def write_snapshot(self, write: Callable[[], Any]) -> Any:
        return write()

    @ray.method(concurrency_group="saves")
    def commit(self, fence: str, method: str, *arguments: Any) -> tuple[Any, list[output.LogLine]]:
        if fence != self._fence:
            raise FailedPreconditionError("this save's workers have been replaced")
        if self._committer is None:
            self._committer = ray.get(self._make_committer[0])()
            freeze_imports()
        self._committer.fence = fence
        with output.recording() as records, no_full_collections():
            return getattr(self._committer, method)(*arguments), records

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
        self._runner.release(cause)

    @ray.method(concurrency_group="control")
    def end_run(self, error: Error) -> None:
        """The driver has found a hang or a frozen host, which the run itself would wait for."""
        self._end(error)

    def _end(self, error: Error) -> None:
        self._ended = error
        if isinstance(error, LostError):
            self._system.void(str(error))
        self._runner.release(str(error), host_died=isinstance(error, LostError))

    def run(self, code: Any, work: Sequence[Any]) -> RunReport:
        self._check_attached()
        self._system.initialize()
        self._ended, results = None, []

        def start(number: int, host: int) -> Any:
            outcome, result = self._hosts.worker(host).run.remote(number, code, [work[host]])
            results.append(result)
            return outcome

        try:
            outcome = self._runner.run(start, self._check_ended)
            self._check_ended()
            terminated = {host for host, each in outcome.heard.items() if each.is_terminated}
            if outcome.failure is not None:
                terminated, results = terminated | self._roll_call(), []
        except LostError as loss:
            self._end(loss)
            raise
        return RunReport(outcome, results, sorted(terminated))

    def _check_ended(self) -> None:
        if self._ended is not None:
            raise self._ended

    def _roll_call(self) -> set[int]:
        """Raises if a host is dead, and gives those that have had SIGTERM.

        Under JAX, or in a save, a peer's end may first show as an exception.
        """
        calls = {worker.pulse.remote(): i for i, worker in enumerate(self._hosts.workers)}
        answers = as_finished(calls, _ROLL_CALL_SECONDS)
        return {host for host, call in answers if answer(host, call).is_terminated}
