"""A directory of steps on an object store: what a save costs, and what `keep` removes."""

import re
import threading
from contextlib import suppress

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint import Checkpointer
from cluster.checkpoint.directory import lease

pytestmark = pytest.mark.slow


def state_of(step):
    return {"w": np.full(3, step, np.float32)}


def steps_in(store):
    return {int(match[1]) for name in store.names() if (match := re.match(r"ckpt-(\d+)", name))}


class Rounds:
    """Holds requests until no more come, and lets them go together: one round trip."""

    def __init__(self):
        self.count, self._arrivals, self._changed = 0, 0, threading.Condition()

    def __call__(self, request):
        with self._changed:
            self._arrivals += 1
            count, arrivals = self.count, self._arrivals
            while not self._changed.wait_for(lambda: self.count > count, 0.1):
                if arrivals == self._arrivals:
                    self.count += 1
                    self._changed.notify_all()


def test_a_small_save_takes_twelve_round_trips_at_most(store, proxy, thread_job, monkeypatch):
    def save(worker, step):
        state = {"w": worker.distribute(np.full(8, step), ("x",))}
        worker.checkpoints.save(step, state, metrics={"loss": abs(step - 2)}).result()

    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 6000)
    keys = {"keep": 3, "keep_every": 3, "keep_best": {"metric": "loss"}}
    job = thread_job(hosts=2, checkpoints={"directory": store.url, **keys})
    for step in range(1, 10):
        job.run(save, step)
    costs = []
    for step in (10, 11, 13):  # a thread that starts late can only add to a count
        proxy.fault = rounds = Rounds()
        proxy.requests.clear()
        job.run(save, step)
        assert "delete" in {each.action for each in proxy.requests if each.key.endswith(".index")}
        listed = [each.key for each in proxy.requests if each.action == "list"]
        costs.append((sum("/ckpt-" not in each for each in listed), rounds.count))
        if step == 11:
            proxy.fault = lambda request: None
            job.run(save, 12)
    assert min(costs)[0] == 0
    assert not any("Expect" in each.headers for each in proxy.requests)  # each is a round trip
    assert 5 < min(count for _, count in costs) <= 12
    assert steps_in(store) == {2, 3, 6, 9, 11, 12, 13}


@pytest.mark.parametrize("lost", ["ckpt-2.index", "ckpt-2.data-00000-of-00001"])
def test_a_checkpoint_that_has_lost_a_file_does_not_count_for_keep(store, lost):
    with Checkpointer(store.url, keep=2) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state_of(step)).result()
        store.delete(lost)
        checkpoints.save(3, state_of(3)).result()
        assert 1 in checkpoints.steps()
        checkpoints.save(4, state_of(4))
        assert checkpoints.steps() == [3, 4]


@pytest.mark.parametrize("step", [1, 2], ids=["in-a-removed-ones-place", "over-a-kept-one"])
def test_what_another_saved_under_a_steps_name_is_not_removed(store, step):
    with Checkpointer(store.url, keep=1) as checkpoints:
        for each in (1, 2):
            checkpoints.save(each, state_of(each))
    checkpoint.write(f"{store.url}/ckpt-{step}", state_of(9))
    with Checkpointer(store.url, keep=1) as checkpoints:
        checkpoints.save(3, state_of(3))
    assert checkpoint.open(f"{store.url}/ckpt-{step}").read("w")[0] == 9


def test_a_store_that_fails_at_any_request_of_a_save_leaves_a_whole_step(store, proxy):
    """A refusal is not retried, so all after it is as after a kill."""
    found = []
    while (2, False) not in found:
        url, changes, cut = f"{store.url}/{len(found)}", [], len(found)

        def fail_from_then_on(request, changes=changes, cut=cut):
            if request.action in ("write", "delete") and "lease" not in request.key:
                changes.append(request)
                return 403 if len(changes) > cut else None

        with Checkpointer(url, keep=1) as checkpoints:
            checkpoints.save(1, state_of(1)).result()
            proxy.fault = fail_from_then_on
            with suppress(errors.FailedPreconditionError):
                checkpoints.save(2, state_of(2)).result()
            proxy.fault = lambda request: None
        with Checkpointer(url, keep=1) as checkpoints:
            step, state = checkpoints.restore(state_of(0))
            np.testing.assert_equal(state, state_of(step))
            found.append((step, len(changes) > cut))
            checkpoints.save(3, state_of(3))
        assert not [name for name in store.names() if name.startswith(f"{cut}/ckpt-1.")]
    assert {step for step, _ in found} == {1, 2}
