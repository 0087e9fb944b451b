"""A session's infeed and outfeed: a queue of each kind for every device that has a replica."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cluster.core.dtypes import Array
from cluster.core.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
)
from cluster.graph.tpu.placing import Address

Item = Sequence[Array]
INFEED, OUTFEED = "infeed", "outfeed"
_CURES = {
    INFEED: "enqueue an item for each step, before the run or from another thread",
    OUTFEED: "run the computation first, or on another thread",
}
MOST_WAITING_BYTES = 256 << 20  # of one infeed, past which its writer waits
_POLL_SECONDS = 0.1  # so that a wait can be interrupted


class FeedQueues:
    """The infeed and outfeed queues of a session's devices.

    `is_local` says, of each device with a replica, whether this host runs that.
    """

    def __init__(self, is_local: dict[Address, bool], timeout: float) -> None:
        self.is_local, self._timeout = is_local, timeout
        self._items: dict[tuple[str, Address], deque[Item]] = defaultdict(deque)
        self._bytes: dict[tuple[str, Address], int] = defaultdict(int)
        self._changed, self._is_closed = threading.Condition(), False

    def put(self, kind: str, at: Address, item: Item) -> None:
        key = kind, at
        with self._changed:
            if kind == INFEED:
                cure = "nothing reads it: run the computation, on another thread"
                self._wait(lambda: self._bytes[key] < MOST_WAITING_BYTES, key, f"full, and {cure}")
            self._items[key].append(item)
            self._bytes[key] += sum(each.nbytes for each in item)
            self._changed.notify_all()

    def take(self, kind: str, at: Address, check: Callable[[], None] = lambda: None) -> Item:
        """`check` may end the wait, by raising."""
        key = kind, at

        def is_ready() -> bool:
            check()
            return bool(self._items[key])

        with self._changed:
            self._wait(is_ready, key, f"empty: {_CURES[kind]}")
            self._bytes[key] -= sum(each.nbytes for each in self._items[key][0])
            self._changed.notify_all()
            return self._items[key].popleft()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._items.clear()
            self._changed.notify_all()

    def _wait(self, is_ready: Callable[[], bool], key: tuple[str, Address], state: str) -> None:
        deadline = time.monotonic() + self._timeout
        while not self._changed.wait_for(lambda: self._is_closed or is_ready(), _POLL_SECONDS):
            if time.monotonic() > deadline:
                raise DeadlineExceededError(
                    f"after {self._timeout:g} s, the {key[0]} of {_described(key[1])} is {state}"
                )
        if self._is_closed:
            raise FailedPreconditionError("the session was closed")


@dataclass(frozen=True, slots=True)
class HostEnd:
    """The host's side of the queues, for an enqueue or dequeue outside the clusters."""

    queues: FeedQueues
    default: Address

    def put(self, ordinal: int, values: Item) -> None:
        if self.queues.is_local[at := self._address(ordinal)]:  # else its own host feeds it
            self.queues.put(INFEED, at, values)

    def take(self, ordinal: int) -> Item:
        return self.queues.take(OUTFEED, self._address(ordinal))

    def _address(self, ordinal: int) -> Address:
        at = self.default if ordinal < 0 else Address(self.default.task, ordinal)
        if at not in self.queues.is_local:
            raise InvalidArgumentError(
                f"no replica runs on {_described(at)}: the graph has {len(self.queues.is_local)}"
            )
        return at


def _described(at: Address) -> str:
    return f"device {at.ordinal}" + (f" of task {at.task}" if at.task else "")
