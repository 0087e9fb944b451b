from pathlib import Path

import numpy as np
import pytest

from cluster import checkpoint

pytestmark = pytest.mark.slow

CONFIG = Path(__file__).parents[2] / "configs" / "tpu_graph.yaml"


def test_both_backends_give_the_same_losses_and_resume(podslice_job, tmp_path, caplog):
    def train(backend, steps, folder):
        keys = f"backend={backend}", f"args.steps={steps}", f"checkpoints.directory={folder}"
        with podslice_job(CONFIG, *keys) as job:
            first, second = job.run_program()
        assert first == second
        return first

    straight = train("numpy", 30, tmp_path / "straight")
    assert np.mean(straight[-5:]) < np.mean(straight[:5]) / 2
    mixed = train("jax", 20, tmp_path / "mixed") + train("numpy", 30, tmp_path / "mixed")
    np.testing.assert_allclose(mixed, straight, rtol=1e-3)
    assert checkpoint.open(tmp_path / "mixed").read("step") == 30
    assert "and not XLA" not in caplog.text
