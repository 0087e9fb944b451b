"""What a snapshot at every step costs, and how that and a recovery grow with the job."""

import itertools
import os
import signal
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from bench.growth.tenfold import cost_of
from bench.recovery.rays import apart, ray_with
from bench.recovery.training import HOSTS, SLOT, fresh_state
from bench.report import table
from bench.results import duration
from cluster import start
from cluster.core.ray_internals import stored_bytes

BLOCKS, BLOCK_STEPS, _WARM_UP = 8, 3, 40
SIZES = ((2, 64), (2, 640), (16, 512))  # hosts, and MiB in all
_WARM_SECONDS = 1.5  # for each host's standby


def _busy_steps(worker: Any) -> tuple[list[float], int]:
    """Seconds a step in blocks without and with snapshots, by turns. Also the skipped ones."""
    import jax

    state = fresh_state(worker.jax_mesh)
    update = jax.jit(lambda w: w * 0.5 + jax.numpy.tanh(w.mean()), donate_argnums=0)
    matrix = np.ones((256, 256), np.float32)

    def work(rounds: int) -> float:
        began = time.perf_counter()
        for _ in range(rounds):
            matrix @ matrix
        return time.perf_counter() - began

    for step in range(_WARM_UP):  # until the object store's pages have all been touched once
        worker.checkpoints.snapshot(step, state)
        worker._current.get().snapshotter.wait()
    rounds, seconds, skipped = worker.broadcast(int(4000 / work(4000))), [], 0
    steps = itertools.count(_WARM_UP)
    for block in range(-2, 2 * BLOCKS):
        began = time.perf_counter()
        for _ in range(BLOCK_STEPS):
            state = {"w": update(state["w"]).block_until_ready()}
            if block % 2:
                skipped += not worker.checkpoints.snapshot(next(steps), state)
            work(rounds)
        worker.barrier()
        seconds.append((time.perf_counter() - began) / BLOCK_STEPS)
    return seconds[2:], skipped


def _overhead(folder: Path, nodes: int) -> list[str]:
    keys = {"hosts": HOSTS, "backend": "jax", "resources": SLOT}
    with (
        ray_with(nodes, 0 if nodes else HOSTS),
        start({**keys, "checkpoints": {"directory": str(folder)}}) as job,
    ):
        seconds, skipped = job.run(_busy_steps)[0]
    plain, guarded = seconds[::2], seconds[1::2]
    cost = median(ours / bare for ours, bare in zip(guarded, plain, strict=True)) - 1
    cells = [duration(median(plain)), duration(median(guarded)), f"**{cost:.1%}**", str(skipped)]
    return ["2 nodes, two copies" if nodes else "1 node, one copy", *cells]


def _state(worker: Any, mebibytes: int) -> dict[str, Any]:
    def block(at: tuple[slice, ...]) -> Any:
        return np.full((at[0].stop - at[0].start, 1 << 18), at[0].start, np.float32)

    shape = (mebibytes, 1 << 18)
    return {"w": worker.variable("w", block, ("x",), shape=shape, dtype="float32").value}


def _snapshots(worker: Any, mebibytes: int) -> float:
    state, seconds = _state(worker, mebibytes), []
    for step in range(1, _WARM_UP // 2 + 1):
        worker.barrier()
        began = time.perf_counter()
        worker.checkpoints.snapshot(step, state)
        worker._current.get().snapshotter.wait()
        seconds.append(time.perf_counter() - began)
    return median(seconds[-7:])


def _recover(worker: Any, mebibytes: int, flag: Path) -> float:
    if not flag.exists():
        worker.barrier()
        if worker.index == 1:
            flag.write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        worker.barrier()
    assert worker.checkpoints.restore(_state(worker, mebibytes))[0] == _WARM_UP // 2
    worker.barrier()
    return time.time() - float(flag.read_text())


def _growth(folder: Path, hosts: int, mebibytes: int) -> list[str]:
    folder.mkdir()
    keys = {"hosts": hosts, "restarts": 1, "checkpoints": {"directory": str(folder / "run")}}
    with start(keys, address="local") as job:
        time.sleep(3 + hosts * _WARM_SECONDS)
        taken: list[float] = []
        memory = cost_of(lambda: taken.extend(job.run(_snapshots, mebibytes))).peak_bytes
        time.sleep(2)  # Ray frees objects in batches
        stored = stored_bytes()
        recovery = job.run(_recover, mebibytes, folder / "killed")[0]
    cells = [
        duration(taken[0]),
        duration(recovery),
        *(f"{n / 1e6:,.0f} MB" for n in (stored, memory)),
    ]
    return [f"{hosts} hosts, {mebibytes} MiB", *cells]


def study(folder: Path) -> str:
    costs = [apart(_overhead, folder / f"on-{nodes}", nodes) for nodes in (0, HOSTS)]
    sizes = [apart(_growth, folder / f"{hosts}-{size}", hosts, size) for hosts, size in SIZES]
    return "\n\n".join(
        [
            table(("Hosts on", "A step", "With a snapshot", "Cost", "Skipped"), costs),
            table(("Job", "Snapshot", "Recovery", "Object store", "Processes' own memory"), sizes),
        ]
    )
