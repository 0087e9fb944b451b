"""A directory belongs to one run, and its good checkpoints are neither lost nor passed over."""

import errno
import fcntl
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import checkpoint, errors, start
from cluster.checkpoint.directory import lease
from cluster.checkpoint.directory.owner import OWNER_FILE, Owner, read_owner, write_owner
from cluster.checkpoint.directory.recording import record
from cluster.checkpoint.directory.retention import Retention
from cluster.checkpoint.distributed.disks import Disks
from cluster.checkpoint.pieces import nans

pytestmark = pytest.mark.slow

PROGRAM = """
import numpy as np
def main(worker, steps=2, rate=1, saves=True, restores=True, **others):
    done, state = worker.checkpoints.restore({"w": 0}) if restores else (0, {"w": 0})
    for step in range(done + 1, steps + 1):
        state = {"w": state["w"] + rate}
        if saves:
            worker.checkpoints.save(step, state)
    return state["w"]
def evaluate(worker, **others):
    return worker.checkpoints.restore({"w": 0})[1]["w"]
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def launch(tmp_path):
    def run(program="train.py:main", may_change=(), **args):
        keys = {"directory": "out", "may_change": list(may_change)}
        (tmp_path / "job.yaml").write_text(
            json.dumps({"program": program, "args": args, "hosts": 2, "checkpoints": keys})
        )
        with start(tmp_path / "job.yaml", in_process=True) as job:
            return job.run_program()[0]

    (tmp_path / "src").mkdir()
    for name in ("train.py", "src/train.py", "second.py"):
        (tmp_path / name).write_text(PROGRAM)
    return run


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "record"}


def steps_in(folder):
    return sorted(int(file.stem[5:]) for file in folder.glob("*.index"))


def save(worker, step, **state):
    worker.checkpoints.save(step, state or {"w": np.full(2, step)}).result()


@pytest.mark.parametrize("restores", [True, False], ids=["at-restore", "at-save"])
def test_other_args_are_refused_with_the_difference_and_both_cures(launch, folder, restores):
    launch(rate=1, restores=restores, optimizer={"beta": 0.9, "name": "adam"}, gone=1)
    before = files_in(folder)
    with pytest.raises(errors.FailedPreconditionError) as caught:
        launch(rate=5, restores=restores, optimizer={"beta": 0.8, "name": "adam"}, new=[1])
    assert str(caught.value).splitlines()[1:5] == [
        "  args.rate: 1 there, 5 here",
        "  args.optimizer.beta: 0.9 there, 0.8 here",
        "  args.gone: 1 there, not given here",
        "  args.new: not given there, [1] here",
    ]
    assert "${args.rate}" in str(caught.value)
    assert "may_change: [rate, optimizer.beta, gone, new]" in str(caught.value)
    assert files_in(folder) == before


def test_what_may_change_does_and_is_recorded(launch, folder):
    launch(steps=2, logs={"every": 1}, rate=1)
    assert launch(may_change=["steps", "logs"], steps=3, logs={"every": 2}, rate=1.0) == 3
    assert read_owner(str(folder)).args["steps"] == 3
    with pytest.raises(errors.FailedPreconditionError, match="steps_per_epoch"):
        launch(may_change=["steps"], steps=3, logs={"every": 2}, rate=1, steps_per_epoch=7)


def test_another_program_restores_and_saves_only_if_allowed(launch, folder):
    launch(rate=2)
    before = files_in(folder)
    assert launch("train.py:evaluate", split="test") == 4
    with pytest.raises(errors.FailedPreconditionError, match=r"train\.py:main.*may_change"):
        launch("second.py:main", rate=2, steps=3)
    assert files_in(folder) == before
    assert launch("second.py:main", may_change=["program", "steps"], rate=2, steps=3) == 6


@pytest.mark.parametrize("program", ["./train.py:main", "src/train.py:main", "{}/train.py:main"])
def test_another_spelling_of_the_program_is_no_way_around(launch, tmp_path, program):
    launch(rate=1)
    with pytest.raises(errors.FailedPreconditionError, match="rate"):
        launch(program.format(tmp_path), rate=5)


def test_a_directory_with_no_record_or_no_checkpoint_is_adopted(launch, folder):
    checkpoint.write(folder / "ckpt-1", {"w": 10})
    assert launch(rate=1) == 11
    with pytest.raises(errors.FailedPreconditionError):
        launch(rate=2)
    for file in folder.iterdir():
        if file.name not in (OWNER_FILE, "record"):
            file.unlink()
    assert launch(rate=2) == 4


def test_a_damaged_record_is_not_taken_for_none(launch, folder):
    launch()
    (folder / OWNER_FILE).write_text('{"program": 1')
    with pytest.raises(errors.DataLossError, match="delete that file"):
        launch(rate=5)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(VALUES)
def test_any_args_equal_their_own_record_and_no_other(tmp_path_factory, value):
    where = str(tmp_path_factory.mktemp("owner"))
    owner = Owner.of("train.py:main", where, {"a": value}, ())
    write_owner(where, owner)
    owner.check_writer(where, read_owner(where))
    with pytest.raises(errors.FailedPreconditionError):
        Owner.of("train.py:main", where, {"a": [value]}, ()).check_reader(where, read_owner(where))


def test_objects_in_args_are_told_apart_by_value_and_not_by_address():
    def owner(value):
        return Owner.of("train.py:main", "/", {"a": value}, ())

    changed = np.zeros(5000)
    changed[2500] = 1
    assert owner(np.zeros(5000)) == owner(np.zeros(5000)) != owner(changed)
    first, second = object(), object()
    assert owner(first) == owner(second)


def test_one_writer_at_a_time_and_any_number_of_readers(thread_job, folder, monkeypatch):
    monkeypatch.setattr(lease, "_EXIT_SECONDS", 0)
    keys = {"checkpoints": {"directory": str(folder), "keep": 1}}
    first, second = thread_job(name="first", **keys), thread_job(**keys)
    assert second.run(lambda worker: worker.checkpoints.restore()) == [(0, None)]
    first.run(save, 1)
    before = files_in(folder)
    with pytest.raises(errors.FailedPreconditionError, match=rf"'first' \(process {os.getpid()}"):
        second.run(save, 2)
    assert second.run(lambda worker: worker.checkpoints.restore({"w": np.arange(2)})[0]) == [1]
    assert files_in(folder) == before
    first.close()
    second.run(save, 2)
    assert steps_in(folder) == [2]


def refuse_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [lambda *_: None, refuse_locks], ids=["all-granted", "none"])
def test_without_locks_a_second_writer_is_still_refused(thread_job, folder, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    first, second = (thread_job(name=name, checkpoints={"directory": folder}) for name in "ab")
    first.run(save, 1)
    with pytest.raises(errors.FailedPreconditionError, match="the job 'a'"):
        second.run(save, 2)
    first.run(save, 3)
    first.close()
    second.run(save, 5)
    assert steps_in(folder) == [1, 3, 5]


def test_a_writer_yields_to_one_that_came_past_its_lock(thread_job, folder):
    first = thread_job(checkpoints={"directory": folder})
    first.run(save, 1)
    (folder / lease.LEASE_FILE).write_bytes(lease.Holder("b", "the job 'b'").encode())
    with pytest.raises(errors.FailedPreconditionError, match="the job 'b'"):
        first.run(save, 2)
    first.close()
    assert (steps_in(folder), (folder / lease.LEASE_FILE).exists()) == ([1], True)


def test_a_killed_writer_leaves_the_directory_free(thread_job, folder, monkeypatch):
    script = """if True:
        import os, sys
        from cluster import start
        job = start({"checkpoints": {"directory": sys.argv[1]}}, in_process=True)
        job.run(lambda worker: worker.checkpoints.save(1, {"w": 1}))
        os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == -signal.SIGKILL
    assert (folder / lease.LEASE_FILE).exists()
    monkeypatch.setattr(lease, "_EXIT_SECONDS", 0)  # so any wait at all would be a refusal
    thread_job(checkpoints={"directory": str(folder)}).run(save, 2)
    assert steps_in(folder) == [1, 2]


