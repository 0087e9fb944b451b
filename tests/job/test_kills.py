"""Real processes and nodes are killed in mid-run, under a real Ray of three nodes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

DRIVER = Path(__file__).with_name("recovery_driver.py")


@pytest.mark.timeout(500)
def test_training_survives_a_worker_the_system_actor_and_nodes(user_env, tmp_path):
    command = [sys.executable, DRIVER, "jax", tmp_path]  # test_soak.py has NumPy's turn
    result = subprocess.run(command, env=user_env, capture_output=True, text=True, timeout=480)
    assert result.returncode == 0, result.stdout + result.stderr
    replaced, (resumed_at, hosts, error) = json.loads(result.stdout.splitlines()[-1])
    assert replaced == [6, 2, 0.0]  # from step 6, on both hosts, and no bit differs
    assert (resumed_at, hosts) == (5, 1)  # the drained step was finished and saved
    assert error < 1e-6
    for cause in ("1 of 3: host 1 died", "2 of 3: the system actor", "3 of 3: host"):
        assert f"restart {cause}" in result.stderr
    assert "moving to other nodes, which uses no restart: the node" in result.stderr
