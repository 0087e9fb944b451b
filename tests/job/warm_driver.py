"""Loses a node, gains one, and is driven off a third. Prints what it saw as JSON."""

import json
import logging
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import ray

from cluster import errors, start
from cluster.job.local_ray import LocalRay

folder, seen = Path(sys.argv[1]), {}
WHOLE = np.arange(1 << 18, dtype=np.float32)


def node_here():
    return ray.get_runtime_context().get_node_id()


def resume(worker):
    step, state = worker.checkpoints.restore({"w": worker.distribute(WHOLE, ("x",))})
    assert np.array_equal(state["w"].numpy(), WHOLE + step)
    return step


def take(worker, step):
    worker.checkpoints.snapshot(step, {"w": worker.distribute(WHOLE + step, ("x",))})


def too_large(worker):
    worker.checkpoints.snapshot(1, {"w": worker.distribute(np.zeros(64 << 20, "u1"), ("x",))})
    raise AssertionError("the first call has let it pass")


def until_grown(worker):
    first = step = resume(worker)
    while worker.count < 2:
        take(worker, step := step + 1)
        time.sleep(0.2)
    return first


def fail_thrice(worker):
    """Host 1 notes where it runs, and dies."""
    take(worker, resume(worker) + 1)
    worker._current.get().snapshotter.wait()
    if worker.index == 1:
        with open(folder / "places", "a") as file:
            print(node_here(), os.environ["CUDA_VISIBLE_DEVICES"], file=file)
        if len((folder / "places").read_text().splitlines()) <= 3:
            os.kill(os.getpid(), 9)
    worker.barrier()


def add_node():
    return local.add_node(num_gpus=2, resources={"slot": 1}, object_store_memory=100 << 20)


logging.basicConfig(format="%(message)s")
logging.getLogger("podslice").setLevel(logging.INFO)
# Ray's verdict on a node takes ten minutes here, so a job that waited for it would not get on.
with LocalRay(env={"RAY_health_check_failure_threshold": "200"}) as local:
    add_node(), add_node()
    os.environ.update(local.env)
    keys = {"hosts": {"min": 1, "max": 2}, "resources": {"slot": 1, "GPU": 1}, "restarts": 4}
    with start({**keys, "checkpoints": {"directory": str(folder / "run")}}) as job:
        try:
            job.run(too_large)
        except errors.ResourceExhaustedError as error:
            seen["too large"] = str(error)
        job.run(take, 3)
        local.kill_node(dead := job.run(lambda _: node_here())[1])
        steps = job.run(resume)
        is_alive = any(node["Alive"] for node in ray.nodes() if node["NodeID"] == dead)
        seen["shrunk"] = {"step": steps[0], "hosts": len(steps), "ray thinks it alive": is_alive}
        (adding := threading.Thread(target=add_node)).start()
        steps = job.run(until_grown)
        restarts = len(job._telemetry.status.restarts)
        seen["grown"] = {"hosts": len(steps), "restarts": restarts, "resumed at": steps[0]}
        adding.join()
        add_node()
        job.run(fail_thrice)
        seen["flaky"] = [line.split() for line in (folder / "places").read_text().splitlines()]
print(json.dumps(seen))