@pytest.mark.parametrize("state", [None, {}, {"optimizer": None, "layers": []}])
def test_a_save_of_no_tensors_is_refused(thread_job, folder, state):
    job = thread_job(hosts=2, checkpoints={"directory": str(folder), "keep": 1})
    job.run(save, 1)
    for call in (
        lambda w: w.checkpoints.save(2, state),
        lambda w: w.save(folder / "ckpt-1", state),
    ):
        with pytest.raises(errors.InvalidArgumentError, match="nothing to save"):
            job.run(call)
    assert checkpoint.open(folder).read("w").tolist() == [1, 1]


FLOATS = ["float16", "float32", "float64", ">f4", "complex64", ml_dtypes.bfloat16]


@pytest.mark.parametrize("size", [4, 3 << 20], ids=["tiny", "several-spans"])
@pytest.mark.parametrize("dtype", [*FLOATS, ml_dtypes.float8_e4m3fn], ids=str)
def test_the_checkpoint_before_the_first_nan_stays(thread_job, folder, caplog, dtype, size):
    def program(worker, steps, first_nan):
        for step in steps:
            weights = np.ones(size, dtype)
            weights[-1] = np.nan if step >= first_nan else 1  # on the second host alone
            mask = np.float32([0, -np.inf])
            w = worker.distribute(weights, ("x",))
            save(worker, step, w=w, mask=mask, best=float("inf"), unset=float("nan"), count=step)

    keys = {"hosts": 2, "checkpoints": {"directory": str(folder), "keep": 1}}
    with thread_job(**keys) as job:
        job.run(program, range(1, 5), 3)
    [warning] = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert f"'w' holds NaNs in {folder}/ckpt-3" in warning
    assert "ckpt-2" in warning
    job = thread_job(**keys)
    job.run(program, [5], 3)
    assert steps_in(folder) == [2, 5]
    job.run(program, [6], 7)
    assert steps_in(folder) == [6]


