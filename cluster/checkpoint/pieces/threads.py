"""Runs file work on several threads. System calls, checksums and big copies release the GIL."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from cluster.core.limits import usable_cores
from cluster.storage.buckets import CONNECTIONS
from cluster.storage.files import is_url

T = TypeVar("T")

CORES = os.cpu_count() or 1
# At least four, since a thread that waits for the disk uses no core.
THREADS = min(max(CORES, 4), 16)
# A thread takes a span of a file at a time, so that one large tensor keeps all of them busy.
SPAN_BYTES = 8 << 20

_sharers = ContextVar("sharers", default=1)


@contextmanager
def sharing_cores(ranks: int) -> Iterator[None]:
    """For work that this many ranks on this machine do at the same time."""
    token = _sharers.set(ranks)
    try:
        yield
    finally:
        _sharers.reset(token)


def own_cores() -> int:
    """This rank's share of the machine's cores, rounded up, or the fewer that it may use."""
    return min(-(-CORES // _sharers.get()), usable_cores())


def run_all(tasks: Sequence[Callable[[], T]], threads: int = THREADS) -> list[T]:
    """The results, in order, or the first task's error. No task is running after either."""
    if min(len(tasks), threads) < 2:
        return [task() for task in tasks]
    results: list[Any] = [None] * len(tasks)
    failures: dict[int, BaseException] = {}
    # The threads share a counter, since a future for each span of a huge tensor would add up.
    positions, stop = iter(range(len(tasks))), threading.Event()
    ended = threading.Semaphore(0)  # since a join that Ctrl-C interrupts cannot be made again

    def work() -> None:
        while not stop.is_set() and (position := next(positions, None)) is not None:
            try:
                results[position] = tasks[position]()
            except BaseException as error:
                failures[position] = error
                stop.set()
        ended.release()

    # Daemons, unlike a pool's threads: Python could not exit past one that a hung disk holds.
    workers: list[threading.Thread] = []
    try:
        for _ in range(min(threads, len(tasks))):
            run = partial(copy_context().run, work)
            worker = threading.Thread(target=run, name="podslice-checkpoint", daemon=True)
            worker.start()
            workers.append(worker)
        for _ in workers:
            ended.acquire()
    finally:
        stop.set()
        for worker in workers:
            worker.join()
    if failures:
        try:
            raise failures[min(failures)]
        finally:
            failures.clear()  # or a cycle through the traceback would keep the tasks' arrays
    return results


def in_one_round_trip(path: str, tasks: Iterable[Callable[[], Any]]) -> list[Any]:
    """Small requests to the storage of `path`: all at once to a store, and in order to a disk."""
    return run_all(list(tasks), CONNECTIONS) if is_url(path) else [task() for task in tasks]
