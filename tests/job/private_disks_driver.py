"""The driver of test_private_disks.py. It has its own mount namespace and scratch folder.

Each of two nodes has its own `private/`; the driver's node has a third, and no worker. All three
have the same `shared/`.
"""

import logging
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from cluster import checkpoint, errors, start
from cluster.checkpoint.directory.state_file import read_state, write_state
from cluster.job import local_ray

ROOT = Path.cwd()
PRIVATE, SHARED, NODES = ROOT / "private", ROOT / "shared", [ROOT / "node0", ROOT / "node1"]
GRID = np.arange(35 * 9001, dtype=np.float32).reshape(35, 9001)
MIB = 1 << 20

# A node's processes inherit the mounts of the process that starts them.
WITH_MOUNTS = """
import ctypes, subprocess
from cluster.core import ray_internals
def start_node(folder, head, options, start=ray_internals.start_node):
    if head is None:
        return start(folder, head, options)
    own, common = options.pop("mount")
    assert ctypes.CDLL(None).unshare(0x20000) == 0
    subprocess.run(["mount", "--bind", own, common], check=True)
    return start(folder, head, options)
ray_internals.start_node = start_node
"""


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.texts = []
        logging.getLogger("podslice").addHandler(self)

    def emit(self, record):
        self.texts.append(record.getMessage())

    def about(self, directory):
        return [t for t in self.texts if t.startswith(f"{directory} ") and "lost with that" in t]


def files_of_nodes():
    return sorted(file for node in NODES for file in node.rglob("*"))


def count_on(worker, steps):
    w = worker.variable("count", np.zeros(6, np.float32), ("x",))
    done, _ = worker.checkpoints.restore({"count": w})
    for step in range(done, steps):
        w.assign(w.value + 1)
        worker.checkpoints.save(step + 1, {"count": w})
    return done, w.value.numpy().tolist()


def read(worker, path):
    return worker.restore(path, {"w": np.zeros(3)})["w"].tolist()


def on_server(worker, function):
    return worker._save_group.disks.at_home("/", function)


def peak(reset=False):
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def growth(worker, work):
    """What `work` adds to the peak memory of this host, and of the file server."""
    before = peak(True), on_server(worker, lambda: peak(True))
    worker.barrier()
    work()
    return peak() - before[0], on_server(worker, peak) - before[1]


def stream_much(worker, prefix):
    shape = (2, 160 * MIB)
    fill = lambda at: np.full((1, shape[1]), at[0].start + 1, np.uint8)  # noqa: E731
    big = {"big": worker.variable("big", fill, ("x",), shape=shape, dtype=np.uint8)}
    saving = growth(worker, lambda: worker.save(prefix, big))
    host, server = growth(worker, lambda: worker.restore(prefix, big))
    return [*saving, host - shape[1], server]


def kill_server_in_mid_save(worker, prefix):
    link, victim = worker._save_group._peers.file_server, on_server(worker, os.getpid)
    worker.barrier()

    def write_and_kill(*chunk):
        del link.write
        link.write(*chunk)
        os.kill(victim, signal.SIGKILL)

    if worker.index == 1:
        link.write = write_and_kill
    worker.save(prefix)


def first_job(job, warnings):
    job.put("w", GRID, ("x", None))
    report = job.save(PRIVATE / "a" / "ckpt")
    assert {device.host for device in report.devices} == {0, 1}
    np.testing.assert_array_equal(checkpoint.open(report).read("w"), GRID)
    job.save(SHARED / "ckpt")

    with pytest.raises(errors.FailedPreconditionError, match="some on the disk of hosts 0, 1"):
        job.run(count_on, 2)
    job.run(lambda worker: worker.checkpoints.save(0, {"count": np.zeros(6, np.float32)}).done())
    assert job.run(count_on, 2) == [(0, [2] * 6)] * 2  # not from the nodes' step 9
    assert read_state(PRIVATE / "run").all_prefixes == ("ckpt-2",)
    assert len(warnings.about(PRIVATE / "run")) == len(warnings.about(PRIVATE / "a")) == 1
    assert not warnings.about(SHARED)
    assert job.run(on_server, lambda: os.environ["STORE_KEY"]) == ["secret"] * 2

    job.put("w", -GRID, ("x", None))
    job.run(kill_server_in_mid_save, report.prefix)
    assert any("has to wait" in text and "driver's node" in text for text in warnings.texts)
    np.testing.assert_array_equal(checkpoint.open(report).read("w"), -GRID)
    job.put("w", GRID, ("x", None))
    job.save(report)

    added = job.run(stream_much, str(PRIVATE / "big"))  # through the file server's replacement
    print("MiB added:", [[size // MIB for size in host] for host in added])
    assert max(map(max, added)) < 128 * MIB


def second_job(job):
    assert job.run(count_on, 3) == [(2, [3] * 6)] * 2
    for path in (SHARED / "ckpt", PRIVATE / "a" / "ckpt"):
        job.put("w", 0 * GRID, (None, "x"))
        job.restore(path, missing="keep")  # it has no `count`
        np.testing.assert_array_equal(job.get("w"), GRID)
    assert job.run(read, str(PRIVATE / "read-only" / "ckpt")) == [[1, 1, 1]] * 2
    assert job.run(read, str(PRIVATE / "cache" / "same")) == [[7, 7, 7]] * 2
    with pytest.raises(errors.FailedPreconditionError, match="host 1 lacks the copy"):
        job.run(read, str(PRIVATE / "cache" / "different"))
    with pytest.raises(errors.NotFoundError, match="on the driver's node"):
        job.restore(PRIVATE / "run" / "ckpt-9")


def main():
    SHARED.mkdir()
    checkpoint.write(PRIVATE / "read-only" / "ckpt", {"w": np.ones(3)})
    for options in ("bind", "remount,bind,ro"):
        subprocess.run(["mount", "-o", options, *[PRIVATE / "read-only"] * 2], check=True)
    for number, node in enumerate(NODES):
        checkpoint.write(node / "a" / "ckpt", {"w": GRID + 1})
        checkpoint.write(node / "read-only" / "ckpt", {"w": np.zeros(3)})
        checkpoint.write(node / "run" / "ckpt-9", {"count": np.full(6, 9, np.float32)})
        write_state(node / "run", "ckpt-9", ["ckpt-9"])
        checkpoint.write(node / "cache" / "same", {"w": np.full(3, 7.0)})
        checkpoint.write(node / "cache" / "different", {"w": np.full(3, float(number))})
    stale, warnings = files_of_nodes(), Warnings()
    config = {
        "hosts": 2,
        "resources": {"CPU": 1},
        "env": {"STORE_KEY": "secret"},
        "checkpoints": {"directory": str(PRIVATE / "run"), "keep": 1},
    }
    local_ray._SUPERVISOR = local_ray._SUPERVISOR.replace(
        "from cluster", f"exec({WITH_MOUNTS!r});from cluster"
    )
    with local_ray.LocalRay(num_cpus=0) as cluster:
        for node in NODES:
            cluster.add_node(num_cpus=1, mount=[str(node), str(PRIVATE)])
        os.environ.update(cluster.env)
        with start(config) as job:
            first_job(job, warnings)
        with start(config | {"devices_per_host": 3}) as job:
            second_job(job)
    assert files_of_nodes() == stale
    assert not list(ROOT.rglob("*podslice-*"))


if __name__ == "__main__":
    main()
