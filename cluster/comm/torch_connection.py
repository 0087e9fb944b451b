"""A rank's own connection to PyTorch's key-value store, served by one thread.

It polls, since the store's own wait locks the client, ignores Ctrl-C and prints when it times
out. The thread is there because no other request has a deadline.

A store can outlive a process group, with the keys of ranks that were killed, and torchrun's count
of restarts differs between nodes. So the ranks agree on a new prefix. Each draws a ticket from a
counter. Rank 0's ticket is the prefix, and it posts that beside the highest ticket that it has
seen. A rank believes only a post that has seen its own ticket, which no dead rank 0 can have made.
"""

import itertools
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from cluster.core.errors import UnavailableError

_TICKETS, _POST = "podslice/tickets", "podslice/post"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.00005, 0.05
_PUT_SECONDS = 2.0  # after which the value is still sent, but not waited for
_ANSWER_SECONDS = 10.0
_Request: TypeAlias = tuple[Callable[[], Any], Future[Any]]


class Connection:
    """For the life of one process group."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.calls = itertools.count()  # made in one order, so a number names a call on all ranks
        self._client, self._rank, self._size, self._process = store, rank, size, os.getpid()
        self._prefix: str | None = None
        self._failure: str | None = None
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._last_put: Future[Any] | None = None
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="podslice-store", daemon=True)
        self._thread.start()

    def put(self, key: str, value: bytes) -> None:
        is_behind = self._last_put is not None and not self._last_put.done()
        self._last_put = sent = self._submit(lambda: self._client.set(self._name(key), value))
        wait([sent], 0 if is_behind else _PUT_SECONDS)
        self._check()

    def take(self, key: str, timeout: float) -> bytes | None:
        started = time.monotonic()
        while True:
            self._check()
            left = started + timeout - time.monotonic()
            if self._rank == 0 or self._prefix is not None:
                answer = self._submit(partial(self._fetch, key))
                if not wait([answer], seconds := max(left, _ANSWER_SECONDS)).done:
                    raise _gone(f"it was silent for {seconds:.0f} s")
                self._check()
                if (value := answer.result()) is not None:
                    return bytes(value)
            if left <= 0:
                return None
            time.sleep(min(_pause(started), left))

    def close(self) -> None:
        """A thread that is inside PyTorch when Python ends would abort the process."""
        if os.getpid() == self._process:
            self._is_closed.set()
            self._requests.put(None)
            if threading.current_thread() is not self._thread:
                self._thread.join(_PUT_SECONDS)

    def _check(self) -> None:
        if self._failure is not None:
            raise _gone(self._failure)

    def _submit(self, work: Callable[[], Any]) -> Future[Any]:
        answer: Future[Any] = Future()
        self._requests.put((work, answer))
        return answer

    def _name(self, key: str) -> str:
        return f"podslice/{self._prefix}/{key}"

    def _fetch(self, key: str) -> Any:
        if not self._client.check([name := self._name(key)]):
            return None
        value = self._client.get(name)
        self._client.delete_key(name)
        return value

    def _serve(self) -> None:
        self._attempt(self._connect)
        started, is_posting = time.monotonic(), self._rank == 0
        while True:
            is_posting = is_posting and bool(self._attempt(self._post))
            with suppress(queue.Empty):
                request = self._requests.get(timeout=_pause(started) if is_posting else None)
                if request is None:
                    break
                request[1].set_result(self._attempt(request[0]))
        self._client = None

    def _attempt(self, work: Callable[[], Any]) -> Any:
        """After one failure the connection is of no use, and each try would print a trace."""
        try:
            return work() if self._failure is None else None
        except Exception as error:
            self._failure = str(error).partition("\n")[0]
            return None

    def _connect(self) -> None:
        self._client = client = self._client.clone()  # the program may be waiting in its own
        ticket, started = client.add(_TICKETS, 1), time.monotonic()
        if self._rank == 0:
            self._prefix = str(ticket)
        while self._prefix is None:
            prefix, seen = client.get(_POST).decode().split() if client.check([_POST]) else ("", 0)
            if int(seen) >= ticket:
                self._prefix = prefix
                client.add(self._name("joined"), 1)
            elif self._is_closed.wait(_pause(started)):
                raise ConnectionError("the process group was destroyed")

    def _post(self) -> bool:
        """Whether a rank has yet to learn the prefix."""
        if self._client.add(self._name("joined"), 0) >= self._size - 1:
            return False
        self._client.set(_POST, f"{self._prefix} {self._client.add(_TICKETS, 0)}")
        return True


def _pause(started: float) -> float:
    """It lengthens a wait by a twentieth at most."""
    return min(max((time.monotonic() - started) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)


def _gone(cause: str) -> UnavailableError:
    return UnavailableError(
        f"PyTorch's store, in rank 0 or its launcher, does not answer: {cause.rstrip('. ')}. "
        "Restart the ranks"
    )
