"""A quicker way to the hosts that one writes to often: as the items of a call that they make.

An item costs Ray less than a call does. A stream holds a thread at each end, so a host has only a
few, and only while they are busy. Whatever no stream takes goes as a call.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

import ray
from ray.exceptions import RayError

from cluster.core.errors import DeadlineExceededError

MOST_STREAMS = 3  # to the hosts that follow this one, so none gets more than that either
_CALLS_BEFORE_STREAMING = 16
_MOST_ITEMS = 10_000  # Ray keeps a note of each until the stream ends
_IDLE_SECONDS = 2.0
_POLL_SECONDS = 0.5  # a thread can be interrupted only between waits

# Each item comes with a place for the answer: whether Ray took it.
_Waiting: TypeAlias = SimpleQueue[tuple[Any, SimpleQueue[bool]]]


class Streams:
    """The writing ends. `invite` asks a peer to call for `items`."""

    def __init__(
        self, host: int, count: int, invite: Callable[[int], None], timeout: float
    ) -> None:
        self._near = {(host + step) % count for step in range(1, MOST_STREAMS + 1)}
        self._invite, self._timeout = invite, timeout
        self._lock = threading.Lock()
        self._open: dict[int, _Waiting] = {}
        self._calls: Counter[int] = Counter()

    def write(self, peer: int, item: Any) -> bool:
        """Whether a stream took it. Either way, nothing reads `item` once this has returned.

        A program that went on sooner could change its arrays, and keep the GIL from the stream.
        """
        if peer not in self._near:
            return False
        answer: SimpleQueue[bool] = SimpleQueue()
        with self._lock:
            if peer not in self._open:
                self._calls[peer] += 1
                if self._calls[peer] == _CALLS_BEFORE_STREAMING:
                    self._invite(peer)
                return False
            self._open[peer].put((item, answer))
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            with suppress(Empty):
                return answer.get(timeout=_POLL_SECONDS)
        raise DeadlineExceededError(
            f"Ray did not take a message for host {peer} within hang_timeout "
            f"({self._timeout:g} s): check that its object store has room, or allow longer"
        )

    def items(self, peer: int) -> Iterator[Any]:
        waiting = self._open[peer] = SimpleQueue()
        unanswered = []
        try:
            with suppress(Empty):
                for _ in range(_MOST_ITEMS):
                    item, answer = waiting.get(timeout=_IDLE_SECONDS)
                    unanswered.append(answer)
                    yield item
                    del item
                    unanswered.pop().put(True)
        finally:  # also when Ray drops the stream, as it does if it cannot store an item
            with self._lock:
                del self._open[peer], self._calls[peer]
            while not waiting.empty():
                unanswered.append(waiting.get()[1])
            for answer in unanswered:
                answer.put(False)


def listen(stream: Any, deliver: Callable[[Any], None]) -> None:
    """The reading end. It ends with the stream, or with the writer's process."""

    def read() -> None:
        with suppress(RayError):  # the system actor reports a death, and releases whoever waits
            for item in stream:
                deliver(ray.get(item))
                del item

    threading.Thread(target=read, name="podslice-stream", daemon=True).start()
