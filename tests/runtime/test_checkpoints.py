"""`worker.checkpoints`: background saves, retention, and what a job resumes from."""

import gc
import os
import shutil
import threading
import weakref

import fsspec
import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.directory import recording, steps
from cluster.checkpoint.directory.state_file import read_state
from cluster.checkpoint.distributed import save_task


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run [1]*? è'\"\\ %s"


@pytest.fixture
def job_at(thread_job, folder):
    jobs = []

    def make(where=folder, **keys):
        for earlier in jobs:
            earlier.close()
        kept = {"directory": str(where), **keys}
        jobs.append(thread_job(name="kept", hosts=2, checkpoints=kept, output=f"{folder}.record"))
        return jobs[-1]

    return make


@pytest.fixture
def gate(monkeypatch):
    """Saves write nothing until it is set."""
    opened, real = threading.Event(), save_task.write_parts

    def write_parts(parts, *rest):
        assert opened.wait(20)
        return real(parts, *rest)

    monkeypatch.setattr(save_task, "write_parts", write_parts)
    return opened


def state_of(worker, step):
    return {"w": worker.distribute(np.full(4, step), ("x",))}


def save(worker, *steps):
    for step in steps:
        worker.checkpoints.save(step, state_of(worker, step))


def resume(worker):
    step, state = worker.checkpoints.restore(state_of(worker, 0))
    assert state["w"].numpy().tolist() == [step] * 4
    return step


def steps_in(folder):
    return sorted(int(name[5:-6]) for name in os.listdir(folder) if name.endswith(".index"))


def flip(file):
    content = file.read_bytes()
    file.write_bytes(bytes([content[0] ^ 1]) + content[1:])


def last_shard(folder, step):
    return folder / f"ckpt-{step}.data-00001-of-00002"


def block(folder, step):
    """Makes the commit of `step` fail."""
    (folder / f"ckpt-{step}.index").mkdir(parents=True)


def test_a_save_returns_at_once_and_later_assignments_stay_out(job_at, folder, gate):
    def program(worker):
        w, plain = worker.variable("w", np.zeros(4), ("x",)), np.zeros(2)
        first = worker.checkpoints.save(1, {"w": w, "plain": plain})
        w.assign(np.ones(4))
        plain += 1
        assert not first.done()
        worker.barrier()
        threading.Timer(0.05, gate.set).start()
        worker.checkpoints.save(2)
        assert first.done()

    job_at().run(program)
    reader = checkpoint.open(folder / "ckpt-1")
    assert not reader.read("w").any()
    assert not reader.read("plain").any()
    assert checkpoint.open(folder).read("w").all()


def test_closing_waits_for_the_save_of_a_run_that_failed(job_at, folder, gate):
    def program(worker):
        save(worker, 1)
        worker.barrier()
        raise KeyError("the program's own")

    job = job_at()
    with pytest.raises(KeyError):
        job.run(program)
    threading.Timer(0.3, gate.set).start()
    job.close()
    assert read_state(folder).latest == "ckpt-1"


def test_a_failure_is_raised_once_and_drops_no_later_save(job_at, folder):
    def program(worker):
        handle = worker.checkpoints.save(1, state_of(worker, 1))
        if worker.index == 0:
            with pytest.raises(errors.InvalidArgumentError):
                handle.result()
            save(worker, 2)
        else:
            with pytest.raises(errors.InvalidArgumentError, match=r"ckpt-1 failed.*2 has started"):
                save(worker, 2)
        save(worker, 3)

    block(folder, 1)
    job_at().run(program)
    assert read_state(folder).all_prefixes == ("ckpt-2", "ckpt-3")


def test_a_failure_that_nobody_read_fails_the_run(job_at, folder):
    block(folder, 1)
    job = job_at()
    with pytest.raises(errors.InvalidArgumentError, match="ckpt-1"):
        job.run(save, 1)
    job.run(save, 2)


@pytest.mark.parametrize("fails", [False, True])
def test_a_snapshot_is_released_though_its_handle_lives(job_at, folder, monkeypatch, fails):
    blocks, real = [], save_task.write_parts

    def write_parts(parts, *rest):
        kinds = [kind for pieces in parts.values() for kind in pieces]
        blocks.extend(weakref.ref(array) for kind in kinds for array in kind.arrays)
        return real(parts, *rest)

    def program(worker):
        handle = worker.checkpoints.save(1, state_of(worker, 1))
        try:
            handle.result()
        except errors.InvalidArgumentError:
            assert fails
        worker.barrier()
        gc.collect()
        return [each() is None for each in blocks]

    monkeypatch.setattr(save_task, "write_parts", write_parts)
    if fails:
        block(folder, 1)
    assert job_at().run(program) == [[True, True]] * 2


