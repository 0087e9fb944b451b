"""Asynchronous execution: one thread runs a context's kernels in program order.

Nothing here refers to the context or its tensors, so a context that is dropped can be collected.
"""

import atexit
import copy
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from cluster.core.errors import FailedPreconditionError
from cluster.eager.call import Call
from cluster.eager.resources import ResourceManager

MAX_QUEUED_OPS = 256
_MAX_KEPT_FAILURES = 64
_POLL_SECONDS = 1.0
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Failure:
    error: BaseException
    seen: bool = False

    def read(self) -> BaseException:
        """A copy to raise: the error itself would gather its readers' frames and keep them."""
        self.seen = True
        try:
            error = copy.copy(self.error)
        except TypeError:
            return self.error
        error.__cause__ = self.error.__cause__
        return error.with_traceback(self.error.__traceback__)

    def log_if_unseen(self) -> None:
        if not self.seen:
            self.seen = True
            kind = type(self.error).__name__
            _log.error("an asynchronous op failed and nobody read it: %s: %s", kind, self.error)


class Outcome:
    """What one queued op gave, once `done` is set."""

    __slots__ = ("done", "failure", "thread", "values")

    def __init__(self, thread: threading.Thread) -> None:
        self.thread = thread
        self.done = threading.Event()
        self.values: list[Any] = []
        self.failure: Failure | None = None

    def wait(self) -> list[Any]:
        _wait_for(self.done.wait, self.thread)
        if self.failure is not None:
            raise self.failure.read()
        return self.values


class Pending(NamedTuple):
    """Stands in for one output of a queued op."""

    outcome: Outcome
    place: int

    def wait(self) -> Any:
        return self.outcome.wait()[self.place]


class OpQueue:
    def __init__(self, resources: ResourceManager) -> None:
        self._resources = resources
        # SimpleQueue.put is safe inside a finalizer, which Queue.put is not.
        self._jobs: SimpleQueue[tuple[Call | None, list[Any], Outcome] | None] = SimpleQueue()
        self._room = threading.Semaphore(MAX_QUEUED_OPS)
        self._failures: list[Failure] = []
        self._state_failure: Failure | None = None
        self._skipped = 0
        self._thread = threading.Thread(target=self._serve, name="podslice-ops", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, call: Call, inputs: list[Any]) -> list[Pending]:
        """Queue an op whose inputs are values or `Pending`. Waits while the queue is full."""
        outcome = self._put(call, inputs)
        return [Pending(outcome, place) for place in range(len(call.output_dtypes))]

    def sync(self) -> None:
        self._put(None, []).wait()

    def close(self, timeout: float | None = None) -> None:
        """Finish the queued ops, and log the errors that nobody read."""
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)
            if not self._thread.is_alive():
                atexit.unregister(self.close)

    def _put(self, call: Call | None, inputs: list[Any]) -> Outcome:
        _wait_for(lambda seconds: self._room.acquire(timeout=seconds), self._thread)
        outcome = Outcome(self._thread)
        self._jobs.put((call, inputs, outcome))
        return outcome

    def _serve(self) -> None:
        while self._serve_one():  # in a frame of its own, so that an idle thread holds no arrays
            pass
        if (failure := self._recover()) is not None:
            failure.log_if_unseen()

    def _serve_one(self) -> bool:
        job = self._jobs.get()
        if job is None:
            return False
        call, inputs, outcome = job
        if call is None:
            outcome.failure = self._recover()
        else:
            outcome.failure = self._run(call, inputs, outcome)
            if call.signature.is_stateful:
                self._note_state_failure(outcome.failure)
        outcome.done.set()
        self._room.release()
        return True

    def _run(self, call: Call, inputs: list[Any], outcome: Outcome) -> Failure | None:
        if self._state_failure is not None and call.signature.is_stateful:
            self._skipped += 1
            return self._state_failure
        values = []
        for value in inputs:
            if type(value) is Pending:
                if value.outcome.failure is not None:
                    return value.outcome.failure
                value = value.outcome.values[value.place]
            values.append(value)
        try:
            outcome.values = call.run(np, values, self._resources)
        except BaseException as error:
            failure = Failure(error)
            if len(self._failures) < _MAX_KEPT_FAILURES:
                self._failures.append(failure)
            else:
                failure.log_if_unseen()
            return failure
        return None

    def _note_state_failure(self, failure: Failure | None) -> None:
        """After a lost assignment a read would give a stale number, so it must fail as well."""
        if failure is not None and self._state_failure is None:
            self._state_failure = failure
            failure.error.add_note("A stateful op failed, so later ones fail too until sync().")
            # The skipped op may have consumed a failure that an earlier sync() already reported.
            if not any(failure is known for known in self._failures):
                self._failures.append(Failure(failure.error))

    def _recover(self) -> Failure | None:
        failures, self._failures, self._state_failure = self._failures, [], None
        if self._skipped:
            _log.warning("%d stateful ops were skipped after an earlier one failed", self._skipped)
            self._skipped = 0
        for failure in failures[1:]:
            failure.log_if_unseen()
        return failures[0] if failures else None


def _wait_for(attempt: Callable[[float], bool], thread: threading.Thread) -> None:
    while not attempt(_POLL_SECONDS):
        if not thread.is_alive() and not attempt(0):
            raise FailedPreconditionError(
                "this asynchronous context was closed, or belongs to the parent of a forked "
                "process: make a new Context"
            )