def test_a_metric_that_turned_nan_does_not_hide_the_weights_doing_so(thread_job, folder, caplog):
    def program(worker):
        for step in range(1, 8):
            save(worker, step, metric=np.nan if step >= 2 else 0.0, w=np.nan if step >= 5 else 0.0)
        caplog.clear()
        worker.checkpoints.restore({"metric": 0.0, "w": 0.0})

    thread_job(checkpoints={"directory": str(folder), "keep": 1}).run(program)
    assert steps_in(folder) == [1, 4, 7]
    assert "'w' holds NaNs" in caplog.text


def test_checkpoints_that_nobody_looked_into_all_stay_after_a_nan(thread_job, folder):
    with thread_job(checkpoints={"directory": str(folder)}) as job:
        job.run(lambda worker: [save(worker, step, w=0.0) for step in (1, 2)])
    manifest = json.loads((folder / "podslice.json").read_text())
    (folder / "podslice.json").write_text(json.dumps({"checkpoints": manifest["checkpoints"]}))
    thread_job(checkpoints={"directory": str(folder), "keep": 1}).run(save, 3, w=np.nan)
    assert steps_in(folder) == [1, 2, 3]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_is_judged_as_numpy_does(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(values)
    assert not nans.has_nans(values[~is_nan])
    assert all(nans.has_nans(each) for each in values[is_nan].reshape(-1, 1))


@pytest.mark.parametrize("first", ["save", "restore"])
@pytest.mark.parametrize("is_empty", [False, True], ids=["gone", "empty-mount-point"])
def test_step_zero_is_an_error_once_the_job_has_seen_more(thread_job, folder, first, is_empty):
    def restore(worker):
        return worker.checkpoints.restore({"w": np.arange(2)})

    job = thread_job(hosts=2, checkpoints={"directory": str(folder)}, output=f"{folder}.record")
    if first == "save":
        job.run(save, 1)
    else:
        checkpoint.write(folder / "ckpt-1", {"w": np.arange(2)})
        job.run(restore)
    shutil.rmtree(folder)
    if is_empty:
        folder.mkdir()
    with pytest.raises(errors.FailedPreconditionError, match="earlier in this job"):
        job.run(restore)


@pytest.mark.parametrize(
    ("files", "tool"),
    [
        (["best/_CHECKPOINT_METADATA", "best/state/_METADATA"], "Orbax"),
        (["step-7/.metadata", "step-7/__0_0.distcp"], "PyTorch"),
    ],
)
def test_another_tools_run_is_not_step_zero(thread_job, folder, files, tool):
    for file in (folder / name for name in files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("{}")
    with pytest.raises(errors.FailedPreconditionError, match=tool):
        thread_job(checkpoints={"directory": str(folder)}).run(lambda w: w.checkpoints.restore())


def test_a_real_step_zero_can_be_told_from_none(thread_job, folder):
    def program(worker):
        like = {"w": np.arange(2)}
        assert worker.checkpoints.restore(like)[1] is like
        save(worker, 0)
        step, state = worker.checkpoints.restore(like)
        assert (step, state is like, state["w"].tolist()) == (0, False, [0, 0])

    thread_job(checkpoints={"directory": str(folder)}).run(program)


def overtake(monkeypatch, folder, steps):
    """Each of `steps` is saved, with `keep: 1`, just after a reader has opened the one before."""
    find = Disks.find.__wrapped__

    def commit(step):
        checkpoint.write(folder / f"ckpt-{step}", {"w": np.full(2, step)})
        record(str(folder), step, Retention(keep=1))

    def find_and_fall_behind(self, path):
        for found in find(self, path):
            if (step := next(steps, None)) is not None:
                commit(step)
            yield found

    commit(1)
    monkeypatch.setattr(Disks, "find", contextmanager(find_and_fall_behind))


READS = {
    "resume": lambda worker, like: worker.checkpoints.restore(like)[1],
    "restore": lambda worker, like: worker.restore(worker.checkpoints.directory, like),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_reader_that_retention_overtakes_takes_the_new_latest(
    thread_job, folder, monkeypatch, caplog, read
):
    overtake(monkeypatch, folder, iter([2, 3, 4]))
    job = thread_job(hosts=2, checkpoints={"directory": str(folder)})
    assert [each["w"].tolist() for each in job.run(read, {"w": np.arange(2)})] == [[4, 4]] * 2
    assert "DAMAGED" not in caplog.text


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_reader_that_never_catches_up_says_so(thread_job, folder, monkeypatch, read):
    overtake(monkeypatch, folder, itertools.count(2))
    with pytest.raises(errors.UnavailableError, match="raise `keep`"):
        thread_job(checkpoints={"directory": str(folder)}).run(read, {"w": np.arange(2)})


def test_a_job_that_restored_before_a_rival_finished_cannot_set_it_back(thread_job, folder):
    def train(worker, steps):
        for step in steps:
            save(worker, step, w=float(step))

    def resume(worker):
        return worker.checkpoints.restore({"w": 0.0})[0]

    keys = {"name": "twice", "checkpoints": {"directory": str(folder), "keep": 2}}
    first, second = thread_job(**keys), thread_job(**keys)
    first.run(train, [1, 2])
    assert second.run(resume) == [2]
    first.run(train, [9, 10])
    first.close()
    with pytest.raises(errors.FailedPreconditionError, match="since this one restored"):
        second.run(train, [3])
    assert second.run(resume) == [10]
    second.run(train, [11])
    assert steps_in(folder) == [10, 11]


def test_a_save_by_path_into_the_directory_needs_its_lease_too(thread_job, folder):
    keys = {"name": "twice", "checkpoints": {"directory": str(folder)}}
    first, second = thread_job(**keys), thread_job(**keys)
    first.run(lambda worker: save(worker, 1, w=1.0))
    with pytest.raises(errors.FailedPreconditionError, match="is running and saves to"):
        second.run(lambda worker: worker.save(folder / "ckpt-1", {"w": 5.0}))
    first.run(lambda worker: worker.save(folder / "best", {"w": 1.0}))
    assert checkpoint.open(folder).read("w") == 1
