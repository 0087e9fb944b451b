"""Reserves accelerators on a local Ray whose nodes only claim to have them. Prints JSON."""

import json
import os
import time
from itertools import groupby

import ray

from cluster import errors, start
from cluster.config import load_config
from cluster.core.ray_internals import free_resources
from cluster.job import connection
from cluster.job.local_ray import LocalRay
from cluster.job.reservation import reservation_for

TPU = {"backend": "jax", "platform": "tpu", "slice": "v4:2x2x2"}
GPU = {"backend": "jax", "platform": "gpu", "devices_per_host": 2}
seen = {}


def add_host(local, name, worker):
    # With any of the four unset, Ray would ask a cloud metadata server.
    env = {
        "TPU_NAME": name,
        "TPU_WORKER_ID": str(worker),
        "TPU_ACCELERATOR_TYPE": "v4-16",
        "TPU_TOPOLOGY": "2x2x2",
    }
    local.add_node(env=env, num_cpus=1, resources={"TPU": 4})


def reserve(keys, seconds=30, tell=lambda lack: None):
    reservation = reservation_for(load_config(keys))
    reservation.fill(time.monotonic() + seconds, tell, set(), False)
    return reservation


def refusal(call, *args):
    try:
        call(*args)
    except errors.Error as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def groups_left():
    return sum(each["state"] != "REMOVED" for each in ray.util.placement_group_table().values())


def wait_until_chips_free(count):
    deadline = time.monotonic() + 30
    while sum(free.get("TPU", 0) for free in free_resources().values()) != count:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def places(reserved):
    keys = "ray.io/tpu-slice-name", "ray.io/tpu-worker-id"
    return [[each.node["Labels"][key] for key in keys] for each in reserved.bundles]


with LocalRay(num_cpus=1, num_gpus=2) as local:
    local.add_node(num_cpus=1, num_gpus=3)
    add_host(local, "a-broken", 0)
    add_host(local, "whole", 1)
    add_host(local, "whole", 0)
    os.environ.update(local.env)
    with connection.connect():
        first = reserve(TPU)
        seen["first"] = [places(first), first.bundles[0].resources, [b.env for b in first.bundles]]
        seen["held"] = [group["bundles"] for group in ray.util.placement_group_table().values()]
        seen["told"] = []
        wait_until_chips_free(4)
        seen["second"] = refusal(reserve, TPU, 0)
        seen["groups beside the first"] = groups_left() - len(seen["held"])
        # It is released while the next job waits.
        third = reserve(TPU, tell=lambda lack: (seen["told"].append(lack), first.release()))
        seen["third"] = places(third)
        third.release()
        wait_until_chips_free(12)
        seen["other generation"] = refusal(reserve, TPU | {"slice": "v5p:2x2x2"}, 0)
        seen["one host"] = refusal(reserve, TPU | {"slice": "v4:2x2x1"}, 0)
        seen["too many CPUs"] = refusal(reserve, TPU | {"resources": {"CPU": 2}}, 0)

        for hosts in (2, 5):
            packed = reserve(GPU | {"hosts": hosts, "devices_per_host": 1})
            nodes = [bundle.node_id for bundle in packed.bundles]
            seen[f"{hosts} packed"] = sorted(len(list(run)) for _, run in groupby(nodes))
            packed.release()
        seen["two slices"] = refusal(reserve, TPU | {"slices": 2}, 0)
        seen["groups after two slices"] = groups_left()

        elastic = reserve(GPU | {"hosts": {"min": 1, "max": 4}})
        seen["gpus"] = [elastic.config.host_count, elastic.bundles[0].group.bundle_specs]
        elastic.release()
        seen["too few GPUs"] = refusal(reserve, GPU | {"hosts": 3}, 0)

        seen["start"] = refusal(start, TPU | {"init_timeout": 100})
        seen["groups left"] = groups_left()

        # As if podslice had started this Ray for itself.
        connection._shared.connection = connection.Connection(local.address, is_private=True)
        seen["private"] = [
            refusal(start, TPU | {"slice": "v5e:4x4"}),
            refusal(start, GPU | {"hosts": 3}),
        ]
print(json.dumps(seen))
