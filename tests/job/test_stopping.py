"""Preemptions as schedulers deliver them, on a private Ray and on a head from `ray start`."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from cluster import checkpoint
from cluster.job import ray_supervisor

pytestmark = pytest.mark.slow

PROGRAM = """
import time
def main(worker):
    step = 0
    while not worker.should_stop():
        step += 1
        if step == 3:
            print("training")
        time.sleep(0.05)
    worker.checkpoints.save(step, {"step": step})
    print("left at", step)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    launch = f"hosts: 2\nprogram: train.py:main\ncheckpoints: {{directory: '{tmp_path}/run'}}"
    (tmp_path / "job.yaml").write_text(launch)
    return tmp_path


@contextmanager
def training(folder, env, command=("podslice", "run", "job.yaml")):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=env, cwd=folder, **pipes) as run:
        try:
            said = ""
            while not said.endswith("training\n"):
                line = run.stdout.readline()
                assert line, said
                said += line
            yield run
        finally:
            run.kill()


def terminate_all(*roots):
    trees = [[root, *root.children(recursive=True)] for root in map(psutil.Process, roots)]
    for process in (process for tree in trees for process in reversed(tree)):
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def assert_saved_and_stopped(run, folder, cause):
    said = run.communicate(timeout=45)[0]  # Ray would give up on its head after 60 s
    assert run.returncode == 143, said
    assert f"stopped before its end ({cause})" in said
    assert f"[host 1] left at {checkpoint.open(folder / 'run').read('step')}\n" in said
    assert not (folder / "run" / "podslice.lease").exists()


@pytest.fixture
def head(user_env):
    """`ray start --block`, kept on loopback. Its folder has `/ray/` in it, as a real one's does."""
    folder = Path(tempfile.mkdtemp(prefix="h", dir="/tmp"))  # its sockets need a short path
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    env = user_env | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(folder),
    }
    command = ["ray", "start", "--head", "--block", f"--port={port}", "--include-dashboard=false"]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            command, env=env | {"HOME": str(folder)}, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 120
        while not (folder / "ray" / "ray_current_cluster").exists():
            assert process.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        yield SimpleNamespace(pid=process.pid, env=env | {"RAY_ADDRESS": f"127.0.0.1:{port}"})
    finally:
        ray_supervisor.sweep(process.pid, folder)
        process.wait()


def test_sigterm_to_every_process_still_saves(project, user_env):
    with training(project, user_env) as run:
        processes = psutil.Process(run.pid).children(recursive=True)
        terminate_all(run.pid)
        assert_saved_and_stopped(run, project, "SIGTERM")
    left = psutil.wait_procs(processes, timeout=20)[1]
    assert [each for each in left if each.as_dict(["status"])["status"] != "zombie"] == []


def test_a_script_that_is_stopped_does_not_go_on_as_if_it_had_finished(project, user_env):
    script = "import cluster\nwith cluster.start('job.yaml') as job:\n    job.run_program()"
    with training(project, user_env, [sys.executable, "-c", script]) as run:
        run.terminate()
        assert_saved_and_stopped(run, project, "SIGTERM")


def test_a_sigterm_that_ends_the_reader_of_its_output_still_saves(project, user_env):
    with training(project, user_env) as run:
        run.stdout.close()
        run.terminate()
        assert run.wait(45) == 143
    assert checkpoint.open(project / "run").read("step") >= 3


SWEEP = """
import os, signal, time
import cluster
from cluster.checkpoint.distributed import save_task

def finish(worker, driver):
    write = save_task.write_parts
    def write_slowly(*arguments):
        time.sleep(2)
        os.kill(driver, signal.SIGTERM)
        time.sleep(4)
        return write(*arguments)
    save_task.write_parts = write_slowly
    worker.checkpoints.save(1, {"step": 1})
    return "finished"

keys = {"name": "sweep", "checkpoints": {"directory": os.path.abspath("run")}}
for _ in range(2):
    with cluster.start(keys) as job:
        print(job.run(finish, os.getpid()))
"""


def test_a_function_that_has_returned_succeeds_and_the_next_job_does_not_start(project, user_env):
    command = [sys.executable, "-c", SWEEP]
    run = subprocess.run(
        command, env=user_env, cwd=project, capture_output=True, text=True, timeout=120
    )
    assert (run.returncode, run.stdout) == (143, "['finished']\n"), run.stderr
    assert checkpoint.open(project / "run").read("step") == 1


def test_sigterm_that_ends_rays_head_too_ends_the_driver(project, head):
    """The raylet is spared: once that has gone, Ray itself may end the driver, with status 1."""
    with training(project, head.env) as run:
        tree = psutil.Process(head.pid).children(recursive=True)
        [gcs] = [each for each in tree if each.name() == "gcs_server"]
        os.kill(head.pid, signal.SIGSTOP)  # it would end the raylet too
        terminate_all(run.pid, gcs.pid)
        said = run.communicate(timeout=45)[0]
    assert run.returncode == 143, said
    assert "stopped" in said


def test_hosts_are_interrupted_and_a_drained_head_saves(project, head):
    (project / "train.py").write_text(
        PROGRAM
        + """
def loop(worker, fails):
    if fails and worker.index == 1:
        raise KeyError("bad batch")
    assert "/ray/" in __file__
    while True:
        time.sleep(0.01)
"""
    )
    (project / "notebook.py").write_text("""
import os, runpy, shutil, signal, threading
import pytest
from cluster import start

os.mkdir("ray")
copy = shutil.copy("train.py", os.path.abspath("ray"))

def loop(worker, fails):  # under such a path hosts on other nodes find the program
    runpy.run_path(copy)["loop"](worker, fails)

with start("job.yaml") as job:
    with pytest.raises(KeyError, match="bad batch") as caught:
        job.run(loop, fails=True)
    assert "actors" not in str(caught.value)
    threading.Timer(3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        job.run(loop, fails=False)
    job.run_program()
""")
    with training(project, head.env, [sys.executable, "notebook.py"]) as run:
        os.kill(head.pid, signal.SIGTERM)  # as Kubernetes does, which drains the node
        assert_saved_and_stopped(run, project, "the driver's node is being drained")
