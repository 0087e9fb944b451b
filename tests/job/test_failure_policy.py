import pytest

from cluster.job.failure_policy import Cause, Decision, FailureHistory, Fault, decide, prevailing

RESTART, MOVE, FAIL, STOP = Decision
EXPECTED = {
    Cause.GROWTH: (MOVE, MOVE),
    Cause.PROGRAM_ERROR: (FAIL, FAIL),
    Cause.DEATH: (RESTART, FAIL),
    Cause.FREEZE: (RESTART, FAIL),
    Cause.HANG: (RESTART, FAIL),
    Cause.WORKER_SIGTERM: (RESTART, FAIL),
    Cause.NODE_LOST_AT_START: (MOVE, MOVE),
    Cause.DRAIN: (MOVE, MOVE),
    Cause.DRIVER_DRAIN: (STOP, STOP),
    Cause.DRIVER_SIGTERM: (STOP, STOP),
}


@pytest.mark.parametrize("cause", Cause)
def test_the_decision_with_and_without_a_restart_left(cause):
    assert (decide(cause, 1), decide(cause, 0)) == EXPECTED[cause]


@pytest.mark.parametrize(
    ("notice", "then"),
    [
        (Cause.DRAIN, Cause.DEATH),
        (Cause.DRAIN, Cause.WORKER_SIGTERM),
        (Cause.WORKER_SIGTERM, Cause.PROGRAM_ERROR),
        (Cause.DRIVER_SIGTERM, Cause.WORKER_SIGTERM),
        (Cause.DRIVER_DRAIN, Cause.DRAIN),
    ],
)
def test_a_notice_explains_what_follows_it(notice, then):
    first, second = Fault(notice, Exception()), Fault(then, Exception())
    assert prevailing(second, None, first) is prevailing(first, second) is first


def test_attempts_without_progress_wait_longer_and_longer():
    history, pauses = FailureHistory(), []
    for _ in range(2000):
        history.note(0, None, False, 5)
        pauses.append(history.pause)
    assert pauses[:10] == [0, 0, 1, 2, 4, 8, 16, 32, 60, 60]
    assert pauses[-1] == 60
    history.note(0, None, True, 5)
    assert history.pause == 0


@pytest.mark.parametrize(
    ("struck", "now", "flaky"),
    [("aa", 0, ""), ("aaa", 0, "a"), ("aaab", 0, "a"), ("aaabbb", 0, ""), ("aaa", 3600, "")],
)
def test_a_node_is_flaky_if_it_lately_fails_more_than_others(struck, now, flaky):
    history = FailureHistory()
    for node in struck:
        history.note(0, node, True, 5)
    assert history.flaky(now) == set(flaky)