@pytest.mark.parametrize(
    ("keys", "saved", "left"),
    [
        pytest.param({}, [1, 2, 3], [1, 2, 3], id="all-by-default"),
        pytest.param({"keep": 2}, [8, 9, 10, 11], [10, 11], id="keep"),
        pytest.param({"keep": 1, "keep_every": 2}, range(6), [0, 2, 4, 5], id="keep-every"),
        pytest.param({"keep_every": 2}, [1, 2, 3], [1, 2, 3], id="keep-every-alone"),
        pytest.param({"keep": 2}, [1, 2, 2, 2], [1, 2], id="one-step-counts-once"),
        pytest.param({"keep": 2}, [8, 9, 1, 2, 3], [2, 3, 8, 9], id="lower-steps-spare-higher"),
        pytest.param({"keep": 2}, [8, 9, 1, 10], [1, 10], id="until-they-pass-them"),
    ],
)
def test_retention(job_at, folder, keys, saved, left):
    job = job_at(**keys)
    job.run(save, *saved)
    assert steps_in(folder) == left
    assert {name.split(".")[0] for name in os.listdir(folder)} == {
        *("checkpoint", "podslice", *map(steps.name_of, left))
    }
    assert sorted(map(steps.step_of, read_state(folder).all_prefixes)) == left
    assert job.run(resume) == [saved[-1]] * 2


def test_nothing_goes_before_the_new_one_is_recorded(job_at, folder, monkeypatch):
    def refuse(*_):
        raise errors.ResourceExhaustedError("no space")

    job = job_at(keep=1)
    job.run(save, 1)
    with monkeypatch.context() as patch:
        patch.setattr(recording, "write_state", refuse)
        with pytest.raises(errors.ResourceExhaustedError):
            job.run(save, 2)
    assert job.run(resume) == [1, 1]
    job.run(save, 3)
    assert steps_in(folder) == [3]


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_only_our_own_are_removed_wherever_the_directory_goes(job_at, folder, tmp_path, move):
    checkpoint.write(folder / "ckpt-1", {"w": np.full(4, 1)})
    with job_at() as first:
        first.run(save, 2, 3, 4)
    checkpoint.write(folder / "ckpt-3", {"the user's": 3})
    for name in ("ckpt-2.meta", "ckpt-2.data-00000-of-00007", "ckpt-9_temp", "x.podslice-tmp-1"):
        (folder / name).write_text("the user's")
    before = set(os.listdir(folder))
    moved = tmp_path / "moved"
    move(folder, moved)
    job = job_at(moved, keep=1)
    assert job.run(resume) == [4, 4]
    job.run(save, 5)
    ends = (".index", ".data-00000-of-00002", ".data-00001-of-00002")
    assert before - set(os.listdir(moved)) == {f"ckpt-{n}{end}" for n in (2, 4) for end in ends}
    assert move is shutil.move or set(os.listdir(folder)) == before


def test_a_damaged_ledger_proves_nothing(job_at, folder):
    job = job_at(keep=1)
    job.run(save, 1)
    (folder / "podslice.json").write_text('{"checkpoints": {"ckpt-1": {"digest": 1}}}')
    job.run(save, 2, 3)
    assert steps_in(folder) == [1, 3]


def test_tensorflow_and_podslice_take_turns_in_a_copied_directory(job_at, tmp_path):
    import tensorflow as tf

    first, copy = tmp_path / "first", tmp_path / "copy è"
    prefixes = [f"{first}/ckpt-{step}" for step in (1, 2)]
    for step, prefix in enumerate(prefixes, 1):
        tensors = [np.full(4, step)]
        tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["w"], shape_and_slices=[""], tensors=tensors)
    tf.compat.v1.train.update_checkpoint_state(str(first), prefixes[1], prefixes)
    shutil.copytree(first, copy)
    checkpoint.write(prefixes[1], {"w": np.full(4, -1)})  # the absolute path now misleads
    job = job_at(copy, keep=1)
    assert job.run(resume) == [2, 2]
    job.run(save, 3, 4)
    assert tf.train.latest_checkpoint(str(copy)) == f"{copy}/ckpt-4"
    listed = tf.train.get_checkpoint_state(str(copy)).all_model_checkpoint_paths
    assert list(listed) == [f"{copy}/ckpt-{step}" for step in steps_in(copy)]
    assert steps_in(copy) == [1, 2, 4]


@pytest.mark.parametrize(
    "harm",
    [
        pytest.param(lambda at: flip(last_shard(at, 3)), id="a-bit-that-one-host-reads"),
        pytest.param(lambda at: os.truncate(last_shard(at, 3), 3), id="short-data"),
        pytest.param(lambda at: last_shard(at, 3).unlink(), id="no-data"),
        pytest.param(lambda at: flip(at / "ckpt-3.index"), id="index"),
        pytest.param(lambda at: (at / "ckpt-3.index").unlink(), id="no-index"),
    ],
)
def test_a_damaged_latest_falls_back_and_is_not_counted(job_at, folder, caplog, harm):
    job_at().run(save, 1, 2, 3)
    harm(folder)
    assert job_at().run(resume) == [2, 2]
    damaged, fallback = (r.getMessage() for r in caplog.records if r.levelname == "WARNING")
    assert f"DAMAGED CHECKPOINT {folder}/ckpt-3" in damaged
    assert "ckpt-2" in fallback
    job_at(keep=2).run(save, 4)
    assert read_state(folder).all_prefixes[0] == "ckpt-2"
    assert 1 not in steps_in(folder)
    assert 2 in steps_in(folder)


