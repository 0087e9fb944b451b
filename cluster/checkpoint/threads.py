"""Runs file work on several threads. System calls, checksums and big copies release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# At least four, since a thread that waits for the disk uses no core.
THREADS = min(max(os.cpu_count() or 1, 4), 16)
# One system call moves a chunk, which is then still in the core's cache for the checksum.
CHUNK_BYTES = 1 << 20
# A thread takes a span of a file at a time, so that one large tensor keeps all of them busy.
SPAN_BYTES = 8 << 20


def run_all(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """The results, in order. No task is running when this returns or raises."""
    if len(tasks) < 2:
        return [task() for task in tasks]
    pool = ThreadPoolExecutor(THREADS, thread_name_prefix="podslice-checkpoint")
    try:
        futures = [pool.submit(task) for task in tasks]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
