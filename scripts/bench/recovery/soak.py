"""Seeded, mixed faults against one job, which must end as an undisturbed one does.

python -m bench.recovery.soak BACKEND FOLDER [FAULTS [SEED]]
"""

import logging
import os
import random
import re
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bench.recovery.rays import add_slot, apart, ray_with
from bench.report import table
from cluster import checkpoint, ops, start
from cluster.checkpoint.tools.comparing import compare
from cluster.core.ray_internals import stored_bytes
from cluster.job.job import Job
from cluster.job.local_ray import LocalRay
from cluster.record import events

FAULTS, HOSTS, ROWS = 100, 2, 512
KINDS = ("worker", "node", "freeze", "holders", "during recovery", "SIGTERM", "system", "standby")
_OF_NODES = ("node", "holders")
_PATIENCE = 240.0
_OWN_FILES = re.compile(r"ckpt-\d+\.(index|data-\d+-of-\d+)|checkpoint|podslice\..*|record")


def train(worker: Any, folder: Path, last: int | None) -> int:
    """Up to step `last`; or else slowly, until the file `enough` appears."""
    weights = worker.distribute(np.zeros((ROWS, 256), np.float32), ("x",))
    chance = np.random.default_rng(0)
    like = {"w": weights, "mean": np.float32(0), "chance": checkpoint.Json(None)}
    step, state = worker.checkpoints.restore(like)
    if step:
        weights, chance.bit_generator.state = state["w"], state["chance"].value
    while step != last:
        step += 1
        noise = worker.distribute(chance.standard_normal((ROWS, 1), np.float32), ("x",))
        mean = ops.mean(weights)
        weights = weights + ops.tanh(noise - mean)  # it forgets no step
        random_state = checkpoint.Json(chance.bit_generator.state)
        state = {"w": weights, "mean": mean.numpy(), "chance": random_state}
        worker.report(step, mean=mean)
        if last is None:
            worker.checkpoints.snapshot(step, state)
            time.sleep(0.3)
            if worker.broadcast((folder / "enough").exists()):
                last = step
        if step % 10 == 0 or step == last:
            worker.checkpoints.save(step, state)
    return step


class Injector:
    def __init__(self, job: Job, local: LocalRay, seed: int) -> None:
        self.caused = Counter[str]()
        self._job, self._local, self._chance = job, local, random.Random(seed)
        self._heard = Counter[type]()
        self._changed = threading.Condition()

    def __call__(self, event: events.Event) -> None:
        with self._changed:
            self._heard[type(event)] += 1
            self._changed.notify_all()

    def run(self, faults: int) -> None:
        """Every kind comes once, in a seeded order. Then processes are hit more than nodes."""
        kinds = self._chance.sample(KINDS, len(KINDS))
        deck = [*KINDS, *(kind for kind in KINDS * 2 if kind not in _OF_NODES)]
        while self.caused.total() < faults:
            kinds = kinds or self._chance.sample(deck, len(deck))
            self._after(events.Metrics, lambda: None)
            time.sleep(self._chance.uniform(0, 3))
            self.caused[kind := kinds.pop()] += 1
            self._after(events.Restored, lambda: self._cause(kind))

    def _after(self, kind: type, act: Callable[[], object]) -> None:
        before = self._heard[kind]
        act()
        with self._changed:
            if not self._changed.wait_for(lambda: self._heard[kind] > before, _PATIENCE):
                raise TimeoutError(f"no {kind.__name__} came after {dict(self.caused)}")

    def _cause(self, kind: str) -> None:
        gang: Any = self._job._gang
        hosts = gang._attempt.members
        victim = self._chance.choice(hosts)
        if kind in _OF_NODES:  # with all the holders, it goes on from storage
            gone = hosts if kind == "holders" else [victim]
            for _ in gone:
                add_slot(self._local)
            for host in gone:
                self._local.kill_node(host.node)
        elif kind == "system":
            os.kill(gang._attempt.monitor._system.pid, signal.SIGKILL)
        elif kind == "during recovery":
            moment = self._chance.choice([events.Reserved, events.AttemptReady])
            self._after(moment, lambda: os.kill(victim.pid, signal.SIGKILL))
            time.sleep(self._chance.uniform(0, 0.2))
            self._kill(_workers())
        else:
            if kind == "standby":
                self._kill([p for p in _workers() if p.pid not in {h.pid for h in hosts}])
            number = {"freeze": signal.SIGSTOP, "SIGTERM": signal.SIGTERM}.get(kind, signal.SIGKILL)
            os.kill(victim.pid, number)

    def _kill(self, processes: list[psutil.Process]) -> None:
        for process in self._chance.sample(processes, min(len(processes), 1)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _workers(titles: tuple[str, ...] = ("ray::WorkerActor",)) -> list[psutil.Process]:
    """Among this process's own descendants."""
    found = psutil.Process().children(recursive=True)
    titled = []
    for process in found:
        with suppress(psutil.Error):
            titled += [process] if " ".join(process.cmdline()).startswith(titles) else []
    return titled


def _left_behind(directory: Path) -> list[str]:
    deadline = time.monotonic() + 60  # Ray ends processes, and frees objects, in its own time
    while True:
        left = [f"{size:,} bytes of objects" for size in [stored_bytes()] if size]
        left += map(str, _workers(("ray::WorkerActor", "ray::SystemActor", "ray::FileServer")))
        if not left or time.monotonic() > deadline:
            return left + [name for name in os.listdir(directory) if not _OWN_FILES.fullmatch(name)]
        time.sleep(0.5)


def soak(backend: str, folder: Path, faults: int = FAULTS, seed: int = 0) -> list[str]:
    """A row of the table. It raises if the result differs, or anything is left behind."""
    logging.basicConfig(format="%(asctime)s %(message)s")

    def job_in(name: str) -> Job:
        kept = {"directory": str(folder / name), "keep": 2}
        keys = {"hosts": HOSTS, "resources": {"slot": 1}, "heartbeat_timeout": 2}
        return start({**keys, "backend": backend, "restarts": 3 * faults, "checkpoints": kept})

    folder.mkdir(parents=True, exist_ok=True)
    with ray_with(HOSTS) as local:
        began = time.monotonic()
        with job_in("disturbed") as job, ThreadPoolExecutor(1) as thread:
            assert job._telemetry is not None
            job._telemetry.events.listen(injector := Injector(job, local, seed))
            injecting = thread.submit(injector.run, faults)
            injecting.add_done_callback(lambda _: (folder / "enough").touch())
            last = job.run(train, folder, None)[0]
            injecting.result()
            restarts = len(job._telemetry.status.restarts)
        seconds = time.monotonic() - began
        if left := _left_behind(folder / "disturbed"):
            raise AssertionError(f"left behind: {left}")
        with job_in("undisturbed") as job:
            job.run(train, folder, last)
    found = compare(*(checkpoint.open(folder / name) for name in ("undisturbed", "disturbed")))
    if not found.same:
        raise AssertionError(f"the results differ: {found}")
    counts = (injector.caused.total(), restarts, last)
    return [backend, *(f"{count:,}" for count in counts), f"{seconds:.0f} s", "yes"]


def study(folder: Path) -> str:
    rows = [apart(soak, backend, folder / backend) for backend in ("numpy", "jax")]
    return table(
        ("Backend", "Faults", "Restarts", "Steps", "Took", "Equal, and nothing left"), rows
    )


if __name__ == "__main__":
    print(*soak(sys.argv[1], Path(sys.argv[2]).absolute(), *map(int, sys.argv[3:])), sep=", ")
