"""A job that will save learns at its start that it cannot. One that only reads writes nothing."""

import errno
import os

import numpy as np
import pytest

from cluster import checkpoint, errors, start

STATE = {"w": np.arange(3)}
PROGRAM = """
import numpy as np

def main(worker, steps=1):
    done, _ = worker.checkpoints.restore({"w": np.arange(3)})
    if not done:
        worker.checkpoints.save(1, {"w": np.arange(3)})
    return done

def evaluate(worker, steps=1):
    return main(worker)
"""


@pytest.fixture
def launch(tmp_path):
    def launch(function="main", steps=1, **keys):
        (tmp_path / "train.py").write_text(PROGRAM)
        config = {
            "program": f"{tmp_path}/train.py:{function}",
            "args": {"steps": steps},
            "checkpoints": {"directory": str(tmp_path / "disk/run"), **keys},
        }
        with start(config, in_process=True) as job:
            return job.run_program()[0]

    (tmp_path / "disk").mkdir()
    return launch


@pytest.fixture
def make_read_only(tmp_path, monkeypatch):
    """Root ignores modes, so the calls fail instead. It gives the writes that were tried."""
    tried, disk = [], str(tmp_path / "disk")

    def open_file(path, flags, *rest, real=os.open, **keys):
        if str(path).startswith(disk) and flags & (os.O_WRONLY | os.O_RDWR):
            tried.append(path)
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, flags, *rest, **keys)

    def make():
        monkeypatch.setattr(os, "open", open_file)
        monkeypatch.setattr(os, "access", lambda path, mode: not str(path).startswith(disk))
        return tried

    return make


def test_a_new_run_with_keep_is_refused_before_its_program(thread_job, tmp_path, make_read_only):
    (tmp_path / "disk").mkdir()
    job = thread_job(hosts=2, checkpoints={"directory": tmp_path / "disk/run", "keep": 2})
    make_read_only()
    for _ in range(2):
        with pytest.raises(errors.FailedPreconditionError, match=r"Read-only.*leave out `keep`"):
            job.run(lambda worker: pytest.fail("the program ran"))


@pytest.mark.parametrize(
    ("has_run", "keys"),
    [
        pytest.param(False, {}, id="nothing-to-read"),
        pytest.param(True, {}, id="the-run-that-wrote-it"),
        pytest.param(True, {"steps": 2, "may_change": ["steps"], "keep": 1}, id="extended"),
    ],
)
def test_a_job_that_resumes_to_train_is_refused_at_once(launch, make_read_only, has_run, keys):
    if has_run:
        launch()
    make_read_only()
    with pytest.raises(errors.FailedPreconditionError, match="checkpoints cannot be saved to"):
        launch(**keys)


@pytest.mark.parametrize(
    ("keys", "is_warned"),
    [
        pytest.param({"function": "evaluate"}, False, id="another-program"),
        pytest.param({"function": "evaluate", "keep": 1}, False, id="with-a-copied-keep"),
        pytest.param({"steps": 2, "may_change": ["steps"]}, True, id="may-or-may-not-save"),
    ],
)
def test_a_job_that_reads_writes_nothing(launch, make_read_only, caplog, keys, is_warned):
    launch()
    tried = make_read_only()
    assert launch(**keys) == 1
    continues_the_run = is_warned  # and so tries to continue its record
    assert [path for path in tried if not (continues_the_run and "/record/" in path)] == []
    assert ("any save will fail" in caplog.text) == is_warned


def test_a_checkpointer_is_checked_only_when_it_resumes_to_train(tmp_path, make_read_only):
    with checkpoint.Checkpointer(folder := tmp_path / "disk/run") as checkpoints:
        checkpoints.save(1, STATE)
    tried, keeping = make_read_only(), checkpoint.Checkpointer(folder, keep=2)
    assert checkpoint.Checkpointer(folder).restore(STATE)[0] == 1
    assert keeping.restore(STATE, step=1)[0] == keeping.restore(STATE, cast=True)[0] == 1
    assert list(checkpoint.Checkpointer(folder / "new", keep=2).watch(timeout=0)) == tried == []
    with pytest.raises(errors.FailedPreconditionError, match="pass `restore` a `step`"):
        keeping.restore(STATE)
    with pytest.raises(errors.FailedPreconditionError, match="use `watch`"):
        checkpoint.Checkpointer(folder / "new").restore(STATE)


def test_the_probe_comes_once_and_leaves_nothing(thread_job, tmp_path, monkeypatch):
    def replace(source, target, real=os.replace):
        renamed.append(target)
        real(source, target)

    renamed = []
    monkeypatch.setattr(os, "replace", replace)
    job = thread_job(hosts=2, checkpoints={"directory": tmp_path / "run", "keep": 2})
    for _ in range(2):
        assert job.run(lambda worker: worker.checkpoints.restore()) == [(0, None)] * 2
    assert os.listdir(tmp_path) == []
    job.run(lambda worker: [worker.checkpoints.save(step, STATE) for step in (1, 2)])
    assert sum(".podslice-tmp-" in name for name in renamed) == 1
