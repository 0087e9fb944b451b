from functools import partial
from pathlib import Path

import pytest

from cluster.config import ConfigError, load_config
from cluster.job import job as job_module

pytestmark = pytest.mark.slow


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


@pytest.fixture
def directory_of(podslice_job, monkeypatch, tmp_path):
    """The checkpoint directory of the config that the fixture starts, with hosts as threads."""
    monkeypatch.setattr(job_module, "start", partial(job_module.start, in_process=True))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ABSENT", raising=False)
    Path("job.yaml").write_text("args: {rate: 1}\ncheckpoints:\n  directory: real-${args.rate}")
    Path("unset.yaml").write_text("checkpoints:\n  directory: ${ABSENT}/real")
    return lambda *args, **keys: podslice_job(*args, **keys).config.checkpoints.directory


def test_a_files_own_directory_is_replaced(directory_of, tmp_path_factory):
    stand_in = directory_of("job.yaml")
    assert Path(stand_in).parent == tmp_path_factory.getbasetemp()
    assert directory_of("./job.yaml", "checkpoints.keep=1", hosts=2) == stand_in
    assert directory_of(load_config("job.yaml", ["args.steps=2"])) == stand_in
    others = [directory_of("job.yaml", args={"rate": 2}), directory_of("unset.yaml")]
    assert {Path(other).parent for other in others} == {Path(stand_in).parent}
    assert len({stand_in, *others}) == 3
    with pytest.raises(ConfigError, match="ABSENT is not set"):
        directory_of("job.yaml", "env.A=${ABSENT}")


def test_a_directory_that_the_test_names_is_used(directory_of):
    named, section = "checkpoints.directory=real-1", {"directory": "real-1"}
    assert directory_of("job.yaml", named) == "real-1"
    assert directory_of("unset.yaml", checkpoints=section) == "real-1"
    assert directory_of({"checkpoints": section}) == "real-1"
    assert directory_of(load_config("job.yaml", [named])) == "real-1"
    assert directory_of(load_config({"checkpoints": section})) == "real-1"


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
