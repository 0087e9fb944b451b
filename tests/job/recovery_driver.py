"""Kills a worker, the system actor and a node under one run. Prints what came of it, as JSON."""

import json
import logging
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import recovering

from cluster import start
from cluster.job import status
from cluster.job.local_ray import LocalRay

backend, folder = sys.argv[1], Path(sys.argv[2])


def disturb(worker, step):
    if worker.index == 1 and step == 3 and recovering.first_time(folder / "worker"):
        recovering.kill(os.getpid())  # while the save of step 3 is under way
    for victim, at in (("system", 4), ("node", 6)):
        if worker.index == 0 and step == at and recovering.first_time(folder / victim):
            recovering.wait_to_be_killed()


def kill_when_asked(job, local, spare):
    def wait_for(flag):
        while not (folder / flag).exists():
            time.sleep(0.05)

    wait_for("system")
    recovering.kill(_pid_of(job._gang._system))
    wait_for("node")
    local.kill_node(spare)


def _pid_of(actor):
    import ray

    return ray.get(actor.pid.remote())


logging.basicConfig(format="%(message)s")
with LocalRay(resources={"slot": 2}) as local:
    spare = local.add_node(resources={"slot": 1})
    os.environ.update(local.env)
    hosts = {"min": 2, "max": 2 + int(sys.argv[3])}
    config = {"hosts": hosts, "resources": {"slot": 1}, "backend": backend, "restarts": 3}
    with start({**config, "checkpoints": {"directory": str(folder / "run")}}) as job:
        *_, undisturbed = job.run(recovering.train)[0]
        os.rename(folder / "run", folder / "undisturbed")
        threading.Thread(target=kill_when_asked, args=(job, local, spare), daemon=True).start()
        resumed_at, count, weights = job.run(recovering.train, disturb)[0]
        [seen] = [each for each in status.on_this_machine() if each["driver_pid"] == os.getpid()]
error = float(np.abs(weights - undisturbed).max())
print(json.dumps({"resumed_at": resumed_at, "hosts": count, "error": error, "status": seen}))
