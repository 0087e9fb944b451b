"""A Ray job needs a name before it keeps checkpoints under a relative path."""

import numpy as np
import pytest

from cluster import checkpoint, errors, start
from cluster.config import ConfigError, load_config


@pytest.fixture
def in_ray_job(tmp_path, monkeypatch):
    folder = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_5f3a"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    return folder


@pytest.mark.parametrize(
    ("file", "default"),
    [("job.yaml", "job"), ("train.yaml", "train"), ("configs/job.yaml", "configs")],
)
def test_a_default_name_is_not_enough(in_ray_job, file, default):
    (in_ray_job / "configs").mkdir()
    (in_ray_job / file).write_text("checkpoints: {directory: runs}")
    with pytest.raises(ConfigError, match=f"To resume .* `name: {default}`"):
        load_config(file)
    assert load_config(load_config(file, [f"name={default}"])).is_named
    for directory in ("/data/runs", "~/runs", "s3://bucket/runs"):
        config = load_config(load_config(file, [f"checkpoints.directory={directory}"]))
        assert (config.name, config.is_named) == (default, False)


@pytest.mark.parametrize("directory", ["runs", "/data/${name}", "{cwd}/runs"])
def test_nor_is_a_dicts(in_ray_job, directory):
    config = {"checkpoints": {"directory": directory.replace("{cwd}", str(in_ray_job))}}
    with pytest.raises(errors.InvalidArgumentError, match="`name`"):
        start(config, in_process=True)


def test_an_unnamed_job_reads_what_was_shipped_and_saves_nothing_relative(in_ray_job, tmp_path):
    checkpoint.write(tmp_path / "podslice_results/job/base", {"w": np.zeros(1)})  # another job's
    checkpoint.write(tmp_path / "laptop/base", {"w": np.ones(1)})
    for file in (tmp_path / "laptop").iterdir():
        file.rename(in_ray_job / file.name)
    with start({}, in_process=True) as job:
        job.restore("base")
        assert job.get("w").tolist() == [1]
        with pytest.raises(errors.InvalidArgumentError, match="no `name`"):
            job.save("base")
        with pytest.raises(errors.InvalidArgumentError, match="no `name`"):
            job.run(lambda worker: worker.save("base"))
    with start({"name": "job"}, in_process=True) as job:
        job.restore("base")
        assert job.get("w").tolist() == [0]
