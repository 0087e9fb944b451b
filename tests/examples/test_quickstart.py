import re
from pathlib import Path

import numpy as np

from cluster import start
from cluster.config import load_config

CONFIG = Path(__file__).parents[2] / "configs" / "quickstart.yaml"


def losses_in_process(*overrides):
    with start(load_config(CONFIG, overrides), in_process=True) as job:
        return job.run_program()[0]


def test_it_learns_as_one_device_does_and_runs_again(podslice, tmp_path, caplog):
    directory = f"checkpoints.directory={tmp_path}"
    alone = losses_in_process(directory, "slice=null", "mesh.data=1")
    assert alone[-1] < 0.7 * alone[0]

    result = podslice("run", CONFIG, directory, timeout=240)
    said = result.stdout + result.stderr
    assert result.returncode == 0, said
    for part in ("virtual slice v4:2x2x2", "host 0, device 3", "verified: 28 tensors"):
        assert part in said
    assert "gathers" not in said
    shown = {int(step): float(loss) for step, loss in re.findall(r"(\d+)/40  loss (\S+)", said)}
    assert list(shown) == [1, 10, 20, 30, 40]
    np.testing.assert_allclose(list(shown.values()), [alone[i - 1] for i in shown], atol=1e-4)


def test_an_uneven_mesh_gives_the_same_losses(tmp_path):
    short = (f"checkpoints.directory={tmp_path}", "args.steps=2", "args.layers=1", "slice=null")
    uneven = losses_in_process(*short, "hosts=3", "devices_per_host=3", "mesh.data=3")
    np.testing.assert_allclose(uneven, losses_in_process(*short, "mesh.data=1"), rtol=2e-6)
