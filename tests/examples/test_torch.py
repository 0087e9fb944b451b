"""The PyTorch examples are killed, and resume on another number of processes."""

import runpy
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from cluster import checkpoint
from cluster.checkpoint import Checkpointer
from cluster.job.local_ray import LocalRay

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
EXAMPLES = Path(__file__).parents[2] / "scripts/examples"
GLOO = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


def kill_and_resume(example, command, victims, env, folder):
    """`command(steps, is_first)` runs it, and `victims(process)` are those that are killed."""
    directory, log = folder / "checkpoints", folder / "log"
    checkpoints = Checkpointer(directory)
    with log.open("w") as output:
        first = psutil.Popen(command(10**6, True), env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 150
        while len(checkpoints.steps()) < 2:
            assert first.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        ranks = victims(first)
        assert len(ranks) == 2
        for each in ranks:
            each.kill()
        assert first.wait(100) != 0
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*first.children(recursive=True), first]:
                each.kill()

    # Not steps()[-1], which the kill may have kept from becoming the latest.
    done = int(checkpoint.open(directory).path.rpartition("-")[2])
    written = (index := directory / f"ckpt-{done}.index").stat().st_mtime_ns
    second = subprocess.run(
        command(done + 15, False), env=env, capture_output=True, text=True, timeout=150
    )
    assert second.returncode == 0, second.stdout + second.stderr
    assert checkpoints.steps() == [done, done + 10, done + 15]
    assert index.stat().st_mtime_ns == written  # so it did not begin again

    names = runpy.run_path(str(example))
    model = names["make_model"]()
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    for step in range(1, done + 16):
        names["loss_at"](step, model, 0, 1).backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = {
        "model": model.state_dict(),
        "optimizer": {"state": optimizer.state_dict()["state"]},
    }
    found = checkpoint.restore(directory / f"ckpt-{done + 15}", expected)
    torch.testing.assert_close(found, expected)


def test_fsdp_under_torchrun(tmp_path, user_env):
    example = EXAMPLES / "fsdp_torchrun.py"

    def command(steps, is_first):
        return [
            *(sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"),
            f"--nproc-per-node={2 if is_first else 3}",
            *(example, tmp_path / "checkpoints", str(steps)),
        ]

    kill_and_resume(example, command, psutil.Process.children, user_env | GLOO, tmp_path)


def test_inside_ray_train(tmp_path, user_env):
    pytest.importorskip("ray.train.torch", reason="ray[train] is not installed")
    example = EXAMPLES / "ray_train.py"

    def command(steps, is_first):
        workers = "2" if is_first else "1"
        return [sys.executable, example, tmp_path / "checkpoints", str(steps), workers]

    def workers(_):
        ours = psutil.Process(ray._supervisor.pid).children(recursive=True)
        found = []
        for each in ours:
            with suppress(psutil.NoSuchProcess):
                found += [each] if "RayTrainWorker" in " ".join(each.cmdline()) else []
        return found

    home = {"HOME": user_env["HOME"]}  # where Ray Train keeps its own record
    with LocalRay(num_cpus=2, env=GLOO | home) as ray:
        kill_and_resume(example, command, workers, user_env | ray.env, tmp_path)
