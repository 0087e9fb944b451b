"""Time and peak memory of a real job, at the usual size and at about ten times that."""

import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import psutil

from bench.process import EXIT_SECONDS
from bench.report import table
from bench.results import duration
from cluster import start

DEVICES_PER_HOST = 2
ROUNDS = 9  # the first few still pay for memory that the allocator keeps from then on
_SAMPLE_SECONDS = 0.1


class Case(NamedTuple):
    title: str
    hosts: int
    tensors: int
    shape: tuple[int, int]


PAIRS = (
    (Case("0.5 GB", 2, 120, (1024, 1024)), Case("5 GB", 2, 120, (10240, 1024))),
    (Case("5,000 tensors", 2, 5000, (32, 32)), Case("50,000 tensors", 2, 50000, (32, 32))),
    (Case("2 hosts", 2, 120, (128, 1024)), Case("16 hosts", 16, 120, (1024, 1024))),
)


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float


def _processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cost_of(work: Callable[[], object]) -> Cost:
    """Memory is what this process and all of Ray's hold privately, sampled as `work` runs."""
    done = threading.Event()

    def held() -> int:
        total = 0
        for process in _processes():
            with suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
        return total

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            levels.append(held())

    levels, watcher = [held()], threading.Thread(target=watch)
    watcher.start()
    started = time.perf_counter()
    try:
        work()
        seconds = time.perf_counter() - started
    finally:
        done.set()
        watcher.join()
    return Cost(seconds, max(*levels, held()))


def _block(case: Case, number: int, at: tuple[slice, ...]) -> Any:
    rows = np.arange(at[0].start, at[0].stop, dtype=np.float32)[:, None]
    return np.broadcast_to(rows + number, (len(rows), case.shape[1]))


def _declare(worker: Any, case: Case, first: int) -> None:
    for n in range(case.tensors):
        make = partial(_block, case, first + n)
        worker.variable(f"layer_{n}.weight", make, ("x",), shape=case.shape, dtype="float32")


def _check(worker: Any, case: Case) -> None:
    for n in range(case.tensors):
        shards = worker.variables[f"layer_{n}.weight"].value.payload
        for block, array in shards.blocks.items():
            if not np.array_equal(array, _block(case, n, (slice(*shards.box(block)[0]),))):
                raise ValueError(f"tensor {n} was restored with wrong values")


def measure(case: Case, folder: Path) -> list[Cost]:
    """The start, and the medians of the saves and restores after a warm-up."""
    jobs, saves, restores = [], [], []
    config = {"hosts": case.hosts, "devices_per_host": DEVICES_PER_HOST}
    starting = cost_of(lambda: jobs.append(start(config)))
    with jobs[0] as job:
        job.run(_declare, case, 0)
        for _ in range(ROUNDS + 1):
            shutil.rmtree(folder, ignore_errors=True)
            os.sync()
            saves.append(cost_of(lambda: job.save(folder / "model")))
            job.run(_declare, case, 1)  # other values, which the restore must replace
            restores.append(cost_of(lambda: job.restore(folder / "model")))
            job.run(_check, case)
        workers = list(map(psutil.Process, job.run(lambda _: os.getpid())))
    psutil.wait_procs(workers, EXIT_SECONDS)  # or their memory would count for the next case
    middles = (Cost(*map(median, zip(*each[1:], strict=True))) for each in (saves, restores))
    return [starting, *middles]


def study(folder: Path) -> str:
    lines = []
    with start({}, address="local"):  # keeps one Ray up for the jobs that are timed
        for pair in PAIRS:
            for case in pair:
                cells = [
                    f"{duration(seconds)}, {peak / 1e6:,.0f} MB"
                    for seconds, peak in measure(case, folder / "saved")
                ]
                lines.append([case.title, *cells])
    return table(("Job", "Start", "Save", "Restore"), lines)
