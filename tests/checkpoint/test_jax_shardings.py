"""Any JAX sharding, as it lies: on 2 real processes of 2 virtual devices, alone and in a job."""

import json
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

from cluster import start

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).with_name("jax_scenarios.py"))


@pytest.fixture(params=list(runpy.run_path(SCRIPT)["SCENARIOS"]))
def name(request):
    if "flax" in request.param and not find_spec("flax"):
        pytest.skip("Flax is not installed")
    return request.param


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """By rank, then by scenario."""
    folder = tmp_path_factory.mktemp("standalone")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with ExitStack() as stack:
        ranks = [subprocess.Popen([sys.executable, SCRIPT, folder, port, rank]) for rank in "01"]
        for rank in ranks:
            stack.enter_context(rank)
            stack.callback(rank.kill)
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.fixture(scope="module")
def job(podslice_ray):
    config = {"backend": "jax", "hosts": 2, "devices_per_host": 2, "mesh": {"a": 2, "b": 2}}
    with start(config) as job:
        yield job


def test_under_jax_distributed(failures, name):
    for rank in failures:
        assert rank[name] is None, rank[name]


def test_in_a_job(job, name, tmp_path):
    job.run(lambda worker: runpy.run_path(SCRIPT)["SCENARIOS"][name](tmp_path, worker))
