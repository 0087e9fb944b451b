"""How hosts are reached. `actors` implements this over Ray, and `in_process` with threads."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from cluster.runtime.file_server import FileServerLink
    from cluster.runtime.save_task import SaveReport, SaveRequest


class Message(NamedTuple):
    """One host's share of one collective."""

    run: int
    channel: str
    sequence: int
    sender: int
    signature: str
    payload: Any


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


class Transport(HostGroup, Protocol):
    """Every host of a job, as one of them sees the others."""

    @property
    def keeper(self) -> "FileServerLink | None":
        """None if every host is on the driver's node."""
        ...

    @property
    def shares_memory(self) -> bool:
        """Whether a peer gets the very payload that was sent, and not a copy."""
        ...

    def send(self, host: int, message: Message) -> None:
        """Put `message` in that host's mailbox, without waiting for that host."""
        ...

    def open(self, payload: Any) -> Any:
        """What was sent, from the payload of a message in the mailbox."""
        ...

    def run_save_task(self, request: "SaveRequest") -> "SaveReport": ...

    def ask_directory(self, method: str, *arguments: Any) -> Any:
        """Call a method of the job's `RunDirectory`, which lives with the save task."""
        ...


def call_all(hosts: HostGroup, method: str, *arguments: Any, timeout: float) -> list[Any]:
    answers = hosts.call(method, dict.fromkeys(range(hosts.count), arguments), timeout)
    return [answers[host] for host in range(hosts.count)]
