import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.job.chaos import plan

pytestmark = pytest.mark.slow

PROGRAM = """
import numpy as np
from cluster.checkpoint import Json

def main(worker, steps, remembers):
    chance = np.random.default_rng(0)
    done, state = worker.checkpoints.restore({"w": np.zeros(4), "n": 0, "chance": Json(None)})
    if done and remembers:
        chance.bit_generator.state = state["chance"].value
    for step in range(done + 1, steps + 1):
        w = state["w"] + worker.all_reduce(chance.random(4))
        kept = Json(chance.bit_generator.state if remembers else None)
        state = {"w": w, "n": step, "chance": kept}
        (worker.checkpoints.snapshot if step % 4 else worker.checkpoints.save)(step, state)
"""
LAUNCH = """
hosts: 2
program: train.py:main
args: {steps: 12, remembers: true}
checkpoints: {directory: "${UNSET_HERE}/run"}
output: record
"""


@pytest.fixture
def chaos(podslice, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "job.yaml").write_text(LAUNCH)
    (scratch := tmp_path / "scratch: #é").mkdir()

    def run(*args):
        result = podslice("chaos", "job.yaml", "--scratch", scratch, *args, timeout=300)
        assert not (tmp_path / "record").exists()
        return result, list(scratch.iterdir())

    return run


def test_a_sound_program_passes_and_nothing_is_left(chaos):
    result, left = chaos()
    assert (result.returncode, left) == (0, []), result.stdout + result.stderr
    assert re.findall(r"  (\w+) of host", result.stdout) == ["kill", "freeze", "preemption"]
    assert len(re.findall(r"disturbed: .*, goodput \d+%", result.stdout)) == 2
    assert "Passed: both end in the same ckpt-12, bit for bit (3 tensors)." in result.stdout
    for cause in ("died", "its process is frozen", "was sent SIGTERM"):
        assert cause in result.stderr


def test_a_forgotten_random_state_is_caught_and_its_tensors_named(chaos):
    result, [kept] = chaos("args.remembers=false", "--faults", "1")
    assert result.returncode == 1, result.stdout + result.stderr
    assert re.findall(r"(?m)^  (\w+): \d+ differ", result.stdout) == ["w"]
    assert "random state" in result.stdout
    assert sorted(each.name for each in kept.iterdir()) == ["disturbed", "undisturbed"]


def test_a_file_without_checkpoints_is_refused(chaos):
    result, left = chaos("checkpoints=null")
    assert (result.returncode, left) == (2, [])
    assert "keeps no checkpoints" in result.stderr


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 50), min_size=2), st.integers(1, 4), st.integers(1, 9), st.integers())
def test_a_plan_is_seeded_and_leaves_work_after_each_fault(steps, hosts, faults, seed):
    planned = plan(steps := sorted(steps), hosts, faults, seed)
    assert planned == plan(steps, hosts, faults, seed)
    assert (len(planned), planned[0].kind, planned[0].is_settled) == (faults, "kill", True)
    assert all(each.step in steps[:-1] and each.host < hosts for each in planned)
