"""Jobs on a real local Ray."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray

from cluster import Topology, checkpoint, errors, start

pytestmark = pytest.mark.slow

GRID = np.arange(35, dtype=np.float32).reshape(7, 5)


@pytest.fixture(scope="module")
def job(podslice_ray):
    with start({"name": "shared", "slice": "v4:2x2x2", "env": {"GREETING": "hello"}}) as started:
        yield started


def whoami(worker):
    return worker.index, worker.count, os.environ.get("GREETING"), worker.topology


def free_cpus(expected):
    deadline = time.monotonic() + 20
    while ray.available_resources().get("CPU") != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    return ray.available_resources().get("CPU")


def test_every_host_runs_a_function_of_this_module(job):
    topology = Topology.for_slice("v4", "2x2x2")
    assert job.topology == topology
    assert job.run(whoami) == [(0, 2, "hello", topology), (1, 2, "hello", topology)]


def test_callers_from_everywhere_share_one_initialization(job):
    job.put("w", GRID, ("x",))
    from_task = ray.remote(num_cpus=0.5)(lambda job: (job.initialize(), job.get("w")))
    tasks = [from_task.remote(job) for _ in range(4)]
    from_workers = job.run(lambda _, job: job.initialize(), job)
    for topology, w in ray.get(tasks):
        assert topology == job.initialize() == from_workers[0] == from_workers[1]
        np.testing.assert_array_equal(w, GRID)
    assert ray.get(job._gang._system.initializations.remote()) == 1


def test_a_worker_that_calls_its_own_job_gets_an_error_not_a_deadlock(job):
    with pytest.raises(errors.FailedPreconditionError, match="own workers"):
        job.run(lambda _, job: job.get("w"), job)


def test_the_save_task_writes_each_block_once(job, tmp_path):
    job.put("w", GRID, ("x",))
    report = job.save(tmp_path / "ckpt")
    assert [(each.host, each.device, each.size) for each in report.devices] == [
        (device // 4, device, 20) for device in range(7)
    ]
    with checkpoint.open(report) as reader:
        np.testing.assert_array_equal(reader.read("w"), GRID)
    job.put("w", -GRID)
    job.restore(tmp_path / "ckpt", {"w": (None, "x")})
    np.testing.assert_array_equal(job.get("w"), GRID)


def test_an_exception_releases_the_others_and_leaves_the_job_usable(job):
    class DivergedError(ArithmeticError):
        pass

    def program(worker):
        if worker.index == 1:
            raise DivergedError("the loss is NaN")
        worker.barrier()

    with pytest.raises(DivergedError, match=r"(?s)loss is NaN.*host 1.*in program") as caught:
        job.run(program)
    assert caught.value.host == 1
    assert job.run(lambda worker: worker.barrier() or worker.index) == [0, 1]


def test_a_result_that_cannot_travel_names_the_cure(job):
    with pytest.raises(errors.InvalidArgumentError, match=r"\.numpy\(\)"):
        job.run(lambda worker: worker.distribute(GRID))


def test_no_line_of_output_is_lost(job, capsys):
    def program(worker):
        for _ in range(3000):
            print("the same line é")
        print("3 peer ranks. Expected number of connected peer ranks is : 3")  # as Gloo does
        subprocess.run(["echo", "from a child"], check=True)
        print("complaint", file=sys.stderr)

    job.run(program)
    out, err = capsys.readouterr()
    for host in ("[host 0]", "[host 1]"):
        lines = [line for line in out.splitlines() if line.startswith(host)]
        assert lines == [f"{host} the same line é"] * 3000 + [f"{host} from a child"]
        assert f"{host} complaint" in err


def test_a_progress_bar_shows_before_its_line_ends(job, tmp_path, capsys):
    def program(worker):
        print("\repoch 1: 40%", end="", file=sys.stderr)
        while not (tmp_path / "seen").exists():
            time.sleep(0.05)

    with ThreadPoolExecutor(1) as pool:
        running, shown = pool.submit(job.run, program), ""
        deadline = time.monotonic() + 30
        while "[host 1] epoch 1: 40%" not in shown and time.monotonic() < deadline:
            time.sleep(0.05)
            shown += capsys.readouterr().err
        (tmp_path / "seen").touch()
        running.result()
    assert "\r[host 1] epoch 1: 40%" in shown


def test_the_program_has_no_flags_of_rays_and_is_told_about_signals(job):
    assert job.run(lambda worker: sys.argv[1:]) == [[], []]
    with pytest.raises(ValueError, match=r"worker\.should_stop\(\)"):
        job.run(lambda worker: signal.signal(signal.SIGTERM, print))


def test_a_death_is_reported_with_its_last_words_and_spares_a_namesake(job, podslice_job, capsys):
    def program(worker):
        if worker.index == 1:
            print("last words", end="", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        worker.barrier()

    job.put("w", GRID)
    doomed = podslice_job(name="shared", hosts=2)
    with pytest.raises(errors.NotFoundError, match="no variable 'w'"):
        doomed.get("w")
    with pytest.raises(errors.UnavailableError, match="host 1 died"):
        doomed.run(program)
    assert "[host 1] last words" in capsys.readouterr().out
    with pytest.raises(errors.UnavailableError, match="host 1 died"):
        doomed.initialize()
    doomed.close()
    np.testing.assert_array_equal(job.get("w"), GRID)


def test_a_job_that_cannot_fit_names_what_it_lacks_and_frees_the_rest(job, podslice_job, caplog):
    cpus = ray.cluster_resources()["CPU"]
    before = free_cpus(cpus - 2 * job.config.host_resources["CPU"])
    with pytest.raises(errors.DeadlineExceededError) as caught:
        podslice_job(hosts=3, resources={"CPU": 0.25, "widget": 1}, init_timeout=6)
    assert "no widget for hosts 0-2" in str(caught.value)
    assert "no CPU" not in str(caught.value)
    assert "waiting for resources: no widget for hosts 0-2" in caplog.text
    assert free_cpus(before) == before
    states = [group["state"] for group in ray.util.placement_group_table().values()]
    assert "PENDING" not in states


def test_modules_reach_another_node(run_python, tmp_path):
    (tmp_path / "helper.py").write_text("def value(worker):\n    import lazy\n    return lazy.N\n")
    (tmp_path / "lazy.py").write_text("N = 41\n")
    script = """
        import os, pathlib
        from cluster import start
        from cluster.job.local_ray import LocalRay

        with LocalRay() as local:
            local.add_node(resources={"far": 1})
            os.environ.update(local.env)
            import helper
            with start({"resources": {"far": 1}}) as job:
                job._gang._shipper.code()
                # From here on only the shipped copy can give the answer.
                pathlib.Path("lazy.py").unlink()
                pathlib.Path("helper.py").write_text("")
                print(job.run(helper.value))
    """
    assert run_python(script).stdout == "[41]\n"
