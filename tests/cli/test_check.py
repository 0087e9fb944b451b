import json
import os
import threading
import time

import pytest

from cluster.config import load_config
from cluster.job import checking
from cluster.job.checking import HostReport, judge
from cluster.runtime import self_test
from cluster.runtime.self_test import Inventory, Timing

pytestmark = pytest.mark.slow

TESTS = ["compute", "link", "all_reduce", "write", "restore"]


def test_a_sound_job_passes_and_leaves_nothing(podslice, tmp_path, user_env):
    keys = "backend: jax\nslice: v4:2x2x1\nslices: 2\ncheckpoints: {directory: runs/lm}\n"
    (tmp_path / "job.yaml").write_text(keys)
    # The default is for a machine that runs nothing else.
    done = podslice("check", "job.yaml", "--json", "init_timeout=110")
    report = json.loads(done.stdout)
    assert [each for each in report["problems"] if " is slow" not in each] == []
    assert done.returncode == (0 if report["ok"] else 1)
    assert [(h["slice"], h["devices"], h["devices_asked"]) for h in report["hosts"]] == [
        (0, 4, 4),
        (1, 4, 4),
    ]
    for host in report["hosts"]:
        assert all(host[test]["verified"] and host[test]["rate"] > 0 for test in TESTS)
        assert host["versions"]["jax"] == report["driver_versions"]["jax"]
    assert (os.listdir(tmp_path), os.listdir(user_env["HOME"])) == (["job.yaml"], [])


def test_a_directory_that_cannot_be_made_fails_the_check(podslice, tmp_path):
    (tmp_path / "job.yaml").write_text("hosts: 2\ncheckpoints: {directory: job.yaml/run}\n")
    done = podslice("check", "job.yaml", "init_timeout=110")
    assert done.returncode == 1
    assert done.stdout.split()[:7] == "host slice machine devices compute link all-reduce".split()  # noqa: SIM905
    assert "problem: the save and restore failed" in done.stdout


def check_on_threads(directory):
    config = load_config({"hosts": 3, "checkpoints": {"directory": str(directory)}})
    return checking.check(config, in_process=True)


def disturb_host(monkeypatch, index, test, owner, name, change):
    """During `test`, that host's results of `owner.name` pass through `change`."""
    threads, real_test, real = set(), getattr(self_test, test), getattr(owner, name)

    def marking(worker):
        if worker.index == index:
            threads.add(threading.current_thread())
        return real_test(worker)

    def changed(*arguments):
        result = real(*arguments)
        return change(result) if threading.current_thread() in threads else result

    monkeypatch.setattr(self_test, test, marking)
    monkeypatch.setattr(owner, name, changed)


def test_a_host_that_miscalculates_is_named(monkeypatch, tmp_path):
    disturb_host(monkeypatch, 2, "compute", self_test, "_square", lambda product: product + 1)
    disturb_host(monkeypatch, 1, "all_reduce", self_test.Worker, "all_reduce", lambda x: x * 2)
    problems = " ".join(check_on_threads(tmp_path).problems)
    assert "the compute test gave wrong numbers on host 2:" in problems
    assert "the all_reduce test gave wrong numbers on host 1:" in problems


def test_a_slow_host_is_named_and_checkpoints_are_left_alone(monkeypatch, tmp_path):
    (tmp_path / "checkpoint").write_text("mine")
    disturb_host(monkeypatch, 1, "compute", self_test, "_square", lambda x: time.sleep(1) or x)
    problems = check_on_threads(tmp_path).problems
    [slow] = (each for each in problems if "its devices" in each)
    assert slow.startswith("host 1 (")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("checkpoint", "mine")
    ]


def host(seconds=1.0, **versions):
    timings = {"write": Timing(True, 1, seconds), "all_reduce": Timing(True, 1, seconds)}
    return HostReport(0, Inventory("vm", versions, 4, "TPU v4"), timings)


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        pytest.param([host(), host(2.9)], [], id="within-the-factor"),
        pytest.param([host(0.01), host(0.2)], [], id="too-short-to-tell"),
        pytest.param([host(), host(3.1), host()], ["host 1 (vm) is slow"], id="slow"),
        pytest.param([host(jax="1"), host(jax="2")], ["jax is 1 on host 0, and 2"], id="tie"),
        pytest.param(
            [host(libtpu="1"), host(), host(libtpu="1")], ["libtpu is none on host 1"], id="absent"
        ),
        pytest.param([host(podslice="1"), host()], [], id="podslice-is-shipped"),
    ],
)
def test_hosts_are_judged_against_each_other(hosts, expected):
    problems = judge(hosts, {"jax": "2"})
    assert len(problems) == len(expected)
    assert all(map(str.startswith, problems, expected))


def test_hosts_that_find_no_devices_still_give_their_versions(tmp_path):
    config = load_config({"backend": "jax", "platform": "gpu", "devices_per_host": 2})
    report = checking.check(config, in_process=True)
    assert report.problems[0].startswith("the hosts did not start: the launch file says `platform")
    assert report.hosts[0].inventory[1:] == (report.driver_versions, None, None)
