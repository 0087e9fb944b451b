"""A JAX job on two slices of nodes that claim TPUs. It loses one, and grows back. Prints JSON."""

import json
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
WHOLE = np.arange(1 << 12, dtype=np.float32)
# The nodes have no chips, so their workers compute on CPU devices. All else is as on TPUs.
(folder / "sitecustomize.py").write_text("""
import dataclasses, os
from ray._private.accelerators import tpu
from cluster.backends import jax_system

start = jax_system.start_distributed
tpu.wait_for_tpu_vfio_ready = lambda _: os.environ.update(WAITED="yes")

def on_cpus(wanted, *rest):
    assert os.environ.pop("WAITED") == "yes"
    return start(dataclasses.replace(wanted, platform="cpu"), *rest)

jax_system.start_distributed = on_cpus
""")
KEYS = {
    "backend": "jax",
    "platform": "tpu",
    "slice": "v7x:2x2x2",
    "restarts": 1,
    "checkpoints": {"directory": str(folder / "run")},
    "env": {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])},
}


def add_host(name, worker):
    # With any of the first four unset, Ray would ask a cloud metadata server.
    env = {"TPU_NAME": name, "TPU_WORKER_ID": str(worker), "TPU_TOPOLOGY": "2x2x2"}
    env |= {"TPU_ACCELERATOR_TYPE": "tpu7x-16", "MEGASCALE_NUM_SLICES": "7"}
    # As on a plain VM, where Ray counts v7x's devices and not its chips.
    return local.add_node(env=env, num_cpus=1, resources={"TPU": 8}, object_store_memory=80 << 20)


def look(worker):
    step, state = worker.checkpoints.restore({"w": worker.distribute(WHOLE, ("x",))})
    assert np.array_equal(state["w"].numpy(), WHOLE + step)
    names = ("TPU_NAME", "TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES")
    return {
        "step": step,
        "slice": [worker.slice_index, worker.slice_count],
        "devices": worker.jax_mesh.size,
        "env": {k: v for k, v in os.environ.items() if k in names or k.startswith("MEGASCALE")},
    }


def take(worker, step):
    worker.checkpoints.snapshot(step, {"w": worker.distribute(WHOLE + step, ("x",))})


def until_grown(worker):
    step = (found := look(worker))["step"]
    while worker.slice_count < 2:
        take(worker, step := step + 1)
        time.sleep(0.3)
    return found


def groups():
    table = ray.util.placement_group_table()
    return sorted(id for id, each in table.items() if each["state"] != "REMOVED")


def groups_on(node):
    table = ray.util.placement_group_table()
    return [id for id in groups() if node in table[id]["bundles_to_node_id"].values()]


with LocalRay(num_cpus=1) as local:
    hosts = {(name, worker): add_host(name, worker) for name in "ab" for worker in (0, 1)}
    os.environ.update(local.env)
    with start(KEYS | {"slices": {"min": 1, "max": 2}}) as job:
        seen["two"], held = job.run(look), groups_on(hosts["b", 0])
        job.run(take, 3)
        local.kill_node(hosts["a", 1])
        seen["one"] = job.run(look)
        seen["kept"] = [held, groups_on(hosts["b", 0])]
        seen["saved meanwhile"] = sorted(path.name for path in folder.glob("run/*.index"))
        (adding := threading.Thread(target=add_host, args=("a", 1))).start()
        seen["grown"] = job.run(until_grown)
        adding.join()
        seen["restarts"] = len(job._telemetry.status.restarts)
        seen["status"] = [host.slice for host in job._telemetry.status.hosts]
        try:
            start(KEYS | {"slices": 2, "init_timeout": 1, "checkpoints": None})
        except errors.DeadlineExceededError as error:
            seen["another job"] = str(error)
print(json.dumps(seen))
