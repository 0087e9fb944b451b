"""The input pipeline's example."""

import sys
from pathlib import Path

import numpy as np
import pytest

from cluster import start
from cluster.config import load_config
from cluster.record.reading import Record

pytestmark = pytest.mark.slow

LAUNCH_FILE = Path(__file__).parents[2] / "configs" / "grain.yaml"
STEPS = 60  # more than an epoch


def run(directory, hosts, fails_at=None):
    def program(worker, main, args):
        report = worker.report
        worker.report = lambda step, **metrics: (
            sys.exit("killed") if step == fails_at else report(step, **metrics)
        )
        return main(worker, **args)

    keys = [
        f"hosts={hosts}",
        "restarts=0",
        f"args.steps={STEPS}",
        f"checkpoints.directory={directory}",
    ]
    with start(load_config(LAUNCH_FILE, keys), in_process=True) as job:
        main = job._gang.hosts[0].load(job.config.program)
        return job.run(program, main, job.config.args)[0]


def batches(directory):
    files = (directory / f"record/files/batches/{step}.txt" for step in range(1, STEPS + 1))
    return np.array([np.loadtxt(file, int) for file in files])


def test_it_resumes_on_other_numbers_of_hosts_with_the_same_batches(tmp_path):
    calm, troubled = tmp_path / "calm", tmp_path / "troubled"
    expected = run(calm, hosts=2)
    for hosts, fails_at in ((2, 27), (3, 49)):
        with pytest.raises(Exception, match="killed"):
            run(troubled, hosts, fails_at)
    np.testing.assert_allclose(run(troubled, hosts=4), expected, rtol=1e-12)
    np.testing.assert_array_equal(batches(troubled), batches(calm))
    assert sorted(batches(calm).ravel()[:1000]) == list(range(1000))
    losses = [Record(each).metrics()["loss"] for each in (troubled, calm)]
    np.testing.assert_allclose(*losses, rtol=1e-12)
