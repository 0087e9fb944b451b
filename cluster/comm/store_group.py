"""A group whose messages pass through a key-value store, such as JAX's or PyTorch's.

It uses none of the program's own collectives, so a save thread can run beside them. Every message
goes to or from rank 0, which therefore knows who is missing, and tells the others.
A rank that has joined a call sends heartbeats until it ends, so the timeout is on silence alone.
"""

import pickle
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Protocol, TypeVar

from cluster.comm.group import Group
from cluster.core import wording
from cluster.core.errors import DeadlineExceededError, Error, FailedPreconditionError

T = TypeVar("T")
_PART_BYTES = 2 << 20  # under what either store takes in one value
_FAREWELL_SECONDS = 10.0


class Store(Protocol):
    """Keys that every rank can reach. It raises UnavailableError once its server has gone."""

    def put(self, key: str, value: bytes) -> None: ...

    def take(self, key: str, timeout: float) -> bytes | None:
        """Waits for the key and removes it. None if it is not there in time."""


class StoreGroup(Group):
    """The collectives of one call. `name` is the same on every rank, and is never used again."""

    def __init__(self, store: Store, name: str, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size = rank, size
        self._store, self._name, self._timeout = store, name, timeout
        self._gathers = self._scatters = 0
        self._broken: Error | None = None
        self._absent: set[int] = set()  # ranks that will not say goodbye
        self._is_over, self._has_left = threading.Event(), False

    def gather(self, signature: str, value: T) -> list[T]:
        self._check()
        if not self._gathers:
            threading.Thread(target=self._beat, name="podslice-heartbeat", daemon=True).start()
        self._gathers += 1
        if self.rank != 0:
            self._send(f"up/{self._gathers}/{self.rank}", (signature, value))
            return []
        deadline, heard = time.monotonic() + self._timeout, {}
        for rank in range(1, self.size):
            key = f"up/{self._gathers}/{rank}"
            heard[rank] = self._await(key, f"beat/up/{rank}", deadline - time.monotonic())
        self._absent.update(rank for rank, each in heard.items() if isinstance(each, Error))
        if missing := [rank for rank, message in heard.items() if message is None]:
            self._absent.update(missing)
            self._break(self._absence(signature, missing, self._timeout))
        for rank, message in heard.items():
            if isinstance(message, Error):
                self._break(message)
            if message[0] != signature:
                self._break(_disagreement(signature, message[0], rank))
        return [value, *(theirs for _, theirs in heard.values())]

    def scatter(self, signature: str, values: Sequence[T]) -> T:
        self._join(signature)
        self._scatters += 1
        if self.rank == 0:
            for rank in range(1, self.size):
                self._send(f"down/{self._scatters}/{rank}", (signature, values[rank]))
            return values[0]
        # Twice as long, so that rank 0's word on who is missing comes first.
        message = self._await(
            f"down/{self._scatters}/{self.rank}", f"beat/down/{self.rank}", 2 * self._timeout
        )
        if message is None:
            self._break(self._absence(signature, [0], 2 * self._timeout))
        if isinstance(message, Error):
            self._break(message)
        if message[0] != signature:
            self._break(_disagreement(message[0], signature, self.rank))
        own: T = message[1]
        return own

    def on_first(self, signature: str, work: Callable[[], T]) -> T:
        self._join(signature)
        return super().on_first(signature, work)

    def deal(self, signature: str, work: Callable[[], Sequence[T]]) -> T:
        self._join(signature)
        return super().deal(signature, work)

    def leave(self, error: BaseException) -> None:
        """If all ranks raised alike, nobody reads this. If not, it spares the others a wait."""
        self._is_over.set()
        self._has_left = not self._gathers or not isinstance(error, Exception)
        if self._broken is None:
            how = f"raised {type(error).__name__}: {error}"
            left = FailedPreconditionError(f"rank {self.rank} left the call, since it {how}")
            with suppress(Error):
                if self.rank == 0:
                    self._break(left)
                self._send(f"up/{self._gathers + 1}/{self.rank}", left)

    def finish(self) -> None:
        """Rank 0 may be the store's server, so it stays until the others have its last word."""
        self._is_over.set()
        deadline = time.monotonic() + min(_FAREWELL_SECONDS, self._timeout)
        with suppress(Error):
            if self.rank != 0:
                self._send(f"done/{self.rank}", True)
            for rank in range(1, self.size) if self.rank == 0 and not self._has_left else ():
                if rank not in self._absent:
                    self._receive(f"done/{rank}", deadline - time.monotonic())

    def _join(self, signature: str) -> None:
        """Rank 0 starts no work for a call that the others are not in, or without heartbeats."""
        if not self._gathers:
            self.gather(signature, None)
        self._check()

    def _beat(self) -> None:
        others = range(1, self.size)
        keys = (
            [f"beat/down/{rank}" for rank in others] if self.rank == 0 else [f"beat/up/{self.rank}"]
        )
        with suppress(Error):
            while not self._is_over.wait(self._timeout / 4):
                for key in keys:
                    self._send(key, True)

    def _await(self, key: str, beat: str, timeout: float) -> Any:
        """None once the sender has been silent for `timeout`, or for at most twice the group's."""
        while (message := self._receive(key, timeout)) is None and self._receive(beat, 0):
            timeout = self._timeout
        return message

    def _check(self) -> None:
        if self._broken is not None:
            raise self._broken

    def _break(self, error: Error) -> NoReturn:
        self._broken = error
        self._is_over.set()
        for rank in range(1, self.size) if self.rank == 0 else ():
            self._send(f"down/{self._scatters + 1}/{rank}", error)
        raise error

    def _absence(self, signature: str, ranks: Sequence[int], seconds: float) -> Error:
        return DeadlineExceededError(
            f"{signature} waited {seconds:g} s for {wording.numbered('rank', ranks)}, which died, "
            "is stuck, or never made the call. Every rank must make it; if one is only slow, "
            "raise `timeout`"
        )

    def _send(self, key: str, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        starts = range(_PART_BYTES, len(data), _PART_BYTES)
        for start in starts:
            self._store.put(f"{self._name}/{key}+{start}", data[start : start + _PART_BYTES])
        self._store.put(f"{self._name}/{key}", len(data).to_bytes(8) + data[:_PART_BYTES])

    def _receive(self, key: str, timeout: float) -> Any:
        if (first := self._store.take(f"{self._name}/{key}", max(timeout, 0))) is None:
            return None
        starts = range(_PART_BYTES, int.from_bytes(first[:8]), _PART_BYTES)
        rest = (self._store.take(f"{self._name}/{key}+{at}", self._timeout) for at in starts)
        return pickle.loads(b"".join([first[8:], *(part or b"" for part in rest)]))


def _disagreement(first: str, other: str, rank: int) -> Error:
    return FailedPreconditionError(
        f"rank 0 called {first}, but rank {rank} called {other}: every rank must make the same "
        "checkpoint calls, in the same order"
    )
