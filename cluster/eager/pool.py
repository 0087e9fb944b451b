"""A pool whose threads start on first need, and end when they have long been idle."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

# Below this many bytes of work, waking a thread and sharing the GIL cost more than they save.
WORTH_A_THREAD = 1 << 19
_IDLE_SECONDS = 10.0


class Pool:
    """A thread pool that holds no threads while it is idle."""

    def __init__(self, size: int, name: str) -> None:
        self.size, self._name = size, name
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0

    def submit(self, task: Callable[[], object]) -> bool:
        """Queue a task that never raises. False if no thread can be had, as while Python exits."""
        with self._lock:
            if self._threads <= self._unfinished and self._threads < self.size:
                try:
                    threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                    self._threads += 1
                except RuntimeError:
                    if not self._threads:
                        return False
            self._unfinished += 1
            self._tasks.put(task)
        return True

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """The results in order, or the first error in order.

        The caller works too, and waits only for items under way, so nesting cannot deadlock.
        """
        batch = _Batch(function, items)
        try:
            for _ in range(min(self.size, len(items)) - 1):
                self.submit(partial(contextvars.copy_context().run, batch.work))
            batch.work()
            return batch.finish()
        finally:
            batch.drop()

    def close(self) -> None:
        """Let idle threads end now. Later work starts new ones."""
        with self._lock:
            for _ in range(self._threads):
                self._tasks.put(None)

    def _serve(self) -> None:
        while self._serve_one():  # in a frame of its own, so that an idle thread holds no arrays
            pass

    def _serve_one(self) -> bool:
        try:
            task = self._tasks.get(timeout=_IDLE_SECONDS)
        except Empty:
            task = None
        if task is not None:
            task()
        with self._lock:
            if task is not None:
                self._unfinished -= 1
            elif self._unfinished < self._threads:
                self._threads -= 1
                return False
        return True


class _Batch:
    """Items are taken in order, so all before a failed one have been started."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self._waiting = deque((place, partial(function, item)) for place, item in enumerate(items))
        self._count = len(self._waiting)
        self._done: SimpleQueue[tuple[int, Any, BaseException | None]] = SimpleQueue()
        self._caller = threading.get_ident()
        self._failed = False

    def work(self) -> None:
        while not self._failed:
            try:
                place, task = self._waiting.popleft()
            except IndexError:
                return
            try:
                self._done.put((place, task(), None))
            except BaseException as error:
                if not isinstance(error, Exception) and threading.get_ident() == self._caller:
                    raise  # an interrupt waits for nothing
                self._failed = True
                self._done.put((place, None, error))

    def finish(self) -> list[Any]:
        started = self._count
        try:
            while self._waiting.pop():
                started -= 1
        except IndexError:
            pass
        outcomes = sorted((self._done.get() for _ in range(started)), key=lambda each: each[0])
        for _, _, error in outcomes:
            if error is not None:
                raise error
        return [result for _, result, _ in outcomes]

    def drop(self) -> None:
        self._waiting.clear()
