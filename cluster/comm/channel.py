"""A numbered sequence of collectives between all hosts of one run.

In every collective each host also writes to the next host and hears from the one before. If any
two hosts disagree about a call, two neighbours do, so the disagreement cannot turn into a hang.
A wait ends when the channel is closed: after a failure or a death, or on a hang.
"""

import threading
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from cluster.comm.group import Group
from cluster.comm.mailbox import Mailbox, Message
from cluster.comm.peers import Peers, call_all
from cluster.core.callers import user_line
from cluster.core.errors import Error, FailedPreconditionError, InvalidArgumentError
from cluster.core.routes import FAN
from cluster.core.wording import by_host

T = TypeVar("T")
END = "the end of its function"
INSPECT_TIMEOUT = 20.0
_CALLS_REMEMBERED = 4096
_STRAGGLER_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class CollectiveCall:
    sequence: int
    signature: str
    line: str

    def __str__(self) -> str:
        if self.signature == END:
            return f"reached {END}"
        return f"called {self.signature}" + (f" at {self.line}" if self.line else "")


class Channel(Group):
    """One host's ordered sequence of collectives in one run."""

    def __init__(self, name: str, run: int, host: int, mailbox: Mailbox, peers: Peers) -> None:
        self.name, self.run, self.rank, self.size = name, run, host, peers.count
        self._mailbox, self._peers = mailbox, peers
        self._calls: deque[CollectiveCall] = deque(maxlen=_CALLS_REMEMBERED)
        self._sequence = 0
        self.waiting_in: CollectiveCall | None = None
        self.waited = 0.0  # seconds, for other hosts
        self._broken: Error | None = None
        self._surveys: dict[int, str] = {}
        self._surveying = threading.Lock()

    def exchange(
        self, signature: str, sends: Mapping[int, Any], sources: Collection[int]
    ) -> dict[int, Any]:
        """Send to some hosts and receive from some. Every host calls it, with one signature."""
        self._mailbox.check_open(self.run, self.name)
        if self.size == 1:
            return {}
        sequence = self._post(signature, sends)
        senders = {(self.rank - 1) % self.size, *sources}
        self.waiting_in, began = self._calls[-1], time.monotonic()
        try:
            arrived = self._mailbox.take((self.run, self.name, sequence), signature, senders)
        finally:
            self.waiting_in = None
            self.waited += time.monotonic() - began
        if any(message.signature != signature for message in arrived.values()):
            self._broken = self._disagreement(sequence)
            raise self._broken
        return {source: self._open(arrived[source]) for source in sources}

    def announce(self, signature: str) -> None:
        """Take a turn without waiting, so that a host in any other call sees the disagreement."""
        if self.size > 1:
            self._post(signature, {})

    def _post(self, signature: str, sends: Mapping[int, Any]) -> int:
        if self._broken is not None:
            raise self._broken
        sequence = self._sequence = self._sequence + 1
        self._calls.append(CollectiveCall(sequence, signature, self.line or user_line()))
        self._mailbox.pass_on_to((self.run, self.name, sequence))
        for peer, payload in {(self.rank + 1) % self.size: None, **sends}.items():
            message = Message(self.run, self.name, sequence, self.rank, signature, payload)
            self._peers.send(peer, message)
        return sequence

    def _open(self, message: Message) -> Any:
        try:
            return self._peers.open(message.payload)
        except Exception as error:
            raise InvalidArgumentError(
                f"what host {message.sender} sent in {message.signature} could not be loaded on "
                f"host {self.rank}: {error!r}. Install what it needs on every node, or send plain "
                "data"
            ) from error

    def broadcast(self, signature: str, value: T, root: int = 0) -> T:
        """Whoever has the value passes it on, so that a large one does not swamp the root."""
        place, holders = (self.rank - root) % self.size, 1
        while True:
            reach = min(holders * FAN, self.size)
            heirs = range(place + holders, reach, holders) if place < holders else ()
            sources = [(root + place % holders) % self.size] if holders <= place < reach else []
            sends = {(root + heir) % self.size: value for heir in heirs}
            [value] = self.exchange(signature, sends, sources).values() or [value]
            if (holders := reach) == self.size:
                return value

    def gather(self, signature: str, value: T) -> list[T]:
        """Every host's value on host 0, and nothing on the others."""
        if self.rank != 0:
            self.exchange(signature, {0: value}, ())
            return []
        return [value, *self.exchange(signature, {}, self._others()).values()]

    def scatter(self, signature: str, values: Sequence[T]) -> T:
        """This host's entry of host 0's `values`."""
        if self.rank == 0:
            self.exchange(signature, {peer: values[peer] for peer in self._others()}, ())
            return values[0]
        own: T = self.exchange(signature, {}, [0])[0]
        return own

    def end(self) -> None:
        """The last collective, which shows up a host that returned while others still call."""
        self.exchange(END, {}, ())

    def call_at(self, sequence: int) -> CollectiveCall | None:
        return next((call for call in list(self._calls) if call.sequence == sequence), None)

    def survey(self, sequence: int) -> str:
        """Every host's call at `sequence`. The hosts are asked once."""
        with self._surveying:
            if sequence not in self._surveys:
                calls = dict(enumerate(self._calls_at(sequence)))
                self._surveys[sequence] = by_host(calls, "  {hosts} {text}")
            return self._surveys[sequence]

    def _others(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]

    def _shared_survey(self, sequence: int) -> str:
        """Every host may want one at the same moment, so in a large job host 0 makes it for all."""
        if self.size > FAN:
            with suppress(Error):
                answers = self._peers.call(
                    "survey", {0: (self.name, sequence)}, 2 * INSPECT_TIMEOUT
                )
                return str(answers[0])
        return self.survey(sequence)

    def _calls_at(self, sequence: int) -> list[str]:
        deadline = time.monotonic() + _STRAGGLER_SECONDS
        while None in (calls := self._ask("call_at", self.name, sequence)):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return [str(call or "has not reached it yet") for call in calls]

    def _disagreement(self, sequence: int) -> Error:
        return FailedPreconditionError(
            "the hosts disagree about a collective:\n"
            + self._shared_survey(sequence)
            + "\nEvery host must make the same collective calls, in the same order. Note that "
            ".numpy() of a sharded tensor is one."
        )

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        try:
            return call_all(self._peers, method, *arguments, timeout=INSPECT_TIMEOUT)
        except Error:
            return [self._ask_one(host, method, arguments) for host in range(self.size)]

    def _ask_one(self, host: int, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return self._peers.call(method, {host: arguments}, 1.0)[host]
        except Error:
            return "does not answer"
