"""What the project's tests share. `podslice_job` and `podslice_ray` come from the plugin.

A process can join one Ray at a time, and this one belongs to `podslice_ray`. So a test that needs
a Ray of its own (`LocalRay`, with `add_node` and `kill_node`) runs its driver with `run_python`.
"""

import os
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from cluster import start
from cluster.eager.table import row_of


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"podslice_job", "podslice_ray", "store", "s3", "gcs"} & set(item.fixturenames):
            item.add_marker("slow")


@pytest.fixture
def user_env(tmp_path_factory):
    """The environment of a user with an empty HOME, who has never used Ray."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    path = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    return env | {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": path}


@pytest.fixture
def run_python(tmp_path, user_env):
    """Run a script to its end in a new process, check that it succeeded, and return the result."""

    def run(script, *args, env=None, timeout=120):
        file = tmp_path / "script.py"
        file.write_text(textwrap.dedent(script))
        result = subprocess.run(
            [sys.executable, file, *map(str, args)],
            env=user_env | (env or {}),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def podslice(tmp_path, user_env):
    """Run the command in `tmp_path` as a user would, and return the result."""

    def run(*args, env=None, cwd=tmp_path, timeout=120):
        return subprocess.run(
            [sys.executable, "-m", "podslice", *map(str, args)],
            env=user_env | (env or {}),
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    return run


@pytest.fixture
def dead_address():
    """An address on loopback that is ours, and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def thread_job():
    """Starts jobs whose hosts are threads: the same runtime as on Ray, in milliseconds."""
    with ExitStack() as jobs:
        yield lambda **keys: jobs.enter_context(start(keys, in_process=True))


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_reaches_children():
    """A shell starts background commands with SIGINT ignored, and their children inherit that."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def without_kernels(monkeypatch):
    """Takes some ops' kernels away, for tests of what happens to an op that has none."""

    def remove(*ops):
        for op in ops:
            monkeypatch.setattr(row_of(op), "kernel", None)

    return remove
