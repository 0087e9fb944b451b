"""Asynchronous execution: one thread takes a context's ops in program order.

It hands large stateless ops to the inter-op pool, and waits for them before any stateful one.

Nothing here refers to the context or its tensors, so a context that is dropped can be collected.
"""

import atexit
import copy
import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from cluster.core.errors import FailedPreconditionError
from cluster.eager.call import Call, Runner
from cluster.eager.pool import WORTH_A_THREAD, Pool

MAX_QUEUED_OPS = 256
_MAX_KEPT_FAILURES = 64
_POLL_SECONDS = 1.0
_GLANCE_SECONDS = 0.01
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class OpFailure:
    """The error of an asynchronous op, and whether the program has seen it."""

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


class OpResult:
    """What one queued op gave, once `done` is set."""

    __slots__ = ("done", "failure", "followers", "is_cause", "thread", "values")

    def __init__(self, thread: threading.Thread) -> None:
        self.thread = thread
        self.done = threading.Event()
        self.values: list[Any] = []
        self.failure: OpFailure | None = None
        self.is_cause = False  # the failure is this op's own, not an input's
        self.followers: list[QueuedOp] = []  # ops that wait for this one

    def settle(self) -> None:
        """Wait, without reading the failure."""
        _wait_for(self.done.wait, self.thread)

    def wait(self) -> list[Any]:
        self.settle()
        if self.failure is not None:
            raise self.failure.read()
        return self.values


class Pending(NamedTuple):
    """Stands in for one output of a queued op."""

    outcome: OpResult
    place: int

    def wait(self) -> Any:
        return self.outcome.wait()[self.place]


class QueuedOp(NamedTuple):
    """An op that waits for its turn, with its inputs and the place for its result."""

    call: Call
    run: Runner
    inputs: list[Any]
    outcome: OpResult


class OpQueue:
    """A bounded queue of ops, and the thread that runs them in order."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._flying: deque[OpResult] = deque()  # of ops left to the pool, in program order
        self._lock = threading.Lock()
        # SimpleQueue.put is safe inside a finalizer, which Queue.put is not.
        self._jobs: SimpleQueue[QueuedOp | OpResult | None] = SimpleQueue()
        self._room = threading.Semaphore(MAX_QUEUED_OPS)
        self._failures: list[OpFailure] = []
        self._state_failure: OpFailure | None = None
        self._skipped = 0
        self._thread = threading.Thread(target=self._serve, name="podslice-ops", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, call: Call, run: Runner, inputs: list[Any]) -> list[Pending]:
        """Queue an op whose inputs are values or `Pending`. Waits while the queue is full."""
        outcome = self._reserve()
        self._jobs.put(QueuedOp(call, run, inputs, outcome))
        return [Pending(outcome, place) for place in range(len(call.output_dtypes))]

    def sync(self) -> None:
        outcome = self._reserve()
        self._jobs.put(outcome)
        outcome.wait()

    def close(self, timeout: float | None = None) -> None:
        """Finish the queued ops, and log the errors that nobody read."""
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)
            if not self._thread.is_alive():
                atexit.unregister(self.close)

    def _reserve(self) -> OpResult:
        _wait_for(lambda seconds: self._room.acquire(timeout=seconds), self._thread)
        return OpResult(self._thread)

    def _serve(self) -> None:
        while self._serve_one():  # in a frame of its own, so that an idle thread holds no arrays
            pass
        if (failure := self._recover()) is not None:
            failure.log_if_unseen()

    def _serve_one(self) -> bool:
        try:
            job = self._jobs.get(timeout=_GLANCE_SECONDS if self._flying else None)
        except Empty:
            self._land(wait=False)  # so that an idle queue lets go of their results
            return True
        if not isinstance(job, QueuedOp):
            self._land(wait=True)
            if job is not None:
                job.failure = self._recover()
                self._finish(job)
            return job is not None
        outcome = job.outcome
        if job.call.signature.is_stateful:
            self._land(wait=True)
            if self._state_failure is None:
                _run(job)
                self._keep_failure(outcome)
                self._note_state_failure(outcome.failure)
            else:
                self._skipped += 1
                outcome.failure = self._state_failure
            self._finish(outcome)
            return True
        self._flying.append(outcome)
        if self._pool.size == 1 or not (self._follows(job) or self._hands_over(job)):
            self._run_with_followers(job)
        self._land(wait=False)
        return True

    def _follows(self, job: QueuedOp) -> bool:
        """If an input is not ready, leave the op to the thread that is making that input."""
        with self._lock:
            for value in job.inputs:
                if type(value) is Pending and not value.outcome.done.is_set():
                    value.outcome.followers.append(job)
                    return True
        return False

    def _hands_over(self, job: QueuedOp) -> bool:
        nbytes = sum(getattr(_value(each), "nbytes", 0) for each in job.inputs)
        task = partial(self._run_with_followers, job)
        return nbytes >= WORTH_A_THREAD and self._pool.submit(task)

    def _run_with_followers(self, job: QueuedOp) -> None:
        ready = [job]
        while ready:
            job = ready.pop()
            _run(job)
            for each in self._finish(job.outcome):
                if not self._follows(each) and not (ready and self._hands_over(each)):
                    ready.append(each)

    def _finish(self, outcome: OpResult) -> list[QueuedOp]:
        with self._lock:
            outcome.done.set()
            followers, outcome.followers = outcome.followers, []
        self._room.release()
        return followers

    def _land(self, *, wait: bool) -> None:
        """Take note of finished ops in program order, so that the first error is the same one."""
        while self._flying and (wait or self._flying[0].done.is_set()):
            outcome = self._flying.popleft()
            outcome.done.wait()
            self._keep_failure(outcome)

    def _keep_failure(self, outcome: OpResult) -> None:
        if outcome.failure is not None and outcome.is_cause:
            if len(self._failures) < _MAX_KEPT_FAILURES:
                self._failures.append(outcome.failure)
            else:
                outcome.failure.log_if_unseen()

    def _note_state_failure(self, failure: OpFailure | None) -> None:
        """After a lost assignment a read would give a stale number, so it must fail as well."""
        if failure is not None and self._state_failure is None:
            self._state_failure = failure
            failure.error.add_note("A stateful op failed, so later ones fail too until sync().")
            # The skipped op may have consumed a failure that an earlier sync() already reported.
            if not any(failure is known for known in self._failures):
                self._failures.append(OpFailure(failure.error))

    def _recover(self) -> OpFailure | None:
        failures, self._failures, self._state_failure = self._failures, [], None
        if self._skipped:
            _log.warning("%d stateful ops were skipped after an earlier one failed", self._skipped)
            self._skipped = 0
        for failure in failures[1:]:
            failure.log_if_unseen()
        return failures[0] if failures else None


def _value(value: Any) -> Any:
    """A settled input's value, or None if it failed."""
    if type(value) is not Pending:
        return value
    return None if value.outcome.failure else value.outcome.values[value.place]


def _run(job: QueuedOp) -> None:
    outcome = job.outcome
    for value in job.inputs:
        if type(value) is Pending and value.outcome.failure is not None:
            outcome.failure = value.outcome.failure
            return
    try:
        outcome.values = job.run([_value(each) for each in job.inputs])
    except BaseException as error:
        outcome.failure, outcome.is_cause = OpFailure(error), True


def _wait_for(attempt: Callable[[float], bool], thread: threading.Thread) -> None:
    while not attempt(_POLL_SECONDS):
        if not thread.is_alive() and not attempt(0):
            raise FailedPreconditionError(
                "this asynchronous context was closed, or belongs to the parent of a forked "
                "process: make a new Context"
            )
