"""Messages between hosts that write to each other often, on a real Ray."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import ray

from actors import streams
from cluster import errors, start

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(podslice_ray):
    with start({"hosts": 2, "hang_timeout": 60}) as job:
        yield job


def readers():
    return sum(thread.name == "podslice-stream" for thread in threading.enumerate())


def talk_until_streaming(worker):
    for _ in range(5000):
        if worker.all_reduce(readers() > 0, "all"):
            for _ in range(20):  # a reader starts a moment before its writer does
                worker.barrier()
            return
    raise AssertionError("no stream was opened")


def test_sums_are_right_as_streams_begin_and_end_and_arrays_are_reused(job):
    def program(worker):
        seen = set()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(streams, "_MOST_ITEMS", 7)
            for step in range(200):
                array = np.full([3, 30_000, 300_000][step % 3], step + worker.index, np.float32)
                total = worker.all_reduce(array)
                array[:] = -1
                assert (total == 2 * step + 1).all()
                seen.add(readers() > 0)
        return seen

    assert job.run(program) == [{False, True}] * 2


def test_between_nodes_only_small_arrays_are_streamed(job):
    def program(worker):
        peers, items = worker._current.get().channels["main"]._peers, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(peers.streams, "write", lambda _, item: items.append(item))
            for server in (None, "on another node"):
                patch.setattr(peers, "file_server", server)
                for size in (1000, 1_000_000):
                    worker.all_reduce(np.ones(size))
        return [type(item).__name__ for item in items]

    assert job.run(program) == [["bytes", "Message", "bytes"]] * 2


def test_an_idle_stream_gives_back_its_threads(job):
    job.run(talk_until_streaming)
    deadline = time.monotonic() + 30
    while any(job.run(lambda _: readers())):  # these runs end with a message, so leave a pause
        assert time.monotonic() < deadline
        time.sleep(1.2 * streams._IDLE_SECONDS)


def test_a_value_that_will_not_pickle_fails_at_once(job):
    def program(worker):
        talk_until_streaming(worker)
        worker.broadcast(threading.Lock())

    with pytest.raises(errors.InvalidArgumentError, match=r"cannot be sent.*lock"):
        job.run(program)
    assert job.run(lambda worker: worker.broadcast(worker.index, 1)) == [1, 1]


@pytest.mark.parametrize("prepare", [talk_until_streaming, repr], ids=["stream", "call"])
def test_a_value_that_will_not_unpickle_is_named(job, prepare):
    class OnlyHere:
        def __reduce__(self):
            return __import__, ("a_module_of_one_node",)

    def program(worker):
        prepare(worker)
        worker.broadcast(OnlyHere())

    with pytest.raises(errors.InvalidArgumentError, match=r"host 0 sent.*a_module_of_one_node"):
        job.run(program)


def test_a_value_is_pickled_and_unpickled_on_the_programs_thread(job):
    class Threads:
        def __reduce__(self):
            return (lambda sender: (sender, threading.get_ident())), (threading.get_ident(),)

    def program(worker):
        talk_until_streaming(worker)
        return threading.get_ident(), worker.broadcast(Threads() if worker.index == 0 else None)

    (first, _), (second, heard) = job.run(program)
    assert heard == (first, second)


def test_a_reference_and_an_array_survive_a_broadcast(job):
    def program(worker):
        talk_until_streaming(worker)
        value = worker.broadcast({"kept": ray.put(worker.index), "w": np.arange(100_000)}, 1)
        worker.barrier()
        return ray.get(value["kept"]), int(value["w"].sum())

    assert job.run(program) == [(1, 4_999_950_000)] * 2


def test_a_reader_that_dies_is_reported(podslice_job):
    def program(worker, pids):
        talk_until_streaming(worker)
        if worker.index == 0:
            os.kill(pids[1], signal.SIGKILL)
        while True:
            worker.all_reduce(np.ones(300_000))

    job = podslice_job(hosts=2, hang_timeout=60)
    with pytest.raises(errors.UnavailableError, match="host 1 died"):
        job.run(program, job.run(lambda _: os.getpid()))
