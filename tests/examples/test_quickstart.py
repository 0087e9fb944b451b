import re
from pathlib import Path

import numpy as np
import pytest

from cluster import start
from cluster.config import load_config

pytestmark = pytest.mark.slow

CONFIG = Path(__file__).parents[2] / "configs" / "quickstart.yaml"


def losses_in_process(directory, *overrides):
    calm = [f"checkpoints.directory={directory}", "restarts=0", "args.kill_at=null"]
    with start(load_config(CONFIG, [*calm, *overrides]), in_process=True) as job:
        return job.run_program()[0]


def test_it_survives_its_kill_and_learns_as_one_device_does(podslice, tmp_path):
    one_device = (tmp_path / "alone", "slice=null", "mesh.data=1")
    alone = losses_in_process(*one_device)
    assert alone[-1] < 0.7 * alone[0]
    assert losses_in_process(*one_device, "args.steps=41")[0] < 0.7 * alone[0]  # it goes on

    result = podslice("run", CONFIG, f"checkpoints.directory={tmp_path}/first", timeout=240)
    said = result.stdout + result.stderr
    assert result.returncode == 0, said
    for part in ("virtual slice v4:2x2x2", "restart 1 of 1: host 1 died", "verified: 56 tensors"):
        assert part in said
    assert "quickstart succeeded at step 40" in said
    assert "gathers" not in said
    assert "(raylet)" not in said
    shown = {int(step): float(loss) for step, loss in re.findall(r"(\d+)/40  loss (\S+)", said)}
    assert {1, 10, 20, 30, 40} < shown.keys()
    np.testing.assert_allclose(list(shown.values()), [alone[i - 1] for i in shown], atol=1e-4)


def test_an_uneven_mesh_gives_the_same_losses(tmp_path):
    short = ("args.steps=2", "args.layers=1", "slice=null")
    uneven = losses_in_process(
        tmp_path / "a", *short, "hosts=3", "devices_per_host=3", "mesh.data=3"
    )
    alone = losses_in_process(tmp_path / "b", *short, "mesh.data=1")
    np.testing.assert_allclose(uneven, alone, rtol=2e-6)
