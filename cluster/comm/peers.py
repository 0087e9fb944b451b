"""How a channel reaches the other hosts."""

from collections.abc import Mapping
from typing import Any, Protocol

from cluster.comm.mailbox import Message


class HostGroup(Protocol):
    """Every host of a job."""

    @property
    def count(self) -> int: ...

    def call(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], timeout: float
    ) -> dict[int, Any]:
        """Call a method of `Host` on the given hosts at once.

        Raises the first error that a host raises, UnavailableError if one has died, and
        DeadlineExceededError, naming the hosts that did not answer, after `timeout` seconds.
        """
        ...


class Peers(HostGroup, Protocol):
    def send(self, host: int, message: Message) -> None:
        """Put `message` in that host's mailbox, without waiting for that host."""
        ...

    def open(self, payload: Any) -> Any:
        """What was sent, from the payload of a message in the mailbox."""
        ...


def call_all(hosts: HostGroup, method: str, *arguments: Any, timeout: float) -> list[Any]:
    answers = hosts.call(method, dict.fromkeys(range(hosts.count), arguments), timeout)
    return [answers[host] for host in range(hosts.count)]
