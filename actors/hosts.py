"""Reaches a job's workers over Ray."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import (
    ActorUnavailableError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
)

from cluster.comm.failure import Failure, LostError, locate
from cluster.core import wording
from cluster.core.errors import DeadlineExceededError, InvalidArgumentError
from cluster.runtime.runner import HostOutcome

DEATHS = (RayActorError, OutOfMemoryError)
# These wait for disks or peers, so they are kept apart from the calls that must answer at once.
_SLOW = {"settle", "shut_down", "survey"}


def death(host: int, error: RayError) -> LostError:
    """Ray's account of a death lists guesses; this keeps what it knows."""
    if isinstance(error, OutOfMemoryError):
        how = "Ray killed it because its node ran out of memory"
    elif isinstance(error, ActorUnavailableError):
        how = "it cannot be reached, so its process or its node is gone"
    else:
        how = "its process ended. It crashed, was killed or ran out of memory; see its last output"
    lost = LostError(f"host {host} died: {how}")
    locate(lost, host)
    return lost


def answer(host: int, reference: Any) -> Any:
    """What a worker returned, or the error that it raised, without Ray's wrapping."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        raise error.cause from None
    except DEATHS as error:
        raise death(host, error) from None


def as_finished(calls: Mapping[Any, int], timeout: float | None) -> Iterator[tuple[int, Any]]:
    """Each host and its reference, as it becomes ready, until the time is up."""
    deadline = None if timeout is None else time.monotonic() + timeout
    waiting = list(calls)
    while waiting:
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        ready, waiting = wait_for_some(waiting, left)
        if not ready:
            return
        yield from ((calls[reference], reference) for reference in ready)


def wait_for_some(references: list[Any], timeout: float | None) -> tuple[list[Any], list[Any]]:
    """`ray.wait` that takes all that are ready at once, so that many hosts cost few waits."""
    ready, waiting = ray.wait(references, timeout=timeout)
    if ready and len(waiting) > 1:
        more, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=0)
        ready += more
    return ready, waiting


class HostCalls(ABC):
    """A HostGroup of worker actors."""

    count: int

    @abstractmethod
    def worker(self, host: int) -> Any: ...

    def call(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], timeout: float
    ) -> dict[int, Any]:
        calls = {}
        for host, values in arguments.items():
            worker = self.worker(host)
            entry = worker.store if method in _SLOW else worker.control
            calls[entry.remote(method, *values)] = host
        answers = {host: answer(host, ready) for host, ready in as_finished(calls, timeout)}
        if late := arguments.keys() - answers.keys():
            hosts = wording.numbered("host", late)
            raise DeadlineExceededError(f"{hosts} did not finish {method} within {timeout:g} s")
        return answers


class RayHosts(HostCalls):
    """The worker actors of one attempt, by host."""

    def __init__(self, workers: Sequence[Any]) -> None:
        self.workers = list(workers)
        self.count = len(self.workers)

    def worker(self, host: int) -> Any:
        return self.workers[host]

    def finished(self, calls: Mapping[Any, int], timeout: float) -> Iterator[tuple[int, Any]]:
        return as_finished(calls, timeout)

    def outcome(self, host: int, call: Any) -> HostOutcome:
        try:
            outcome: HostOutcome = ray.get(call)
        except RayTaskError as error:
            unsendable = f"the function's result cannot be sent to the driver: {error.cause}"
            return HostOutcome(Failure.of(InvalidArgumentError(unsendable), host))
        except DEATHS as error:
            raise death(host, error) from None
        return outcome

    def release(self, run: int | None, cause: str, host_died: bool) -> None:
        for worker in self.workers:
            worker.control.remote("abort", run, cause, host_died)
