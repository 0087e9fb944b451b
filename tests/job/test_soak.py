"""The short form of `scripts/bench/run soak`."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.timeout(900)
def test_mixed_faults_change_no_bit_and_leave_nothing(user_env, tmp_path):
    backend, faults = "numpy", 8  # one of each kind; test_kills.py has JAX's turn
    command = [sys.executable, "-m", "bench.recovery.soak", backend, tmp_path, str(faults)]
    env = user_env | {"PYTHONPATH": f"{SCRIPTS}:{SCRIPTS.parent}"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=880)
    assert result.returncode == 0, result.stdout + result.stderr
    _, caused, restarts, *_ = result.stdout.splitlines()[-1].split(", ")
    assert int(restarts) >= int(caused) == faults
