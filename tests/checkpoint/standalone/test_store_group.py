"""`StoreGroup`, on threads over a dict: what is too slow or too rare to stage with processes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from cluster import errors
from cluster.comm.store_group import StoreGroup

SHORT = 0.3


class Store:
    def __init__(self):
        self.values, self.largest, self._changed = {}, 0, threading.Condition()

    def put(self, key, value):
        with self._changed:
            self.values[key], self.largest = value, max(self.largest, len(value))
            self._changed.notify_all()

    def take(self, key, timeout):
        with self._changed:
            self._changed.wait_for(lambda: key in self.values, timeout)
            return self.values.pop(key, None)


def play(program, ranks=(0, 1, 2), timeout=30, store=None):
    """Each rank's result or error."""
    store = store or Store()

    def run(rank):
        group = StoreGroup(store, "call", rank, 3, timeout)
        try:
            return program(group)
        except Exception as error:
            group.leave(error)
            return error
        finally:
            group.finish()

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(run, ranks))


def test_large_messages_pass_in_parts_and_leave_no_key():
    def program(group):
        gathered = group.gather("call", bytes([group.rank]) * 5_000_000)
        return group.scatter("call", gathered[::-1])

    store = Store()
    assert play(program, store=store) == [bytes([rank]) * 5_000_000 for rank in (2, 1, 0)]
    assert store.values == {}
    assert store.largest < 4 << 20


def test_rank_0_is_named_when_it_never_calls():
    for error in play(lambda group: group.barrier(), ranks=(1, 2), timeout=SHORT):
        assert isinstance(error, errors.DeadlineExceededError)
        assert "waited 0.6 s for rank 0" in str(error)


def test_a_rank_that_comes_too_late_hears_so_and_rank_0_does_no_work():
    gave_up, work = threading.Event(), []

    def program(group):
        assert group.rank != 2 or gave_up.wait(30)
        try:
            group.on_first("call", lambda: work.append(1))
        finally:
            if group.rank == 0:
                gave_up.set()

    first, late = play(program, ranks=(0, 2), timeout=SHORT)
    assert "waited 0.3 s for ranks 1, 2" in str(first)
    assert str(late) == str(first)
    assert work == []


def test_a_rank_that_works_for_longer_than_the_timeout_is_awaited():
    def program(group):
        group.barrier()
        return group.on_every("call", lambda: time.sleep(3 * (group.rank == 2)) or group.rank)

    assert play(program, timeout=1) == [0, 1, 2]


def test_a_rank_that_raises_in_the_middle_of_a_call_tells_the_others():
    for culprit in (0, 2):

        def program(group, culprit=culprit):
            group.barrier()
            if group.rank == culprit:
                raise MemoryError("no room")
            group.barrier()

        outcomes = play(program)
        assert isinstance(outcomes.pop(culprit), MemoryError)
        assert set(map(str, outcomes)) == {
            f"rank {culprit} left the call, since it raised MemoryError: no room"
        }
