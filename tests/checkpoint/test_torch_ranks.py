"""Saves under `torch.distributed`, by real processes. torch_scenarios.py has what each does."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest

from cluster import checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed"),
]


@pytest.fixture(scope="module")
def run():
    """Runs a scenario, checks its exit codes, and gives what PyTorch's store printed."""
    command = [sys.executable, Path(__file__).with_name("torch_scenarios.py")]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as launcher:

        def run(name, exits, folder):
            print(name, len(exits), folder, file=launcher.stdin, flush=True)
            found, printed = launcher.stdout.readline().strip(), (folder / "stderr").read_text()
            assert found == str(exits), printed
            # Without a name server, it says of every connection that it has no hostname.
            return [x for x in printed.splitlines() if "[c10d]" in x and "hostname" not in x]

        yield run


@pytest.mark.parametrize(("name", "ranks"), [("placements", 4), ("training", 2), ("restarts", 2)])
def test_ranks_save_and_restore_together(run, tmp_path, name, ranks):
    assert not run(name, [0] * ranks, tmp_path)


@pytest.mark.parametrize(
    ("name", "exits"),
    [
        pytest.param(name, exits, id=name)
        for name, exits in {
            "a_rank_never_calls": [0, 0, 0],
            "a_rank_dies": [0, -9, 0],
            "the_store_dies": [-9, 0],
            "the_store_freezes": [-9, 0],
        }.items()
    ],
)
def test_a_lost_rank_is_named_and_the_old_checkpoint_stands(run, tmp_path, name, exits):
    printed = run(name, exits, tmp_path)
    assert name == "the_store_dies" or not printed
    like = {"w": np.zeros(2 * len(exits), np.float32)}
    np.testing.assert_array_equal(checkpoint.restore(tmp_path / "c", like)["w"], 1)
