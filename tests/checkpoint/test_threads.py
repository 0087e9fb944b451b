import os
import signal
import threading
import time

import pytest

from cluster.checkpoint.pieces import threads


@pytest.mark.parametrize(
    ("usable", "ranks", "own"),
    [
        pytest.param(64, 8, 8, id="shared"),
        pytest.param(64, 100, 1, id="crowded"),
        pytest.param(8, 8, 8, id="each-pinned-to-its-own"),
        pytest.param(2, 1, 2, id="under-a-quota"),
    ],
)
def test_a_ranks_share_of_the_cores(monkeypatch, usable, ranks, own):
    monkeypatch.setattr(threads, "CORES", 64)
    monkeypatch.setattr(threads, "usable_cores", lambda: usable)
    with threads.sharing_cores(ranks):
        assert threads.own_cores() == own


def test_no_task_is_running_after_ctrl_c():
    def task():
        running.append(threading.current_thread())
        if both_run.wait(60) == 0:
            time.sleep(0.2)  # until the caller waits
            os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.5)
        running.remove(threading.current_thread())

    running, both_run = [], threading.Barrier(2)
    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.run_all([task, task], 2)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert running == []
