import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from cluster.core.errors import UnavailableError
from cluster.job.local_ray import LocalRay

pytestmark = pytest.mark.slow

DRIVER = """
import json, os, sys, threading
import ray
from cluster.job.connection import connect

before = dict(os.environ)
session = connect()
# Ray's own processes die with the thread that started them.
starter = threading.Thread(target=session.__enter__)
starter.start()
starter.join()
try:
    home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote())
    changed = [name for name in {*before, *os.environ} if before.get(name) != os.environ.get(name)]
    print(json.dumps({"home": home, "changed": changed}), flush=True)
    sys.stdin.read()
except KeyboardInterrupt:
    pass
finally:
    session.__exit__(None, None, None)
"""


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_loopback(ip):
    return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback


@pytest.fixture
def driver(tmp_path, user_env):
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER],
        env=user_env,
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        yield process
        process.kill()


def folder_of(processes):
    return Path(processes[0].cmdline()[-1])  # the supervisor's last argument


def test_stays_private_and_leaves_nothing_after_ctrl_c(driver, user_env, tmp_path):
    report = json.loads(driver.stdout.readline())
    processes = psutil.Process(driver.pid).children(recursive=True)
    folder = folder_of(processes)
    sockets = [s for p in [psutil.Process(driver.pid), *processes] for s in p.net_connections()]
    commands = [" ".join(p.cmdline()) for p in processes]

    assert any(s.status == psutil.CONN_LISTEN for s in sockets)
    assert [s for s in sockets if not all(is_loopback(a.ip) for a in (s.laddr, s.raddr) if a)] == []
    assert any("gcs_server" in command for command in commands)
    # The dashboard's head is the process that asks metadata servers.
    assert not any("dashboard/dashboard.py" in command for command in commands)
    assert report["home"] == user_env["HOME"]
    assert set(report["changed"]) <= {"PYTHONBREAKPOINT"}  # as after any ray.init
    assert any(folder.glob("session_*"))
    assert not any(folder.rglob("ray_current_cluster"))

    os.killpg(driver.pid, signal.SIGINT)  # a terminal signals the whole group
    driver.wait(60)

    assert (driver.returncode, driver.stdout.read(), driver.stderr.read()) == (0, "", "")
    assert not any(map(is_running, processes))
    assert not folder.exists()
    assert os.listdir(user_env["HOME"]) == os.listdir(tmp_path) == []


def test_is_gone_after_its_driver_is_killed(driver):
    assert driver.stdout.readline()
    processes = psutil.Process(driver.pid).children(recursive=True)
    folder = folder_of(processes)
    driver.kill()
    wait_until(lambda: not any(map(is_running, processes)) and not folder.exists())


def test_is_gone_after_sigterm_while_it_starts(driver):
    def started():
        return psutil.Process(driver.pid).children(recursive=True)

    wait_until(lambda: len(started()) >= 3)  # the supervisor, its child and Ray's first process
    processes = started()
    folder = folder_of(processes)
    driver.terminate()
    wait_until(lambda: not any(map(is_running, processes)) and not folder.exists())


def test_a_failed_start_says_why_and_leaves_nothing():
    with LocalRay(no_such_option=1) as broken, pytest.raises(UnavailableError) as raised:
        _ = broken.address
    assert "no_such_option" in str(raised.value)
    assert not broken.folder.exists()


def test_nodes_can_be_added_and_killed():
    def raylets():
        mine = psutil.Process().children(recursive=True)
        running = [" ".join(p.cmdline()) for p in mine if is_running(p) and p.name() == "raylet"]
        return [command for command in running if str(head.folder) in command]

    with LocalRay(num_cpus=0) as head:
        node = head.add_node(num_cpus=0, resources={"far": 1})
        assert sorted("far,1" in command for command in raylets()) == [False, True]
        head.kill_node(node)
        assert ["far,1" in command for command in raylets()] == [False]
    assert raylets() == []
