import asyncio
import pickle
import signal
import sys
import threading
import time

import numpy as np
import pytest

from cluster import checkpoint, errors, ops
from cluster.comm.failure import host_of


class PickyError(KeyError):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code, self.lock = code, threading.Lock()


def test_the_first_cause_keeps_its_class_and_gains_host_and_traceback(thread_job):
    def program(worker):
        if worker.index == 2:
            raise PickyError(code=7)
        worker.barrier()

    job = thread_job(hosts=3)
    with pytest.raises(KeyError) as caught:
        job.run(program)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (type(error).__name__, error.host, error.code) == ("PickyError", 2, 7)
        assert "On host 2" in str(error)
        assert "raise PickyError(code=7)" in str(error)
        assert "host.py" not in str(error)
    assert job.run(lambda worker: worker.barrier() or worker.index) == [0, 1, 2]


def test_an_exception_group_keeps_its_class(thread_job):
    def program(worker):
        raise ExceptionGroup("loaders", [KeyError("shard 3")])

    with pytest.raises(ExceptionGroup, match="loaders"):
        thread_job(hosts=2).run(program)


def test_an_event_loops_signal_handler_is_refused_with_the_cure(thread_job):
    async def listen():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)

    with pytest.raises(RuntimeError, match="should_stop"):
        thread_job(hosts=2).run(lambda worker: asyncio.run(listen()))


class ReadOnlyHostError(OSError):
    host = property(lambda self: "store.example")


class StoredHostError(Exception):
    def __init__(self, message):
        super().__init__(message)
        self.host = "store.example"


@pytest.mark.parametrize("kind", [ReadOnlyHostError, StoredHostError])
def test_an_error_keeps_a_host_of_its_own(thread_job, kind):
    def program(worker):
        if worker.index == 1:
            raise kind("no route")

    with pytest.raises(kind, match=r"(?s)no route.*On host 1") as caught:
        thread_job(hosts=2).run(program)
    assert (caught.value.host, host_of(caught.value)) == ("store.example", 1)


def test_a_host_in_an_endless_loop_is_stopped(thread_job):
    def program(worker):
        while worker.index == 0:
            time.sleep(0.01)
        raise ValueError("bad batch")

    job = thread_job(hosts=2, init_timeout=20)
    with pytest.raises(ValueError, match="bad batch"):
        job.run(program)
    assert job.run(lambda worker: worker.index) == [0, 1]


def test_a_host_that_cannot_be_stopped_is_named_with_its_stack(thread_job):
    stuck = threading.Event()

    def program(worker):
        if worker.index == 1:
            raise ValueError("bad batch")
        stuck.wait()

    job = thread_job(hosts=2, init_timeout=0.2)
    with pytest.raises(ValueError, match="bad batch"):
        job.run(program)
    with pytest.raises(errors.DeadlineExceededError, match=r"(?s)host 0 is still.*stuck\.wait"):
        job.run(program)
    stuck.set()


def test_exit_is_a_failure_unless_its_status_is_zero(thread_job):
    job = thread_job(hosts=2)
    assert job.run(lambda _: sys.exit(0)) == [None, None]
    with pytest.raises(errors.Error, match=r"sys\.exit\(3\)"):
        job.run(lambda _: sys.exit(3))


def test_hosts_that_disagree_are_each_named_with_their_line(thread_job):
    def program(worker):
        x = worker.distribute(np.arange(4), ("x",))
        if worker.index == 1:
            worker.barrier()
        elif worker.index != 3:
            x.numpy()

    line = program.__code__.co_firstlineno
    with pytest.raises(errors.FailedPreconditionError) as caught:
        thread_job(hosts=4).run(program)
    assert f"host 1 called barrier() at {__file__}:{line + 3}" in str(caught.value)
    assert f"hosts 0, 2 called gather(int64[4] sharded ('x',)) at {__file__}:{line + 5}" in str(
        caught.value
    )
    assert "host 3 reached the end of its function" in str(caught.value)


def sum_of(worker, dtype, sharding):
    return ops.sum(worker.distribute(np.ones((4, 4, 4), dtype), sharding), axis=0).shape


@pytest.mark.parametrize(
    ("call", "first", "second"),
    [
        pytest.param(
            lambda worker: sum_of(worker, int, [("a", "b"), ("a", None, "b")][worker.index]),
            "sharded ('b', None)",
            "sharded (None, 'b')",
            id="shardings",
        ),
        pytest.param(
            lambda worker: sum_of(worker, ["float16", "float32"][worker.index], ("a",)),
            "float16[4, 4]",
            "float32[4, 4]",
            id="dtypes-on-the-mesh",
        ),
        pytest.param(
            lambda worker: worker.all_reduce(np.ones(3, ["float16", "float32"][worker.index])),
            "float16[3]",
            "float32[3]",
            id="dtypes-of-arrays",
        ),
    ],
)
def test_sums_whose_messages_only_look_alike_are_a_disagreement(thread_job, call, first, second):
    with pytest.raises(errors.FailedPreconditionError, match="disagree") as caught:
        thread_job(hosts=2, devices_per_host=2, mesh={"a": 2, "b": 2}).run(call)
    _, said_first, said_second, *_ = str(caught.value).splitlines()
    assert first in said_first
    assert second in said_second


@pytest.mark.parametrize("other", [lambda worker: None, lambda worker: worker.barrier()])
def test_a_save_on_one_host_alone_is_an_error(thread_job, tmp_path, other):
    def program(worker):
        if worker.index == 0:
            worker.save(tmp_path / "ckpt", {"step": 1})
        other(worker)

    with pytest.raises(errors.FailedPreconditionError, match="host 0 called save"):
        thread_job(hosts=2).run(program)


def test_a_hang_ends_with_every_stack(thread_job):
    release = threading.Event()

    def program(worker):
        if worker.index == 1:
            release.wait()
        worker.barrier()

    with pytest.raises(errors.DeadlineExceededError) as caught:
        thread_job(hosts=2, hang_timeout=0.3).run(program)
    release.set()
    assert "release.wait()" in str(caught.value).partition("host 1:")[2]
    assert "worker.barrier()" in str(caught.value).partition("host 0:")[2]


def test_a_save_that_every_host_began_outlives_a_failure(thread_job, tmp_path):
    def program(worker):
        time.sleep(0.2 * worker.index)
        worker.checkpoints.save(3, {"step": 3})
        raise ValueError("after the save")

    job = thread_job(hosts=2, checkpoints={"directory": str(tmp_path)})
    with pytest.raises(ValueError, match="after the save"):
        job.run(program)
    job.close()
    with checkpoint.open(tmp_path) as reader:
        assert reader.read("step") == 3
