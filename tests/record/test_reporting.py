"""`worker.report`, in jobs of threads."""

import threading
import time

import ml_dtypes
import numpy as np
import pytest

from cluster import errors, ops


@pytest.mark.parametrize("asynchronous", [False, True])
def test_every_kind_of_scalar_is_averaged_over_its_hosts(run_job, shown, tmp_path, asynchronous):
    def program(worker):
        x, changing = worker.distribute(np.float32([1, 2, 3, 6]), ("x",)), np.array(1.0)
        worker.report(
            np.int64(1),
            python=worker.index,
            flag=True,
            half=ml_dtypes.bfloat16(0.5),
            changing=changing,
            mesh=ops.mean(x),
            eager=worker.context.tensor(np.float32([2])) + 1.0,
            variable=worker.variable("v", np.float32(4)),
            **{"a/b": np.nan, "time": -np.inf, "self": 1},
        )
        changing += 1
        if worker.index == 1:
            worker.report(step=2, python=7)

    run_job(program, context={"asynchronous": asynchronous})
    metrics = shown(tmp_path / "run")["metrics"]
    assert metrics.pop("python") == [[1, 0.5], [2, 7]]
    assert {name: value for name, [(_, value)] in metrics.items()} == {
        "flag": 1,
        "half": 0.5,
        "changing": 1,
        "mesh": 3,
        "eager": 3,
        "variable": 4,
        "a/b": "NaN",
        "time": "-Infinity",
        "self": 1,
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: w.report({"loss": 1}), r"report\(step, \*\*metrics\)"),
        (lambda w: w.report(1.5, loss=1), "whole number"),
        (lambda w: w.report(2**60, loss=1), "whole number"),
        (lambda w: w.report(1, loss="low"), "loss: it is 'low', and not a number"),
        (lambda w: w.report(1, loss=np.ones(3)), r"float64\[3\]: reduce it"),
        (lambda w: w.report(1, loss=1j), "not a number"),
        (lambda w: w.report(1, loss=10**400), "too large"),
        (lambda w: w.report(1, loss=w.distribute(np.ones(1), ("x",))), "sharded: reduce it"),
    ],
)
def test_what_is_no_scalar_is_refused_at_the_call(run_job, call, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        run_job(call)


def test_a_report_waits_for_no_other_host(run_job, shown, tmp_path):
    done = threading.Event()

    def program(worker):
        assert worker.index == 0 or done.wait(60)
        for step in range(2000):
            worker.report(step, host=worker.index)
        done.set()

    run_job(program)
    assert shown(tmp_path / "run")["metrics"]["host"] == [[step, 0.5] for step in range(2000)]


def test_a_report_waits_for_no_device_and_outlasts_a_donation(run_job, shown, tmp_path):
    import jax

    def program(worker):
        big = jax.numpy.ones((2000, 2000))
        slow_zero = jax.jit(lambda a: jax.lax.fori_loop(0, 12, lambda _, b: b @ a * 0, a)[0, 0])
        step_of = jax.jit(lambda n: (n + 1, 2 * n, (n + 1).astype(int)), donate_argnums=0)
        jax.numpy.copy(step_of(jax.numpy.zeros(()))[0])  # so that nothing is compiled below
        count = slow_zero(big)
        for _ in range(5):
            count, loss, step = step_of(count)
            worker.report(step, count=count, loss=loss)
        assert not loss.is_ready()
        with pytest.raises(errors.InvalidArgumentError, match="being traced"):
            jax.jit(lambda x: worker.report(1, x=x))(1.0)

    run_job(program, hosts=1)
    assert shown(tmp_path / "run")["metrics"] == {
        "count": [[step, step] for step in range(1, 6)],
        "loss": [[step, 2 * step - 2] for step in range(1, 6)],
    }


def test_the_host_that_the_others_wait_for_is_named(run_job, shown, cli, tmp_path, caplog):
    def program(worker):
        for step in range(16):
            time.sleep(0.15 if worker.index == 1 else 0.02)
            worker.report(step, loss=worker.all_reduce(1.0))

    run_job(program, hosts=3)
    assert [each["host"] for each in shown(tmp_path / "run")["slow_hosts"]] == [1]
    assert "host 1 is steadily slower" in caplog.text
    assert "host 1 is steadily slower" in cli("show", tmp_path / "run").stdout
