"""Takes one piece of work to every host, and hears how it went. Runs take turns."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from cluster.comm.failure import Failure, LostError
from cluster.comm.peers import HostGroup
from cluster.core.errors import DeadlineExceededError

_STACK_SECONDS = 10.0


class HostOutcome(NamedTuple):
    failure: Failure | None
    left_early: bool = False
    is_terminated: bool = False
    output_sizes: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Outcome:
    failure: Failure | None  # the first
    heard: dict[int, HostOutcome]

    @property
    def left_early(self) -> bool:
        """Because should_stop() was true."""
        return any(each.left_early for each in self.heard.values())


class RunningHosts(HostGroup, Protocol):
    """Hosts whose runs are calls that can be awaited."""

    def finished(self, calls: Mapping[Any, int], timeout: float) -> Iterator[tuple[int, Any]]:
        """Each host and its call, as it ends, until the time is up."""

    def outcome(self, host: int, call: Any) -> HostOutcome:
        """Raises LostError if the host has died."""

    def release(self, run: int, cause: str, host_died: bool) -> None:
        """Ends every host's waits in that run. It does not wait for them."""


class Runner:
    def __init__(self, hosts: RunningHosts, timeout: float, poll: float) -> None:
        self._hosts, self._timeout, self._poll = hosts, timeout, poll
        self._runs = 0
        self._unfinished: dict[Any, int] = {}

    def run(self, start: Callable[[int, int], Any], check: Callable[[], None]) -> Outcome:
        """Returns when every host has finished, or as soon as one has failed.

        `start` takes the run's number and a host, and gives the call. `check` may end the run, by
        raising, and is called every `poll` seconds.
        """
        self._wait_for_last_run()
        self._runs += 1
        heard: dict[int, HostOutcome] = {}
        try:
            for host in range(self._hosts.count):
                self._unfinished[start(self._runs, host)] = host
            while self._unfinished:
                for host, call in self._hosts.finished(dict(self._unfinished), self._poll):
                    del self._unfinished[call]
                    heard[host] = self._hosts.outcome(host, call)
                    if (failure := heard[host].failure) is not None:
                        self.release(failure.summary())
                        return Outcome(failure, heard)
                if self._unfinished:
                    check()
        except BaseException as error:
            self.release(str(error) or "the run was ended", isinstance(error, LostError))
            raise
        return Outcome(None, heard)

    def release(self, cause: str, host_died: bool = False) -> None:
        self._hosts.release(self._runs, cause, host_died)

    def _wait_for_last_run(self) -> None:
        for _, call in self._hosts.finished(dict(self._unfinished), self._timeout):
            del self._unfinished[call]
        for host in self._unfinished.values():
            stack = self._hosts.call("stack", {host: ()}, _STACK_SECONDS)[host]
            raise DeadlineExceededError(
                f"after {self._timeout:g} s, host {host} is still in the function of a run that "
                f"failed. Close this job and start a new one. The host is here:\n{stack}"
            )
