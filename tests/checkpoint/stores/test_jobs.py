"""Jobs, the command and TensorFlow, with checkpoints on an object store."""

import os

import numpy as np
import pytest

from cluster import checkpoint
from cluster.config import load_config
from cluster.job import checking

pytestmark = pytest.mark.slow

WEIGHTS = np.arange(24, dtype=np.float32).reshape(4, 6)


def train(worker, steps):
    w = worker.variable("w", WEIGHTS, ("x", None))
    done, _ = worker.checkpoints.restore()
    for step in range(done, steps):
        w.assign(w.value + 1.0)
        worker.checkpoints.save(step + 1)
    return done, w.value.numpy()


def test_a_job_on_ray_needs_credentials_only_in_its_env(s3, podslice_job, monkeypatch):
    with monkeypatch.context() as patch:
        for name in set(s3.env) - {"AWS_EC2_METADATA_DISABLED", "AWS_ENDPOINT_URL"}:
            patch.delenv(name)
        job = podslice_job(hosts=2, env=s3.env, checkpoints={"directory": f"{s3.url}/run"})
        job.put("v", WEIGHTS, ("x", None))
        job.save(f"{s3.url}/ckpt")
        job.put("v", WEIGHTS * 0, ("x", None))
        job.restore(f"{s3.url}/ckpt", sharding={"v": (None, "x")})
        np.testing.assert_array_equal(job.get("v"), WEIGHTS)
        assert [done for done, _ in job.run(train, 1)] == [0, 0]
        assert [done for done, _ in job.run(train, 1)] == [1, 1]
        assert "AWS_SECRET_ACCESS_KEY" not in os.environ
    with checkpoint.open(f"{s3.url}/run") as reader:
        np.testing.assert_array_equal(reader.read("w"), WEIGHTS + 1)


def test_a_directory_resumes_keeps_its_last_and_opens_in_tensorflow(store, thread_job, tmp_path):
    import tensorflow as tf

    keys = {"hosts": 2, "checkpoints": {"directory": store.url, "keep": 2}}
    with thread_job(**keys) as first:
        first.run(train, 2)
    with thread_job(**keys) as second:
        (done, weights), _ = second.run(train, 3)
    assert done == 2
    np.testing.assert_array_equal(weights, WEIGHTS + 3)
    found = {key.partition("/")[0].partition(".")[0] for key in store.names()}
    assert found == {"checkpoint", "ckpt-2", "ckpt-3", "podslice", "record"}
    checkpoint.write(f"{store.url}/twice", {"w": 1})
    checkpoint.write(f"{store.url}/twice", {"w": 2})
    for key in store.names():
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(store.get(key))
    latest = tf.train.latest_checkpoint(str(tmp_path))
    np.testing.assert_array_equal(tf.train.load_variable(latest, "w"), WEIGHTS + 3)
    assert tf.train.load_variable(str(tmp_path / "twice"), "w") == 2


def test_the_command_takes_urls(store, podslice):
    source, target = f"{store.url}/ckpt", f"{store.url}/model.safetensors"
    checkpoint.write(source, {"w": WEIGHTS})
    for arguments in (["convert", source, target], ["diff", source, target]):
        result = podslice("ckpt", *arguments, env=store.env)
        assert result.returncode == 0, result.stdout + result.stderr
    assert store.get("model.safetensors").endswith(WEIGHTS.tobytes())


def test_a_check_saves_there_and_leaves_nothing(store):
    config = load_config({"hosts": 2, "checkpoints": {"directory": store.url}})
    report = checking.check(config, in_process=True)
    assert [host.timings["restore"].is_right for host in report.hosts] == [True, True]
    assert store.names() == []
