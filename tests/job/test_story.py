"""A run as users watch it and read it afterwards, on a real Ray."""

import json
import os
import pty
import re
import socket
import subprocess
import time
from contextlib import suppress

import numpy as np
import pytest

from cluster.job.local_ray import LocalRay
from cluster.record.reading import Record
from cluster.record.summary import summarize

pytestmark = pytest.mark.slow

DELAY = 3.0
PROGRAM = f"""
import os, signal, time
from pathlib import Path
from cluster.checkpoint.distributed import save_task

def first_time(name):
    is_new = not Path(name).exists()
    Path(name).touch()
    return is_new

def slow_disk(*arguments, write=save_task.write_parts):
    save_task.write_parts = write
    time.sleep({DELAY})
    return write(*arguments)

def main(worker, steps):
    done, _ = worker.checkpoints.restore({{"step": 0}})
    print("resumed at", done)
    for step in range(done + 1, steps + 1):
        time.sleep(0.1)
        worker.barrier()
        worker.report(step, loss=step + worker.index)
        if step % 10 == 0:
            if (step, worker.index) == (30, 0):
                save_task.write_parts = slow_disk
            worker.checkpoints.save(step, {{"step": step}}).result()
        if (step, worker.index) == (17, 1) and first_time("killed"):
            print("last words")
            os.kill(os.getpid(), signal.SIGKILL)
        if (step, worker.index) == (20, 0) and first_time("waited"):
            print("waiting")
            time.sleep(300)
    return steps
"""
LAUNCH = """
name: lm
hosts: 2
program: train.py:main
args: {steps: 40}
restarts: 1
checkpoints: {directory: run}
"""


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def test_a_killed_worker_a_killed_driver_and_a_resume_are_one_story(podslice, user_env, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "job.yaml").write_text(LAUNCH)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        git(tmp_path, *command)

    def spawn(*args):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(["podslice", *args], env=user_env, cwd=tmp_path, **pipes)

    def shown():
        return json.loads(podslice("show", "run", "--json").stdout)

    def curve(last):
        return {"loss": [[step, step + 0.5] for step in range(1, last + 1)]}

    began = time.time()
    with spawn("run", "job.yaml") as first:
        try:
            assert "[host 0] resumed at 0\n" in first.stdout
            while not (tmp_path / "run" / "ckpt-10.index").exists():
                assert first.poll() is None
                time.sleep(0.05)
            with spawn("logs", "run", "--host", "1", "--follow") as follower:
                try:
                    assert "[host 0] waiting\n" in first.stdout
                    assert shown()["status"] == "running"
                    first.kill()
                    killed = time.time()
                    followed = follower.communicate(timeout=60)[0].splitlines()
                finally:
                    follower.kill()
        finally:
            first.kill()
    headers = [f"--- job 1, attempt {number} ---" for number in (1, 2)]
    assert followed == [headers[0], "resumed at 0", "last words", headers[1], "resumed at 10"]
    lost = shown()
    assert (lost["status"], lost["metrics"]) == ("lost", curve(20))

    resumed = time.time()
    second = podslice("run", "job.yaml")
    ended = time.time()
    assert second.returncode == 0, second.stderr
    assert "\x1b" not in second.stderr
    assert re.search(r"lm succeeded at step 40 after .*\n  loss 40.5\n.*ckpt-40\n", second.stderr)
    run = shown()
    assert (run["status"], run["args"], run["result"]) == ("succeeded", {"steps": 40}, [40, 40])
    assert run["metrics"] == curve(40)
    assert run["commit"] == git(tmp_path, "rev-parse", "HEAD")
    assert [(each["cause"][:19], each["restored_step"]) for each in run["restarts"]] == [
        ("host 1 died: its pr", 10),
        ("the driver was lost", 20),
    ]
    assert [each["step"] for each in run["checkpoints"]] == [10, 20, 30, 40]
    (start, loss), (restart, end) = run["jobs"]
    assert began < start < loss < killed + 1
    assert resumed < restart < end < ended
    seconds = run["seconds"]
    assert sum(seconds.values()) == pytest.approx(loss - start + end - restart, abs=0.01)
    # Each sleep is a floor for its own use. Since they add up, none can be far under another's.
    assert seconds["blocked by a save"] >= DELAY
    assert seconds["productive steps"] >= 0.1 * 37
    assert seconds["redone work"] >= 0.1 * 6
    assert seconds["recovery"] > 0
    assert run["goodput"] == pytest.approx(seconds["productive steps"] / run["wall_seconds"])


