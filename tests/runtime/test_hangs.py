"""Which waits are hangs, and whose fault they are."""

import threading

import pytest

from cluster import errors
from cluster.runtime.hangs import BUSY_FACTOR, HangDetector, Pulse, Wait

TIMEOUT = 10
IDLE, BUSY, FINISHED = Pulse(), Pulse(is_busy=True), Pulse(is_finished=True)
BARRIER = Pulse(Wait("called barrier()", 1))
END = Pulse(Wait("reached the end of its function", 1))
XLA = Pulse(Wait("waited inside XLA", 1, is_in_xla=True))
ACCELERATOR = Pulse(XLA.wait, is_busy=True)
SAVING = Pulse(Wait("waited for the save", 1), is_saving=True)
NEVER = None


def first_verdict(pulses_at):
    detector = HangDetector(len(pulses_at(0)), TIMEOUT)
    for now in range(20 * TIMEOUT):
        for host, pulse in enumerate(pulses_at(now)):
            detector.observe(host, pulse, now)
        if verdict := detector.verdict(now):
            return now, verdict.partition(" kept")[0].partition(" has been")[0]
    return NEVER


@pytest.mark.parametrize(
    ("pulses", "expected"),
    [
        pytest.param([BARRIER, IDLE, BARRIER], (TIMEOUT, "host 1"), id="in-a-collective"),
        pytest.param([XLA, IDLE], (TIMEOUT, "host 1"), id="in-xla"),
        pytest.param([IDLE, ACCELERATOR], (TIMEOUT, "host 0"), id="on-an-accelerator"),
        pytest.param([IDLE, END, FINISHED], (TIMEOUT, "host 0"), id="at-the-end"),
        pytest.param([XLA, END], (TIMEOUT, "host 1"), id="a-skipped-step"),
        pytest.param([XLA, XLA], (TIMEOUT, "every host"), id="a-deadlock-in-xla"),
        pytest.param([BARRIER, BUSY], (BUSY_FACTOR * TIMEOUT, "host 1"), id="spinning"),
        pytest.param([ACCELERATOR], (BUSY_FACTOR * TIMEOUT, "every host"), id="one-long-step"),
        pytest.param([IDLE, IDLE], NEVER, id="all-asleep"),
        pytest.param([BUSY, IDLE], NEVER, id="nobody-waits"),
        pytest.param([FINISHED, FINISHED], NEVER, id="between-runs"),
        pytest.param([SAVING], NEVER, id="a-long-save"),
    ],
)
def test_the_verdict(pulses, expected):
    assert first_verdict(lambda now: pulses) == expected


def test_waits_that_end_are_no_hang():
    assert first_verdict(lambda now: [Pulse(Wait("called barrier()", now // 9)), IDLE]) is NEVER


def test_the_time_runs_from_a_hosts_last_work():
    assert first_verdict(lambda now: [BARRIER, SAVING if now <= 25 else IDLE]) == (35, "host 1")


def test_a_host_that_never_returns_is_named_with_its_stack(thread_job):
    release = threading.Event()

    def program(worker):
        if worker.index == 1:
            release.wait()

    with pytest.raises(errors.DeadlineExceededError, match="host 1 kept the job wait") as caught:
        thread_job(hosts=4, hang_timeout=0.3).run(program)
    release.set()
    assert "release.wait()" in str(caught.value).partition("host 1:")[2]
