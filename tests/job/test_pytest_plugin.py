import pytest

from cluster.config import ConfigError


def test_importing_the_plugin_is_light(run_python):
    script = """
        import sys
        import cluster.job.pytest_plugin
        print([name for name in ("ray", "numpy", "pydantic") if name in sys.modules])
    """
    assert run_python(script).stdout == "[]\n"


def test_a_file_takes_overrides_and_keys(podslice_job, tmp_path):
    (tmp_path / "train.py").write_text("def main(worker, steps):\n    return worker.index, steps\n")
    (tmp_path / "job.yaml").write_text("program: train.py:main\nargs: {steps: 200}\n")
    job = podslice_job(tmp_path / "job.yaml", "args.steps=2", hosts=2)
    assert list(job.run_program()) == [(0, 2), (1, 2)]


def test_a_wrong_key_is_refused(podslice_job):
    with pytest.raises(ConfigError, match="hosts"):
        podslice_job({"host": 2})


def test_in_a_users_project(run_python, tmp_path, dead_address):
    (tmp_path / "test_mine.py").write_text("""
import os, sys, time

def test_asking_for_the_fixture_starts_nothing(podslice_job):
    assert "ray" not in sys.modules

pids = []

def test_job(podslice_job):
    pids.extend(podslice_job(devices_per_host=2).run(lambda worker: os.getpid()))
    assert len(pids) == 1 and pids[0] != os.getpid()

def test_the_job_was_closed_and_ray_was_not():
    import psutil, ray
    deadline = time.monotonic() + 30
    while psutil.pid_exists(pids[0]):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert ray.is_initialized()
""")
    script = "import sys, pytest; sys.exit(pytest.main(['-q', 'test_mine.py']))"
    assert "3 passed" in run_python(script, env={"RAY_ADDRESS": dead_address}).stdout
