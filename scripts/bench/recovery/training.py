"""One training loop under JAX, as podslice and as Ray Train with Orbax run it."""

import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray

from cluster import start

HOSTS, STEP_SECONDS, SAVE_EVERY = 2, 0.4, 20
SHAPE = (4096, 4096)  # of float32: 64 MiB
SLOT = {"slot": 1}


class Line(NamedTuple):
    """A host has finished a step."""

    time: float
    step: int
    host: int
    pid: int
    node: str


def read_log(folder: Path) -> list[Line]:
    rows = (line.split() for line in (folder / "log").read_text().split("\n")[:-1])
    return [Line(float(at), int(step), int(host), int(pid), n) for at, step, host, pid, n in rows]


def fresh_state(mesh: Any) -> dict[str, Any]:
    import jax

    rows = jax.NamedSharding(mesh, jax.P("x"))
    return {"w": jax.jit(lambda: jax.numpy.ones(SHAPE), out_shardings=rows)()}


def _loop(
    host: int, folder: Path, steps: range, state: Any, after: Callable[[int, Any], None]
) -> None:
    """A step is an update with an all-reduce, and then a sleep for the rest of its time."""
    import jax

    update = jax.jit(lambda w: w * 0.5 + jax.numpy.tanh(w.mean()), donate_argnums=0)
    node = ray.get_runtime_context().get_node_id()
    for step in steps:
        began = time.monotonic()
        state = {"w": update(state["w"]).block_until_ready()}
        time.sleep(max(STEP_SECONDS - (time.monotonic() - began), 0))
        with open(folder / "log", "a") as log:
            log.write(f"{time.time()} {step} {host} {os.getpid()} {node}\n")
        after(step, state)


def _on_podslice(worker: Any, folder: Path, last: int) -> None:
    def after(step: int, state: Any) -> None:
        worker.report(step)
        worker.checkpoints.snapshot(step, state)
        if step % SAVE_EVERY == 0:
            worker.checkpoints.save(step, state)

    done, state = worker.checkpoints.restore(fresh_state(worker.jax_mesh))
    _loop(worker.index, folder, range(done + 1, last + 1), state, after)


def podslice(folder: Path, last: int) -> None:
    kept = {"directory": str(folder / "run"), "keep": 2}
    keys = {"hosts": HOSTS, "backend": "jax", "restarts": 100, "resources": SLOT}
    with start({**keys, "checkpoints": kept}) as job:
        job.run(_on_podslice, folder, last)


def _on_ray_train(folder: Path, last: int) -> None:
    import jax
    import orbax.checkpoint as ocp
    from ray.train import collective, get_context

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    host, port = get_context().get_world_rank(), collective.broadcast_from_rank_zero(port)
    jax.distributed.initialize(
        f"127.0.0.1:{port}", HOSTS, host, cluster_detection_method="deactivate"
    )
    state = fresh_state(jax.sharding.Mesh(jax.devices(), ("x",)))
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(folder / "run", options=options) as manager:

        def after(step: int, state: Any) -> None:
            if step % SAVE_EVERY == 0:
                manager.save(step, args=ocp.args.StandardSave(state))

        if done := manager.latest_step() or 0:
            state = manager.restore(done, args=ocp.args.StandardRestore(state))
        _loop(host, folder, range(done + 1, last + 1), state, after)


def ray_train(folder: Path, last: int) -> None:
    from ray import train
    from ray.train.v2.jax import JaxTrainer

    JaxTrainer(
        lambda: _on_ray_train(folder, last),
        scaling_config=train.ScalingConfig(
            num_workers=HOSTS, resources_per_worker={"CPU": 0, **SLOT}
        ),
        run_config=train.RunConfig(
            storage_path=str(folder / "results"),
            failure_config=train.FailureConfig(max_failures=100),
        ),
    ).fit()
