"""Where other hosts' messages wait until a collective takes them."""

import threading
from collections.abc import Set
from typing import Any, NamedTuple

from cluster.comm.failure import ReleasedError


class Message(NamedTuple):
    """One host's share of one collective."""

    run: int
    channel: str
    sequence: int
    sender: int
    signature: str
    payload: Any


class Mailbox:
    """The messages that have reached a host and that no collective has taken yet."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._messages: dict[tuple[int, str, int], dict[int, Message]] = {}
        self._signatures: dict[tuple[int, str, int], set[str]] = {}  # of those messages
        self._closed: dict[tuple[int, str], str] = {}
        self._reached: dict[tuple[int, str], int] = {}
        self._oldest_run = 0

    def deliver(self, message: Message) -> None:
        with self._changed:
            reached = self._reached.get((message.run, message.channel), 0)
            if message.run >= self._oldest_run and message.sequence >= reached:
                key = (message.run, message.channel, message.sequence)
                self._messages.setdefault(key, {})[message.sender] = message
                self._signatures.setdefault(key, set()).add(message.signature)
                self._changed.notify_all()

    def pass_on_to(self, key: tuple[int, str, int]) -> None:
        """Drop what has come, or will come, for the collective before this one."""
        run, channel, sequence = key
        with self._changed:
            self._reached[run, channel] = sequence
            self._messages.pop((run, channel, sequence - 1), None)
            self._signatures.pop((run, channel, sequence - 1), None)

    def take(
        self, key: tuple[int, str, int], signature: str, senders: Set[int]
    ) -> dict[int, Message]:
        """What has come when all `senders` have written, or one disagrees."""
        with self._changed:
            while True:
                self.check_open(key[0], key[1])
                arrived, signatures = self._messages.get(key, {}), self._signatures.get(key, ())
                if senders <= arrived.keys() or any(other != signature for other in signatures):
                    return self._messages.pop(key, {})
                self._changed.wait()

    def check_open(self, run: int, channel: str) -> None:
        if (cause := self._closed.get((run, channel))) is not None:
            raise ReleasedError(cause)

    def close(self, run: int, channel: str, cause: str) -> None:
        """Release whoever waits, or comes to wait, on this channel."""
        with self._changed:
            self._closed.setdefault((run, channel), cause)
            self._changed.notify_all()

    def forget_before(self, run: int) -> None:
        with self._changed:
            self._oldest_run = run
            self._messages = {key: kept for key, kept in self._messages.items() if key[0] >= run}
            self._signatures = {k: kept for k, kept in self._signatures.items() if k[0] >= run}
            self._reached = {key: kept for key, kept in self._reached.items() if key[0] >= run}
            self._closed = {key: kept for key, kept in self._closed.items() if key[0] >= run}
