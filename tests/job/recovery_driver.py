"""Kills a worker, the system actor and a node, then drains one. Prints the outcome as JSON."""

import json
import logging
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import ray
import recovering
from ray.core.generated.autoscaler_pb2 import DrainNodeReason

from cluster import checkpoint, start
from cluster.job.local_ray import LocalRay

backend, folder = sys.argv[1], Path(sys.argv[2])


def disturb(worker, step, victims):
    victim = victims.get(step)
    if victim and worker.index == worker.count - 1 and recovering.first_time(folder / victim):
        if victim == "worker":
            os.kill(os.getpid(), 9)  # while a save is under way and its peer is in a collective
        deadline = time.monotonic() + 120
        while not worker._current.asked_to_stop and time.monotonic() < deadline:
            time.sleep(0.05)


def kill_when_asked(job, local, spares):
    for victim in ("system", "node", "drain"):
        while not (folder / victim).exists():
            time.sleep(0.05)
        node = next(node for node in job._gang._attempt.nodes if node in spares)
        if victim == "system":
            os.kill(ray.get(job._gang._system.pid.remote()), 9)
        elif victim == "node":
            local.kill_node(node)
        else:
            preemption = DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
            ray._private.worker.global_worker.gcs_client.drain_node(node, preemption, "test", 0)


def run(job, victims):
    resumed_at, hosts, weights = job.run(recovering.train, disturb, victims)[0]
    shutil.rmtree(folder / "run")
    shutil.copytree(folder / "first", folder / "run")
    return resumed_at, hosts, weights


for name in ("first", "run"):
    checkpoint.write(folder / name / "ckpt-0", {"w": recovering.START})
logging.basicConfig(format="%(message)s")
with LocalRay(resources={"slot": 1}) as local:
    spares = [local.add_node(resources={"slot": 1}) for _ in range(2)]
    os.environ.update(local.env)
    config = {"hosts": {"min": 1, "max": 2}, "resources": {"slot": 1}, "restarts": 3}
    directory = {"directory": str(folder / "run")}
    with start({**config, "backend": backend, "checkpoints": directory}) as job:
        *_, undisturbed = run(job, {})
        threading.Thread(target=kill_when_asked, args=(job, local, spares), daemon=True).start()
        outcomes = [
            run(job, {3: "worker", 4: "system", 6: "node"}),
            run(job, {4: "drain"}),
        ]
print(json.dumps([[*rest, float(np.abs(w - undisturbed).max())] for *rest, w in outcomes]))