WATCHED = """
import time
def main(worker):
    for step in range(1, 16):
        time.sleep(0.1)
        worker.report(step, **{"lo\\x1b[2Jss": 1 / step})
        if step % 5 == 0:
            print("line", step)
"""


def test_a_terminal_has_one_live_line_under_the_programs_own(user_env, tmp_path):
    (tmp_path / "train.py").write_text(WATCHED)
    (tmp_path / "lm.yaml").write_text("program: train.py:main")
    ours, theirs = pty.openpty()
    options = {"env": user_env | {"TERM": "xterm"}, "cwd": tmp_path, "stdout": theirs}
    with subprocess.Popen(["podslice", "run", "lm.yaml"], stderr=theirs, **options) as run:
        os.close(theirs)
        written = b""
        with suppress(OSError), open(ours, "rb", 0) as terminal:
            while data := terminal.read(4096):
                written += data
    text = written.decode()
    assert run.returncode == 0, text
    assert re.search(r"\r\x1b\[K\[lm\] step \d+  [\d.]+ steps/s  lo\\x1b\[2Jss 0\.\d+\r", text)
    screen = [line.rpartition("\r\x1b[K")[2] for line in text.split("\r\n")]
    assert screen[2:5] == ["line 5", "line 10", "line 15"]
    assert screen[5].startswith("lm succeeded at step 15")
    assert screen[-2:] == ["  see more: podslice show runs/lm", ""]


def test_compiling_and_a_slow_host_show_under_jax(podslice_job, tmp_path):
    def program(worker):
        import jax

        rows = jax.NamedSharding(worker.jax_mesh, jax.P("x"))
        x = jax.make_array_from_callback((2,), rows, lambda _: np.ones(1, "f"))

        @jax.jit
        def loss_of(x):
            time.sleep(1)  # as it is traced
            return x.sum()

        for step in range(22):
            time.sleep(0.25 if worker.index == 1 else 0.01)
            loss = loss_of(x)
            worker.report(step, loss=loss, mesh=worker.distribute(1.0) + 2.0)
            float(loss)

    with podslice_job(hosts=2, backend="jax", output=str(tmp_path)) as job:
        job.run(program)
    run = summarize(Record(tmp_path))
    assert [run.metrics[name].values.tolist() for name in ("loss", "mesh")] == [[2] * 22, [3] * 22]
    assert run.seconds["compiling"] >= 1
    assert [each.host for each in run.slow_hosts] == [1]


DRIVER = """
import os, sys, time, urllib.request
from cluster import start

token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
request = urllib.request.Request(sys.argv[1], headers=token)

def program(worker):
    worker.report(7, loss=0.25)
    with open(worker.output_dir / f"{worker.index}.txt", "a") as file:
        file.write("x")

for _ in range(2):
    with start({"name": "lm", "hosts": 2, "resources": {"far": 1}, "output": "run"}) as job:
        job.run(program)
        text, deadline = "", time.monotonic() + 90
        while "podslice_metric{" not in text and time.monotonic() < deadline:
            time.sleep(0.5)
            text = urllib.request.urlopen(request, timeout=30).read().decode()
    print(text)
"""


def test_prometheus_gets_the_metrics_and_the_record_another_nodes_files(run_python, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"RAY_metrics_report_interval_ms": "500"}
    with LocalRay(job_server=True, num_cpus=1, metrics_export_port=port, env=env) as head:
        head.add_node(num_cpus=1, resources={"far": 2})
        url = f"http://127.0.0.1:{port}/metrics"
        text = run_python(DRIVER, url, env=head.env | {"NO_PROXY": "127.0.0.1"}, timeout=300).stdout
    for sample in ('metric{.*metric="loss".*run="lm".*} 0.25', "step{.*} 7", "restarts{.*} 0"):
        assert re.search(f"^ray_podslice_{sample}", text, re.MULTILINE), text
    assert "ray_podslice_goodput{" in text
    assert [(tmp_path / f"run/files/{host}.txt").read_text() for host in (0, 1)] == ["xx", "xx"]
