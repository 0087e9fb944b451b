"""What reports cost the program, and what a long run costs the driver and `podslice show`."""

import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from bench.results import duration
from bench.suite import seconds_each
from cluster import ops, start
from cluster.core.wording import byte_size

HOSTS, METRICS, STEPS, SYNC_EVERY = 16, 10, 1_000_000, 5000


def study(folder: Path) -> str:
    return f"{_calls()}\n\n{_long_run(folder)}"


def _calls() -> str:
    def program(worker: Any) -> dict[str, float]:
        import jax

        matrix, slow = jax.numpy.ones((2000, 2000)), jax.jit(lambda a: (a @ a @ a @ a).sum())
        done = slow(matrix).block_until_ready()
        kinds = {
            "1 float": lambda: {"loss": 0.5},
            "10 floats": lambda: {f"m{n}": 0.5 for n in range(10)},
            "1 NumPy scalar": lambda: {"loss": np.float32(0.5)},
            "1 mesh tensor": lambda: {"loss": ops.mean(worker.distribute(np.ones(2)))},
            "1 JAX array": lambda: {"loss": done},
            "1 JAX array, still being computed": lambda: {"loss": slow(matrix)},
        }
        return {
            kind: median(seconds_each(partial(worker.report, 1, **make()), 500) for _ in range(7))
            for kind, make in kinds.items()
        }

    with start({}, in_process=True) as job:
        [costs] = job.run(program)
    rows = [f"| {kind} | {duration(seconds)} |" for kind, seconds in costs.items()]
    return "\n".join(["| A report of | Takes |", "| --- | --- |", *rows])


def _train(worker: Any, progress: Path) -> None:
    names = [f"metric_{n}" for n in range(METRICS)]
    noise = np.random.default_rng(worker.index).random((997, METRICS)).tolist()
    rows = [dict(zip(names, each, strict=True)) for each in noise]
    for step in range(1, STEPS + 1):
        worker.report(step, **rows[step % len(rows)] if step != STEPS // 3 else {names[0]: 50.0})
        if step % SYNC_EVERY == 0:
            worker.barrier()
            if worker.index == 0:
                with open(progress, "a") as file:
                    file.write(".")


def _long_run(folder: Path) -> str:
    record, page, progress = folder / "run", folder / "page.html", folder / "progress"
    progress.touch()
    most, ended = [0] * 4, threading.Event()

    def sample() -> None:
        while not ended.wait(0.1):
            quarter = min(4 * SYNC_EVERY * progress.stat().st_size // STEPS, 3)
            most[quarter] = max(most[quarter], psutil.Process().memory_info().rss)

    with start({"hosts": HOSTS, "output": str(record)}) as job:
        threading.Thread(target=sample).start()
        try:
            job.run(_train, progress)
        finally:
            ended.set()

    def show(*options: str) -> str:
        command, started = [sys.executable, "-m", "podslice", "show", record], time.perf_counter()
        subprocess.run([*command, *options], stdout=subprocess.DEVNULL, check=True)
        return duration(time.perf_counter() - started)

    stored = sum(file.stat().st_size for file in record.glob("metrics*"))
    cells = [", ".join(map(byte_size, most)), byte_size(stored), show(), show("--json")]
    cells += [show("--html", str(page)), byte_size(page.stat().st_size)]
    if ",50.0," not in page.read_text():
        raise ValueError("the page has lost the spike")
    head = "| The driver's memory, by quarter | Metrics | `show` | `--json` | `--html` | The page |"
    return "\n".join([head, "| --- " * 6 + "|", f"| {' | '.join(cells)} |"])
