import pytest

from cluster.job.failure_policy import Cause, Decision, Fault, decide, prevailing

RESTART, MOVE, FAIL, STOP = Decision
EXPECTED = {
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
