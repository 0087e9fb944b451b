"""Two real JAX processes that fall out of step, or hold different replicas, commit nothing."""

import time

import jax
import numpy as np
import pytest

from cluster import checkpoint, errors, ops, start

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(podslice_ray, tmp_path_factory):
    checkpoints = {"directory": str(tmp_path_factory.mktemp("run"))}
    with start(
        {"backend": "jax", "hosts": 2, "checkpoints": checkpoints, "hang_timeout": 15}
    ) as job:
        yield job


def placed(worker, value, *axes):
    sharding = jax.NamedSharding(worker.jax_mesh, jax.P(*axes))
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def test_a_background_save_waits_for_no_host_under_any_of_jaxs_settings(job, tmp_path):
    def program(worker):
        state = {"w": placed(worker, np.arange(4, dtype="f"), "x")}
        other = jax.make_mesh((1, 2), ("a", "b"))
        for step, setting in enumerate(
            [
                lambda: jax.set_mesh(other),
                lambda: jax.set_mesh(worker.jax_mesh),
                lambda: jax.transfer_guard("disallow"),
                lambda: jax.enable_x64(True),
                lambda: jax.disable_jit(),
            ]
        ):
            returned = tmp_path / str(step)
            while worker.index == 1 and not returned.exists():  # host 0 must get there alone
                time.sleep(0.01)
            with setting():
                saving = worker.checkpoints.save(step, state)
            returned.touch()
            saving.result()

    job.run(program)
    with checkpoint.open(f"{job.config.checkpoints.directory}/ckpt-4") as stored:
        assert stored.read("w").tolist() == [0, 1, 2, 3]


def test_a_skipped_step_without_collectives_shows_in_the_step_count(job, tmp_path):
    def program(worker):
        state = {"w": placed(worker, np.zeros(4, "f"), "x"), "n": placed(worker, np.zeros((), "i"))}
        if worker.index == 0:
            state = jax.jit(lambda s: jax.tree.map(lambda x: x + 1, s))(state)
        with pytest.raises(errors.InvalidArgumentError, match="'n' has different values"):
            worker.save(tmp_path / "c", state)

    job.run(program)
    assert not list(tmp_path.iterdir())


def test_plain_operands_are_compared_and_one_host_may_compute_alone(job, tmp_path):
    def program(worker):
        x = worker.distribute(np.ones(4, "f"), ("x",))
        loss = ops.sum(x)
        if worker.index == 0:
            assert float(loss * 2) == 8
        worker.save(tmp_path / "good", {"x": x * loss})
        with pytest.raises(errors.InvalidArgumentError, match=r"operand of Mul.*lockstep\.py:\d+"):
            worker.save(tmp_path / "bad", {"x": x * float(worker.index)})

    job.run(program)
    assert [file.name for file in tmp_path.glob("*.index")] == ["good.index"]


def test_a_host_that_skips_a_step_commits_nothing_more(job, tmp_path):
    def program(worker):
        w = placed(worker, np.zeros((2, 2), "f"), "x")
        train = jax.jit(lambda w: w + w.sum(0) + 1, out_shardings=w.sharding)
        for step in range(1, 4):
            if (step, worker.index) != (2, 1):
                w = train(w)
            worker.save(tmp_path / f"c{step}", {"w": w})

    with pytest.raises(errors.Error, match="out of step"):
        job.run(program)
    assert [file.name for file in tmp_path.glob("*.index")] == ["c1.index"]
