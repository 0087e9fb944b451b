"""The ledger, on events with made-up times."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.record import events as e
from cluster.record.events import Use
from cluster.record.goodput import Ledger

KILL = e.Faulted("death", "")


def seconds(*timed):
    ledger = Ledger(keeps_spans=True)
    for time, event in timed:
        event.time = time
        ledger(event)
    return {use.name.lower(): round(s, 6) for use, s in ledger.seconds().items() if round(s, 6)}


def attempt(at, wait=0):
    return [(at, e.AttemptStarted(1)), (at + wait, e.Reserved()), (at + wait, e.ProgramStarted())]


def steps(at, first, last):
    """Each takes a second."""
    return [(at + 1 + step - first, e.Progress(step, 1)) for step in range(first, last + 1)]


def test_a_restart_redoes_what_followed_its_checkpoint():
    assert seconds(
        (0, e.JobStarted()),
        *attempt(2, wait=5),
        (10, e.Spent(Use.COMPILING, 2)),
        *steps(10, 1, 4),
        (14, e.SaveStarted("a/ckpt-4", 4)),
        (17, e.Spent(Use.SAVING, 3)),
        *steps(17, 5, 7),
        (50, KILL),  # a hang: a step, and then 29 s until it is found
        (50, e.Restarted("")),
        *attempt(54),
        (55, e.Restored("moved/ckpt-4", 4)),
        (55, e.Spent(Use.RESTORING, 1)),
        *steps(57, 5, 10),
        (64, e.ProgramReturned()),
        (65, e.JobEnded("succeeded")),
    ) == {
        "productive": 10,
        "startup": 2 + 1 + 2,
        "compiling": 2,
        "saving": 3,
        "restoring": 1,
        "recovery": 29 + 4 + 2,
        "redone": 3 + 1,
        "hardware": 5,
    }


def test_without_reports_the_saves_show_the_steps():
    assert seconds(
        (0, e.JobStarted()),
        *attempt(0),
        (13, e.SaveStarted("ckpt-10", 10)),
        (23, e.SaveStarted("ckpt-20", 20)),
        (27, e.JobEnded("lost")),
        (1000, e.JobStarted()),
        *attempt(1001),
        (1001, e.Restored("ckpt-20", 20)),
        (1011, e.SaveStarted("ckpt-30", 30)),
        (1011, e.ProgramReturned()),
        (1011, e.JobEnded("succeeded")),
    ) == {"productive": 30, "startup": 3 + 1, "redone": 4}


@pytest.mark.parametrize("restored", [e.Restored(None, 0), e.Restored("pretrained", None)])
def test_with_no_checkpoint_everything_is_redone(restored):
    first = [(0, e.JobStarted()), *attempt(0), *steps(0, 1, 5), (5, KILL), (5, e.Restarted(""))]
    found = seconds(*first, *attempt(5), (5, restored), *steps(5, 1, 3))
    assert found == {"productive": 3, "redone": 5}


def test_an_evaluation_of_an_earlier_step_undoes_nothing():
    trained = [(0, e.JobStarted()), *attempt(0), *steps(0, 1, 2), (2, e.SaveStarted("ckpt-2", 2))]
    trained += [*steps(2, 3, 5), (5, e.ProgramReturned()), (5, e.ProgramStarted())]
    assert seconds(*trained, (5, e.Restored("ckpt-2", 2)), *steps(5, 1, 2)) == {"productive": 7}


STEP = st.integers(0, 5)
EVENT = st.one_of(
    *map(st.builds, (e.Reserved, e.ProgramStarted, e.ProgramReturned)),
    st.builds(e.AttemptStarted, STEP),
    st.builds(e.Faulted, st.just(""), st.just("")),
    st.builds(e.Restarted, st.just("")),
    st.builds(e.Progress, STEP, st.integers(1, 3)),
    st.builds(e.Spent, st.sampled_from([Use.SAVING, Use.COMPILING]), STEP),
    *(STEP.map(lambda n, kind=kind: kind(f"ckpt-{n}", n)) for kind in (e.SaveStarted, e.Restored)),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-1, 4), EVENT), max_size=40))
def test_the_uses_add_up_to_the_wall_time_whatever_happens(turns):
    timed, now = [(0, e.JobStarted())], 0
    for pause, event in turns:
        timed.append((now := now + pause, event))
    found = seconds(*timed, (200, e.JobEnded("failed")))
    assert min(found.values()) > 0
    assert sum(found.values()) == pytest.approx(200)
