import gc
import weakref

from cluster.core.collector import no_full_collections


class Cycle:
    def __init__(self):
        self.me = self


def test_the_usual_setting_returns_when_the_last_holder_leaves():
    usual, first, second = gc.get_threshold(), no_full_collections(), no_full_collections()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert gc.get_threshold() != usual
    second.__exit__(None, None, None)
    assert gc.get_threshold() == usual


def test_a_programs_young_cycles_are_still_freed():
    with no_full_collections():
        cycle = weakref.ref(Cycle())
        kept = [[] for _ in range(100_000)]  # a look at `cycle` meanwhile could make it old
        del kept
        assert cycle() is None


def test_a_collector_that_the_program_turned_off_stays_off():
    usual = gc.get_threshold()
    gc.set_threshold(0)
    try:
        with no_full_collections():
            assert gc.get_threshold()[0] == 0
        assert gc.get_threshold() == (0, *usual[1:])
    finally:
        gc.set_threshold(*usual)
