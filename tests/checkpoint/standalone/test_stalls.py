"""A file system that hangs costs `timeout`. One that is only slow is awaited, until Ctrl-C."""

import gc
import os
import threading
import time
import weakref

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint import Checkpointer
from cluster.checkpoint.distributed import save_group
from cluster.checkpoint.pieces.arena import Arena

STATE = {"w": np.arange(4000.0)}
TIMEOUT = 1.0


@pytest.fixture
def saved(folder):
    with Checkpointer(folder) as checkpoints:
        checkpoints.save(1, STATE)
    return folder


@pytest.fixture
def hang(monkeypatch):
    """Makes a system call wait. Gives the function that ends that, and waits for its callers."""
    monkeypatch.setattr(save_group, "GRACE_SECONDS", 0)
    is_back, callers = threading.Event(), set()

    def mend():
        is_back.set()
        for thread in list(callers):
            thread.join(60)

    def start(name, only=lambda *_: True):
        real = getattr(os, name)

        def call(*arguments, **options):
            if only(*arguments) and not is_back.is_set():
                callers.add(threading.current_thread())
                is_back.wait(60)
            return real(*arguments, **options)

        monkeypatch.setattr(os, name, call)
        return mend

    yield start
    mend()


def is_data(descriptor, buffers, offset):
    return len(buffers[0]) == STATE["w"].nbytes


@pytest.mark.parametrize("only", [lambda *_: True, is_data], ids=["index", "data"])
def test_a_restore_from_a_hung_disk_ends_and_marks_nothing_damaged(saved, hang, only):
    mend = hang("preadv", only)
    with Checkpointer(saved, timeout=TIMEOUT) as checkpoints:
        with pytest.raises(errors.DeadlineExceededError, match=r"did not answer rank 0.*\(1 s\)"):
            checkpoints.restore(STATE)
        with pytest.raises(errors.DeadlineExceededError, match="check its mount"):
            checkpoint.restore(saved / "ckpt-1", STATE, timeout=TIMEOUT)
    mend()
    with Checkpointer(saved) as checkpoints:
        np.testing.assert_equal(checkpoints.restore({"w": np.zeros(4000)}), (1, STATE))


@pytest.mark.parametrize("name", ["ckpt-1.index", "ckpt-1.data", "checkpoint"])
def test_a_commit_that_hangs_fails_and_leaves_a_whole_checkpoint(saved, hang, name):
    newer, checkpoints = {"w": -STATE["w"]}, Checkpointer(saved, timeout=TIMEOUT)
    mend = hang("replace", lambda _, target: os.path.basename(target).startswith(name))
    with pytest.raises(errors.DeadlineExceededError, match="storage did not answer rank 0"):
        checkpoints.save(1, newer).result()
    with pytest.raises(errors.DeadlineExceededError):
        checkpoints.steps()
    mend()
    step, state = checkpoints.restore(STATE)
    assert step == 1
    assert any(np.array_equal(state["w"], each["w"]) for each in (STATE, newer))
    checkpoints.save(2, newer)
    checkpoints.close()
    np.testing.assert_equal(checkpoint.restore(saved, STATE), newer)


def test_a_slow_disk_may_take_longer_than_the_timeout(saved, monkeypatch, tiny_chunks):
    def slowly(*arguments, real=os.preadv):
        with one_at_a_time:
            time.sleep(2 * TIMEOUT * 48 / STATE["w"].nbytes)
        return real(*arguments)

    one_at_a_time = threading.Lock()
    monkeypatch.setattr(os, "preadv", slowly)
    np.testing.assert_equal(checkpoint.restore(saved / "ckpt-1", STATE, timeout=TIMEOUT), STATE)


def test_a_failed_restore_frees_its_arrays_at_once(saved, monkeypatch):
    def empty(*arguments, real=Arena.empty):
        made.append(weakref.ref(array := real(*arguments)))
        return array

    made = []
    monkeypatch.setattr(Arena, "empty", empty)
    data = next(saved.glob("ckpt-1.data-*"))
    data.write_bytes(data.read_bytes()[::-1])
    gc.disable()
    try:
        with pytest.raises(errors.DataLossError):
            checkpoint.restore(saved / "ckpt-1", STATE)
        assert [each() for each in made] == [None]
    finally:
        gc.enable()


@pytest.mark.slow
def test_python_exits_past_threads_that_a_hung_disk_holds(folder, run_python):
    checkpoint.save(folder / "ckpt", {"w": np.zeros(8 << 20, np.float32)})
    run_python(f"""
        import os, threading
        import numpy as np
        from cluster import checkpoint, errors

        def preadv(descriptor, buffers, offset, real=os.preadv):
            if len(buffers[0]) > 1 << 16:
                threading.Event().wait()
            return real(descriptor, buffers, offset)

        os.preadv = preadv
        try:
            checkpoint.restore({str(folder / "ckpt")!r}, {{"w": np.ones(8 << 20, "f4")}}, timeout=1)
        except errors.DeadlineExceededError:
            raise SystemExit from None
        raise AssertionError
    """)


@pytest.mark.slow
def test_ctrl_c_stops_the_reads(folder, run_python):
    checkpoint.save(folder / "ckpt", {"w": np.zeros(32 << 20, np.float32)})
    run_python(f"""
        import os, signal, threading, time
        import numpy as np
        from cluster import checkpoint

        def preadv(descriptor, buffers, offset, real=os.preadv):
            if len(buffers[0]) > 1 << 16:
                if next(reads) == 0:
                    os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.3)
            return real(descriptor, buffers, offset)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.preadv, reads = preadv, iter(range(1000))
        try:
            checkpoint.restore({str(folder / "ckpt")!r}, {{"w": np.empty(32 << 20, "f4")}})
        except KeyboardInterrupt:
            for thread in set(threading.enumerate()) - {{threading.main_thread()}}:
                thread.join(30)
        assert 0 < next(reads) < 64  # all of it takes 64
    """)
