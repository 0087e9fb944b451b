"""How snapshots reach the driver, which owns them and so makes them outlive the workers.

Ray keeps what an actor returns in its node's object store, for as long as the caller lives. So the
driver calls each host for its share, and another host, on another node, for a copy of that.
"""

import itertools
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError

from cluster.comm.failure import Failure
from cluster.core.errors import DataLossError, DeadlineExceededError

if TYPE_CHECKING:
    from cluster.checkpoint.snapshots.files import Data

_POLL_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class StoredCopy:
    """A `Copy` in Ray's object store."""

    reference: Any
    node: str
    timeout: float
    beside: Any = field(default=None, compare=False)  # an actor on its node

    def open(self) -> "Data":
        """From another node it comes as a new object, if an actor there can make one.

        Ray may look for an old one on a dead node that once had it, for 10 s at a time.
        """
        reference = self.reference
        if self.beside is not None and self.node != ray.get_runtime_context().get_node_id():
            _, reference = self.beside.copy_snapshot.remote(replace(self, beside=None))
        try:
            data: Data = ray.get(reference, timeout=self.timeout)
        except GetTimeoutError:
            why = f"did not come within hang_timeout ({self.timeout:g} s)"
        except RayError:
            why = "is gone"
        else:
            return data
        raise DataLossError(f"its copy on the node {self.node[:8]} {why}")


class Request(NamedTuple):
    number: int
    method: str
    arguments: Sequence[Any]


class Requests:
    """Host 0's calls to the driver. A driver cannot be called, so it keeps asking for them."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._numbers = timeout, itertools.count()
        self._unsent = queue.SimpleQueue[Request]()
        self._waiting: dict[int, Future[Any]] = {}
        self._turn = threading.Lock()

    def call(self, method: str, *arguments: Any) -> Any:
        with self._turn:
            answer = self._waiting[number := next(self._numbers)] = Future()
            self._unsent.put(Request(number, method, arguments))
            try:
                outcome = answer.result(self._timeout)
            except TimeoutError:
                raise DeadlineExceededError(
                    f"the driver, which keeps the snapshots, did not answer within hang_timeout "
                    f"({self._timeout:g} s)"
                ) from None
            finally:
                del self._waiting[number]
        if isinstance(outcome, Failure):
            raise outcome.original()
        return outcome

    def next(self, answered: int | None, outcome: Any) -> Request | None:
        """Takes the answer to the last request, and waits a while for another."""
        if answered is not None and (answer := self._waiting.get(answered)) is not None:
            answer.set_result(outcome)
        try:
            return self._unsent.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
