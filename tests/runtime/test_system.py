from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cluster import Topology, errors
from cluster.config import load_config
from cluster.job.job import paths_of
from cluster.job.telemetry import Telemetry
from cluster.runtime.in_process import ThreadGang


def gang_of(**keys):
    """Not yet initialized, unlike that of a job that has started."""
    config = load_config(keys)
    paths = paths_of(config)
    with closing(Telemetry(config, paths)) as telemetry:
        return ThreadGang(config, paths, telemetry.events, telemetry.plan_outputs)


@pytest.mark.parametrize(
    "name", ["v2:4x4", "v3:2x2", "v4:2x2x4", "v5p:2x4x1", "v5e:2x4", "v6e:4x4", "v7x:2x2x2"]
)
def test_the_phases_give_every_host_the_slice(name):
    gang = gang_of(slice=name)
    expected = Topology.for_slice(*name.split(":"))
    assert gang.initialize() == expected.to_bytes()
    assert [host.topology for host in gang.hosts] == [expected] * expected.num_tasks


def test_callers_at_once_cause_one_initialization():
    gang = gang_of(hosts=4)
    with ThreadPoolExecutor(16) as callers:
        answers = set(callers.map(lambda _: gang.initialize(), range(16)))
    assert (len(answers), gang.system.initializations) == (1, 1)


def test_a_failure_is_not_remembered():
    def late():
        raise errors.DeadlineExceededError("host 1 is late")

    gang = gang_of(slice="v4:2x2x2")
    gang.hosts[1].disconnect = late
    with pytest.raises(errors.DeadlineExceededError):
        gang.initialize()
    assert gang.hosts[0].topology is None
    del gang.hosts[1].disconnect
    assert Topology.from_bytes(gang.initialize()).num_tasks == 2


def test_a_single_host_runs_with_no_ray(run_python):
    script = """
        import sys, threading
        import numpy as np
        from cluster import start

        with start({"slice": "v4:2x2x1"}, in_process=True) as job:
            job.put("w", np.arange(6), ("x",))
            job.restore(job.save("ckpt"), {"w": ()})
            assert job.run(lambda _: threading.current_thread()) == [threading.main_thread()]
            print(job.get("w"), job.topology.devices_per_task, "ray" in sys.modules)
    """
    assert run_python(script).stdout == "[0 1 2 3 4 5] 4 False\n"
