"""The promises of a directory, through the real gcsfuse with every cache kept for ever."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint import Checkpointer
from cluster.checkpoint.directory import lease
from cluster.checkpoint.distributed import save_group
from cluster.runtime.file_server import FileServer
from cluster.storage import stale_metadata
from cluster.storage.files import DISK

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.05)


def state(step):
    return {"w": np.full(3, step)}


def train(folder, *steps):
    with Checkpointer(folder, keep=1) as checkpoints:
        done, _ = checkpoints.restore(state(0))
        for step in steps:
            checkpoints.save(step, state(step)).result()
    return done


def latest(folder):
    return checkpoint.open(folder).read("w")[0]


def test_large_files_are_streamed_in_order(bucket, thread_job):
    here, there = bucket.mount("--write-global-max-blocks=-1"), bucket.mount()
    large = {"w": np.arange(5 << 20, dtype=np.float32)}
    checkpoint.write(here / "written", large)
    thread_job().run(lambda worker: worker.save(here / "saved", large))
    log = bucket.log_of(here).read_text()
    assert "WriteFile" in log
    assert not re.findall(r"OutOfOrder|Fallocate|staged write", log)
    for name in ("written", "saved"):
        np.testing.assert_array_equal(checkpoint.open(there / name).read("w"), large["w"])
    assert FileServer().expect([str(here / "streamed")]) is False


def test_a_run_moves_between_nodes_that_remember_it_as_it_was(bucket, monkeypatch):
    monkeypatch.setattr(stale_metadata, "MAX_AGE_SECONDS", 1000)  # a resume must not need it
    first, second, reader = (bucket.mount(*each) / "run" for each in ([], [], ["-o", "ro"]))
    for step, node in enumerate((first, second, first, second)):
        assert train(node, step + 1) == step
        assert latest(reader) == step + 1
    assert [name for name in bucket.names() if "ckpt" in name] == [
        "run/ckpt-4.data-00000-of-00001",
        "run/ckpt-4.index",
    ]
    with pytest.raises(errors.NotFoundError):
        checkpoint.open(reader / "ckpt-3")
    for name in bucket.names():
        bucket.delete(name)
    assert train(second, 4) == 0
    assert train(first) == 4


def test_a_node_that_saw_the_directory_empty_finds_what_another_saved(bucket):
    here, there = bucket.mount(), bucket.mount()
    assert list(there.iterdir()) == []
    train(here, 1)
    assert train(there) == 1


def test_a_prefix_that_another_node_replaced_is_read_anew(bucket, monkeypatch):
    monkeypatch.setattr(stale_metadata, "MAX_AGE_SECONDS", 0)
    monkeypatch.setattr(stale_metadata, "_REST", 0)
    here, there = bucket.mount(), bucket.mount()
    for step in (1, 2, 3):
        for name in ("last", "last.safetensors"):
            checkpoint.write(here / name, state(step))
            assert latest(there / name) == step


def test_a_second_writer_on_another_node_is_refused_before_it_writes(bucket):
    here, there = bucket.mount(), bucket.mount()
    with Checkpointer(here) as first, Checkpointer(there) as second:
        assert second.steps() == []
        first.save(1, state(1)).result()
        before = bucket.names()
        with pytest.raises(errors.FailedPreconditionError, match="another Checkpointer"):
            second.save(2, state(2)).result()
        assert bucket.names() == before
        first.save(3, state(3)).result()
        first.close()
        assert second.restore(state(0))[0] == 3
        second.save(4, state(4)).result()
    assert lease.LEASE_FILE not in bucket.names()


def test_of_the_nodes_that_outwait_a_dead_writer_one_gets_in(bucket, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2.0)
    bucket.put(lease.LEASE_FILE, lease.Holder("dead", "a job that was killed" * 5).encode())
    rivals = [lease.lease_on(str(bucket.mount()), lease.Holder(n, n)) for n in "abc"]

    def take(rival):
        with suppress(errors.FailedPreconditionError):
            return rival.hold()
        return False

    with ThreadPoolExecutor(len(rivals)) as pool:
        assert sorted(pool.map(take, rivals)) == [False, False, True]
    for rival in rivals:
        rival.release()
    assert bucket.names() == []


@pytest.mark.parametrize(
    "denied", [r"parts/.*data", r"merged", r"\.of-", r"^c\.data", r"^c\.index"]
)
def test_an_upload_that_fails_at_close_fails_the_save(bucket, denied):
    here = bucket.mount()
    checkpoint.write(here / "c", state(1))
    bucket.put("deny", denied.encode())
    with pytest.raises(errors.FailedPreconditionError, match="Permission denied"):
        checkpoint.write(here / "c", state(2))
    assert latest(bucket.mount() / "c") == 1


def test_a_name_that_another_node_has_taken_is_not_claimed(bucket):
    here = bucket.mount()
    assert not (here / "name").exists()
    bucket.put("name", b"theirs")
    with pytest.raises(errors.AlreadyExistsError):
        DISK.create_empty(str(here / "name"))


@pytest.mark.parametrize("options", [(), ("-o", "ro")], ids=["no-right", "read-only"])
def test_a_bucket_that_takes_no_writes_is_refused_at_the_resume(bucket, options):
    train(bucket.mount() / "run", 1)
    bucket.put("deny", b".")
    folder = bucket.mount(*options) / "run"
    with pytest.raises(errors.FailedPreconditionError, match=f"with gs://{bucket.name}/run "):
        train(folder)
    assert Checkpointer(folder).restore(state(0))[0] == 1
    assert sorted(os.listdir(folder)) == [name[4:] for name in bucket.names() if "/" in name]


def test_a_frozen_mount_fails_each_call_and_the_run_goes_on_once_it_thaws(bucket, monkeypatch):
    monkeypatch.setattr(save_group, "GRACE_SECONDS", 0)
    train(run := (here := bucket.mount()) / "run", 1)
    reader, writer = (Checkpointer(run, timeout=1) for _ in range(2))
    before = set(threading.enumerate())
    bucket.daemons[here].send_signal(signal.SIGSTOP)
    try:
        for call in (
            lambda: checkpoint.restore(run, state(0), timeout=1),
            lambda: reader.restore(state(0)),
            lambda: writer.save(2, state(2)).result(),
        ):
            with pytest.raises(errors.DeadlineExceededError, match="did not answer rank 0"):
                call()
    finally:
        bucket.daemons[here].send_signal(signal.SIGCONT)
    for thread in set(threading.enumerate()) - before:
        if thread.name == "podslice-storage":
            thread.join(60)
    writer.close()
    assert train(run, 3) == 1
    assert latest(run) == 3
