"""A job's directory on an object store: one live writer, and a store that goes away."""

import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.directory import lease
from cluster.checkpoint.distributed import outages

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 3.0)
    monkeypatch.setattr(outages, "FIRST_PAUSE_SECONDS", 0.05)


def save(worker, step):
    return worker.checkpoints.save(step, {"w": np.full(2, step)})


def steps_in(store):
    return [
        int(name[5:-6]) for name in store.names() if name.endswith(".index") and "/" not in name
    ]


def go_away(proxy, worker):
    worker.barrier()
    proxy.fault = lambda request: 503


def come_back_once_missed(proxy, caplog):
    def wait():
        deadline = time.monotonic() + 60
        while "STORAGE IS AWAY" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        proxy.fault = lambda request: None

    threading.Thread(target=wait, daemon=True).start()


def test_a_live_writer_keeps_a_second_out_until_it_closes(store, thread_job):
    first, second = (thread_job(name=name, checkpoints={"directory": store.url}) for name in "ab")
    first.run(save, 1)

    def stored():
        """The first job goes on writing its record, which another would join through `jobs/`."""
        for job in (first, second):
            job._telemetry._recorder.catch_up(60)
        return [name for name in store.names() if not re.match("record/(?!jobs/)", name)]

    first._telemetry._recorder.wait_for_folder()
    before = stored()
    assert sum(name.startswith("record/jobs/") for name in before) == 1
    with pytest.raises(errors.FailedPreconditionError, match="the job 'a'"):
        second.run(save, 2)
    assert stored() == before
    first.close()
    assert lease.LEASE_FILE not in store.names()
    second.run(save, 2)
    assert steps_in(store) == [1, 2]


def test_a_killed_writers_lease_runs_out(store, thread_job):
    script = """if True:
        import os, sys
        from cluster import start
        job = start({"checkpoints": {"directory": sys.argv[1]}}, in_process=True)
        job.run(lambda worker: worker.checkpoints.save(1, {"w": 1}))
        os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script, store.url]).returncode == -signal.SIGKILL
    assert lease.LEASE_FILE in store.names()
    thread_job(checkpoints={"directory": store.url}).run(save, 2)
    assert steps_in(store) == [1, 2]


def test_a_lease_passes_to_the_next_attempt_and_is_lost_to_whoever_outwaits_it(store, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)  # as if the first two were frozen
    first, restarted = (lease.lease_on(store.url, lease.Holder("a", "the job a")) for _ in range(2))
    assert first.hold()
    with monkeypatch.context() as patch:
        patch.setattr(lease, "EXPIRY_SECONDS", 1000)
        assert restarted.hold()
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    rival = lease.lease_on(store.url, lease.Holder("b", "the job b"))
    assert rival.hold()
    with pytest.raises(errors.FailedPreconditionError, match="the job b"):
        restarted.hold()
    for each in (first, restarted):
        each.release()
    assert store.names() == [lease.LEASE_FILE]
    rival.release()


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda worker: save(worker, 2).result(), id="an-awaited-save"),
        pytest.param(lambda worker: save(worker, 2), id="the-last-save"),
        pytest.param(
            lambda worker: worker.save(f"{worker.checkpoints.directory}/ckpt-2", {"w": 2}),
            id="a-save-by-path",
        ),
    ],
)
def test_a_save_outlasts_an_outage(store, proxy, thread_job, caplog, call):
    def program(worker):
        save(worker, 1).result()
        go_away(proxy, worker)
        call(worker)

    come_back_once_missed(proxy, caplog)
    thread_job(hosts=2, checkpoints={"directory": store.url}).run(program)
    assert steps_in(store) == [1, 2]
    assert "the storage is back" in caplog.text


def test_a_restore_outlasts_an_outage(store, proxy, thread_job, caplog):
    def program(worker):
        save(worker, 1).result()
        go_away(proxy, worker)
        return worker.checkpoints.restore({"w": np.arange(2)})[0]

    come_back_once_missed(proxy, caplog)
    assert thread_job(hosts=2, checkpoints={"directory": store.url}).run(program) == [1, 1]
    assert "STORAGE IS AWAY: the restore" in caplog.text


def test_training_goes_on_while_the_store_is_away(store, proxy, thread_job, caplog):
    def program(worker):
        worker.checkpoints.restore()
        go_away(proxy, worker)
        for step in (1, 2, 3):
            save(worker, step)
        worker.barrier()
        proxy.fault = lambda request: None

    thread_job(hosts=2, checkpoints={"directory": store.url}).run(program)
    assert checkpoint.open(store.url).read("w").tolist() == [3, 3]
    assert "ckpt-1 is dropped" in caplog.text


def test_a_step_that_is_kept_for_good_is_never_dropped(store, proxy, thread_job, caplog):
    def program(worker):
        worker.checkpoints.restore()
        go_away(proxy, worker)
        for step in (2, 3):
            save(worker, step)

    come_back_once_missed(proxy, caplog)
    thread_job(checkpoints={"directory": store.url, "keep": 1, "keep_every": 2}).run(program)
    assert steps_in(store) == [2, 3]


@pytest.mark.parametrize("steps", [1, 1000], ids=["the-last-save", "one-save-after-another"])
def test_an_outage_that_does_not_end_fails_the_job(store, proxy, thread_job, steps):
    def program(worker):
        worker.checkpoints.restore()
        go_away(proxy, worker)
        for step in range(steps):
            save(worker, step)

    job = thread_job(hosts=2, hang_timeout=2, checkpoints={"directory": store.url})
    with pytest.raises(errors.UnavailableError, match="away for hang_timeout"):
        job.run(program)


def test_a_store_that_never_answered_fails_at_once(store, proxy, thread_job, caplog):
    proxy.fault = lambda request: 503
    job = thread_job(checkpoints={"directory": store.url})
    for program in (lambda worker: worker.checkpoints.restore(), lambda worker: save(worker, 1)):
        with pytest.raises(errors.UnavailableError):
            job.run(program)
    assert "STORAGE IS AWAY" not in caplog.text