@pytest.mark.parametrize("file", ["ckpt-2.index", "ckpt-2.data-00001-of-00002"])
def test_a_damaged_step_that_is_saved_again_counts_again(job_at, folder, file):
    job = job_at(keep=2)
    job.run(save, 1, 2)
    flip(folder / file)
    assert job.run(resume) == [1, 1]
    job.run(save, 2)
    assert job.run(resume) == [2, 2]
    job.run(save, 3)
    assert steps_in(folder) == [2, 3]
    assert not last_shard(folder, 2).exists()


@pytest.mark.parametrize(
    ("tensors", "error"),
    [
        pytest.param({"other": np.full(4, 2)}, errors.NotFoundError, id="name"),
        pytest.param({"w": np.full(4, 2), "more": 1}, errors.InvalidArgumentError, id="extra"),
        pytest.param({"w": np.full(5, 2)}, errors.InvalidArgumentError, id="shape"),
        pytest.param({"w": np.full(4, 2.0)}, errors.InvalidArgumentError, id="dtype"),
    ],
)
def test_a_mismatch_does_not_fall_back(job_at, tensors, error):
    job = job_at()
    job.run(save, 1)
    job.run(lambda worker: worker.checkpoints.save(2, tensors))
    with pytest.raises(error, match="ckpt-2"):
        job.run(resume)


def test_storage_that_fails_does_not_fall_back(job_at, monkeypatch):
    job, real = job_at(), os.open
    job.run(save, 1, 2)

    def failing(path, *args, **kwargs):
        if "ckpt-2.data" in str(path):
            raise OSError(5, "Input/output error")
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", failing)
    with pytest.raises(errors.UnavailableError):
        job.run(resume)


@pytest.mark.parametrize("content", [None, b"", b"\xff{"], ids=["missing", "empty", "garbage"])
def test_a_lost_state_file_loses_no_checkpoint(job_at, folder, content):
    job = job_at(keep=2)
    job.run(save, 9, 10)
    (folder / "checkpoint").unlink()
    if content is not None:
        (folder / "checkpoint").write_bytes(content)
    assert job.run(resume) == [10, 10]
    job.run(save, 11)
    assert read_state(folder).all_prefixes == ("ckpt-10", "ckpt-11")


def test_a_first_commit_counts_before_its_state_file(job_at, monkeypatch):
    job = job_at()
    assert job.run(resume) == [0, 0]
    monkeypatch.setattr(recording, "record", lambda *_: None)
    job.run(save, 7)
    assert job.run(resume) == [7, 7]


def remove(folder, *starts):
    for name in os.listdir(folder):
        if name.startswith(starts):
            (folder / name).unlink()


def unmount(folder):
    shutil.rmtree(folder)
    folder.symlink_to(folder.parent / "not mounted")


@pytest.mark.parametrize(
    ("harm", "error"),
    [
        pytest.param(lambda at: flip(last_shard(at, 1)), errors.DataLossError, id="all-damaged"),
        pytest.param(lambda at: remove(at, "ckpt"), errors.DataLossError, id="only-the-state"),
        pytest.param(lambda at: remove(at, "c"), errors.DataLossError, id="only-the-manifest"),
        pytest.param(unmount, errors.UnavailableError, id="link-to-nowhere"),
    ],
)
def test_a_job_that_has_saved_never_starts_from_zero(job_at, folder, harm, error):
    job = job_at()
    job.run(save, 1)
    harm(folder)
    with pytest.raises(error):
        job.run(resume)


def test_retention_and_fallback_at_a_url(job_at, tmp_path):
    url, store = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    checkpoint.write(f"{url}/ckpt-0", {"the user's": 0})
    job = job_at(url, keep=2)
    job.run(save, 1, 2, 3)
    store.pipe(f"{url}/ckpt-3.data-00001-of-00002", bytes(16))
    assert job.run(resume) == [2, 2]
    job.run(save, 4)
    assert read_state(url).all_prefixes == ("ckpt-2", "ckpt-4")
    job.run(save, 5)
    left = {os.path.basename(name).split(".")[0] for name in store.find(url)}
    assert left == {"checkpoint", "podslice", "ckpt-0", "ckpt-4", "ckpt-5"}


def test_a_background_save_leaves_the_programs_garbage_collection_alone(job_at, monkeypatch):
    usual, seen, write = gc.get_threshold(), [], save_task.write_parts

    def watched(parts, *rest):
        seen.append(gc.get_threshold())
        return write(parts, *rest)

    monkeypatch.setattr(save_task, "write_parts", watched)
    job_at().run(lambda worker: worker.checkpoints.save(1, {"step": 1}).result())
    assert seen == [usual]
