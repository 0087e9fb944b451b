"""A restore fills what the program believes it fills, or says so."""

import numpy as np
import pytest

from cluster import checkpoint, errors


@pytest.fixture
def base(tmp_path):
    checkpoint.write(tmp_path / "base", {"model/w": np.ones(2), "b": np.ones(2)})
    return tmp_path / "base"


@pytest.fixture
def job(thread_job):
    return thread_job(hosts=2)


def declare(worker, *names):
    return [worker.variable(name, np.zeros(2)) for name in names]


def test_an_unfilled_variable_is_an_error_that_changes_nothing(job, base):
    with pytest.raises(errors.NotFoundError, match=r"lacks 'w', but holds 'model/w'.*keep"):
        job.run(lambda worker: declare(worker, "w", "b") and worker.restore(base))
    assert not job.get("b").any()


def test_it_can_be_kept(job, base, caplog):
    job.run(lambda worker: declare(worker, "w", "b") and worker.restore(base, missing="keep"))
    assert (job.get("w").tolist(), job.get("b").tolist()) == ([0, 0], [1, 1])
    assert "lacks 'w'" in caplog.text


@pytest.mark.parametrize("names", [("head", "b"), ("head",)])
def test_a_leaf_can_be_kept(job, base, caplog, names):
    def program(worker):
        like = {name: np.zeros(2) for name in names}
        with pytest.raises(errors.NotFoundError, match="'head'"):
            worker.restore(base, like)
        state = worker.restore(base, like, missing="keep")
        assert state["head"] is like["head"]
        return [state[name].sum() for name in names]

    assert job.run(program) == [[0, 2][: len(names)]] * 2
    assert "lacks 'head'" in caplog.text


def test_another_value_of_missing_is_refused(job, base):
    with pytest.raises(errors.InvalidArgumentError, match="not 'skip'"):
        job.run(lambda worker: worker.restore(base, missing="skip"))


def test_the_drivers_restore_must_fill_every_variable(job, base):
    job.run(lambda worker: declare(worker, "w") and None)
    with pytest.raises(errors.NotFoundError, match="lacks 'w'"):
        job.restore(base)


def test_what_the_driver_put_must_be_filled(job, base):
    job.put("w", np.zeros(2))
    with pytest.raises(errors.NotFoundError, match="lacks 'w'"):
        job.run(lambda worker: declare(worker, "b") and worker.restore(base))


def test_an_earlier_runs_variable_counts_only_if_this_run_uses_it(job, base):
    def program(worker, uses):
        declare(worker, "b")
        if uses == "before":
            worker.variables["old"]
        worker.restore(base)
        if uses == "after":
            worker.variables["old"]

    job.run(lambda worker: declare(worker, "old") and None)
    job.run(program, None)
    assert job.get("old").tolist() == [0, 0]
    with pytest.raises(errors.NotFoundError, match="lacks 'old'"):
        job.run(program, "before")
    with pytest.raises(errors.FailedPreconditionError, match=r"'old'.*did not fill"):
        job.run(program, "after")


def test_the_driver_and_a_resume_can_keep_what_is_missing(thread_job, tmp_path):
    checkpoint.write(tmp_path / "ckpt-1", {"w": np.ones(2)})
    job = thread_job(checkpoints={"directory": str(tmp_path)})
    job.put("new", np.zeros(2))
    job.restore(tmp_path / "ckpt-1", missing="keep")
    assert (job.get("w").tolist(), job.get("new").tolist()) == ([1, 1], [0, 0])
    like = {"w": np.zeros(2), "new": 7}
    [(step, state)] = job.run(lambda worker: worker.checkpoints.restore(like, missing="keep"))
    assert (step, state["w"].tolist(), state["new"]) == (1, [1, 1], 7)
