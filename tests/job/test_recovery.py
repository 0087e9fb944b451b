"""Restarts, requests to stop, the status, and the fence around commits."""

import json
import os
import signal
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.commit import fence as fences
from cluster.job.services import Services
from cluster.runtime.activity import Activity
from cluster.runtime.hangs import HangDetector
from cluster.storage.locks import FileLock

pytestmark = pytest.mark.slow

LISTENER = """
import time
def main(worker):
    done, _ = worker.checkpoints.restore({"step": 0})
    print("resumed at", done)
    step = done
    while not worker.should_stop():
        step += 1
        if step == done + 2:
            worker.checkpoints.save(step, {"step": step}).result()
            print("saved")
            time.sleep(3.5 * worker.index)
    worker.checkpoints.save(step, {"step": step})
    print("left at", step)
"""


def test_an_exception_is_not_retried_and_restarts_run_out(podslice_job, tmp_path):
    def program(worker, die):
        with open(tmp_path / "starts", "a") as file:
            file.write("x")
        if die:
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("bad batch")

    job = podslice_job(restarts=1)
    with pytest.raises(ValueError, match="bad batch"):
        job.run(program, die=False)
    assert (tmp_path / "starts").read_text() == "x"
    with pytest.raises(errors.UnavailableError, match=r"host 0 died.*one restart is used up"):
        job.run(program, die=True)
    assert (tmp_path / "starts").read_text() == "xxx"


def test_status_then_a_killed_driver_then_sigterm(podslice, user_env, tmp_path):
    (tmp_path / "train.py").write_text(LISTENER)
    launch = "name: listener\nhosts: 2\nprogram: train.py:main\ncheckpoints: {directory: run}"
    (tmp_path / "job.yaml").write_text(launch)

    def run_until_saved():
        command = ["podslice", "run", "job.yaml"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        run = subprocess.Popen(command, env=user_env, cwd=tmp_path, **pipes)
        lines = []
        for line in run.stdout:
            lines.append(line)
            if line == "[host 0] saved\n":
                return run, "".join(lines)
        pytest.fail("".join(lines))

    def status_of(run):
        jobs = json.loads(podslice("status", "--json").stdout)
        return next((job for job in jobs if job["driver_pid"] == run.pid), None)

    first, _ = run_until_saved()
    with first:
        try:
            while (seen := status_of(first))["last_checkpoint"] is None:
                time.sleep(0.2)
            assert "listener: running, attempt 1" in podslice("status").stdout
            processes = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.kill()
    assert seen["last_checkpoint"] == str(tmp_path / "run" / "ckpt-2")
    assert {host["pid"] for host in seen["hosts"]} <= {process.pid for process in processes}
    left = psutil.wait_procs(processes, timeout=20)[1]
    assert [each for each in left if each.as_dict(["status"])["status"] != "zombie"] == []
    assert status_of(first) is None

    second, said = run_until_saved()
    with second:
        try:
            second.terminate()
            said += second.communicate(timeout=60)[0]
        finally:
            second.kill()
    assert second.returncode == 143, said
    assert "stopped before its end (SIGTERM)" in said
    assert "resumed at 2" in said
    with checkpoint.open(tmp_path / "run") as reader:
        step = int(reader.read("step"))
    assert all(f"[host {host}] left at {step}\n" in said for host in (0, 1))


def test_should_stop_turns_true_everywhere_at_once_and_waits_are_seen(thread_job):
    job = thread_job(hosts=3)
    hosts = job._gang.hosts

    def program(worker):
        for call in range(100):
            if worker.index == 2 and call == 5:
                detector, activity = HangDetector(3, 60), Activity(60)
                while not all(host.pulse(activity).wait for host in hosts[:2]):
                    time.sleep(0.05)
                for host in hosts:
                    detector.observe(host.index, host.pulse(activity), 0)
                seen.append(detector.waiting_for(1))
                hosts[2].ask_to_stop()
            if worker.should_stop():
                return call

    seen = []
    assert job.run(program) == [5, 5, 5]
    assert seen[0].startswith("host 2; the others called should_stop")


def test_a_replaced_attempt_cannot_commit(thread_job, tmp_path):
    job = thread_job(hosts=2)
    fence = fences.CommitFence(str(tmp_path / "fence"), 5)
    job._gang._committer.fence = fence.path
    job.put("w", np.ones(4), ("x",))
    job.save(tmp_path / "run" / "ckpt")
    before = {file: file.read_bytes() for file in (tmp_path / "run").iterdir()}
    fence.close()
    job.put("w", np.zeros(4), ("x",))
    with pytest.raises(errors.FailedPreconditionError, match="have been replaced"):
        job.save(tmp_path / "run" / "ckpt")
    assert {file: file.read_bytes() for file in (tmp_path / "run").iterdir()} == before


def test_the_driver_waits_out_a_commit_that_has_begun(tmp_path):
    fence = fences.CommitFence(str(tmp_path / "fence"), 5)
    ending = threading.Thread(target=fence.close)
    with fences.committing_under(fence.path):
        ending.start()
        ending.join(0.3)
        assert ending.is_alive()
    ending.join()


def test_a_real_jobs_commits_need_the_drivers_lock(podslice_job, monkeypatch, tmp_path):
    made, new_fence = [], Services.new_fence
    monkeypatch.setattr(
        Services, "new_fence", lambda self: made.append(new_fence(self)) or made[-1]
    )
    job = podslice_job(restarts=1)
    os.kill(job.run(lambda _: os.getpid())[0], signal.SIGKILL)
    job.run(lambda worker: worker.save(tmp_path / "ckpt", {"w": np.ones(4)}))
    assert [FileLock.is_held(fence.path) for fence in made] == [False, True]

    made[1].close()  # as the driver's death would
    with pytest.raises(errors.FailedPreconditionError, match="have been replaced"):
        job.run(lambda worker: worker.save(tmp_path / "ckpt", {"w": np.zeros(4)}))
    assert checkpoint.open(tmp_path / "ckpt").read("w").tolist() == [1] * 4
