"""Collectives among more hosts than write straight to each other, and what they ask of each."""

import pickle
import threading
from collections import Counter

import numpy as np
import pytest

from cluster import errors, ops
from cluster.core.routes import FAN, plan_stages
from cluster.job.monitor import pulse_period
from cluster.layout import Layout, Mesh, moves, teams
from cluster.layout.hosts import Hosts

HOSTS = 37  # a prime, so the groups are uneven
RNG = np.random.default_rng(0)


def count_messages(job):
    """The messages and the bytes that each host sends."""
    messages, size, send = Counter(), Counter(), job._gang.send

    def counting(host, message):
        if message.channel == "main":
            messages[message.sender] += 1
            size[message.sender] += len(pickle.dumps(message.payload))
        send(host, message)

    job._gang.send = counting
    return messages, size


def count_calls(job):
    calls, call = Counter(), job._gang.call

    def counting(method, arguments, timeout):
        calls[method] += len(arguments)
        return call(method, arguments, timeout)

    job._gang.call = counting
    return calls


@pytest.mark.parametrize("count", [1, 2, 16, 17, 37, 256, 257, 1024])
def test_every_host_is_reached_in_a_few_stages(count):
    plans = [plan_stages(count, host) for host in range(count)]
    assert {len(stages) for stages in plans} == {1 + (count > FAN) + (count > FAN**2)}
    for level in zip(*plans, strict=True):
        sent = {(host, peer) for host, stage in enumerate(level) for peer in stage.partners}
        assert sent == {(peer, host) for host, stage in enumerate(level) for peer in stage.sources}
        assert max(max(len(stage.partners), len(stage.sources)) for stage in level) <= FAN
    for at, goal in RNG.integers(count, size=(200, 2)):
        for level in range(len(plans[0])):
            at = plans[at][level].towards(goal)
        assert at == goal


@pytest.mark.parametrize("size", [0, 1, 50_001])
def test_an_all_reduce_gives_all_the_same_bits_for_few_messages(thread_job, size):
    parts = RNG.standard_normal((HOSTS, size), np.float32)
    job = thread_job(hosts=HOSTS)
    messages, sent = count_messages(job)
    totals = job.run(lambda worker: worker.all_reduce(parts[worker.index]))
    assert max(messages.values()) < HOSTS - 1  # straight, it would be twice that
    assert max(sent.values()) < 2.2 * parts[0].nbytes + 4096
    totals += job.run(lambda worker: worker.all_reduce(parts[worker.index]))
    assert len({total.tobytes() for total in totals}) == 1
    np.testing.assert_allclose(totals[0], parts.sum(0), atol=1e-4)


PARTS = RNG.integers(-9, 9, (HOSTS, 50, 3))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        pytest.param(
            lambda worker: worker.reduce_scatter(PARTS[worker.index]),
            lambda host: PARTS.sum(0)[2 * host : 2 * host + 2],
            id="reduce-scatter",
        ),
        pytest.param(
            lambda worker: worker.all_gather(np.arange([9, 40_000][worker.index == 5])),
            lambda _: np.hstack([np.arange([9, 40_000][host == 5]) for host in range(HOSTS)]),
            id="all-gather-with-one-large-part",
        ),
        pytest.param(
            lambda worker: worker.all_to_all(PARTS[worker.index], 0, 1),
            lambda host: np.hstack(PARTS[:, 2 * host : 2 * host + 2]),
            id="all-to-all",
        ),
        pytest.param(
            lambda worker: worker.distribute(PARTS, ("x",)).numpy(), lambda _: PARTS, id="gather"
        ),
        pytest.param(
            lambda worker: np.array(worker.distribute_local(PARTS[worker.index], ("x",)).shape),
            lambda _: np.array([HOSTS * 50, 3]),
            id="distribute-local",
        ),
    ],
)
def test_a_host_writes_to_few_others(thread_job, call, expected):
    job = thread_job(hosts=HOSTS)
    messages, _ = count_messages(job)
    for host, got in enumerate(job.run(call)):
        np.testing.assert_array_equal(got, expected(host), strict=True)
    assert sum(messages.values()) < HOSTS * HOSTS / 2


@pytest.mark.parametrize("root", [0, 30])
def test_a_broadcast_reaches_each_host_once_and_spares_its_root(thread_job, root):
    job, size = thread_job(hosts=HOSTS), 10_000
    _, sent = count_messages(job)
    heard = job.run(lambda worker: worker.broadcast(bytes([worker.index]) * size, root))
    assert heard == [bytes([root]) * size] * HOSTS
    assert (sent[root] // size, sent.total() // size) == (FAN + 1, HOSTS - 1)


def test_sums_over_either_axis_of_a_wide_mesh(thread_job):
    whole = RNG.integers(-9, 9, (40, 700))

    def program(worker):
        for sharding in [("a", "b"), ("b", "a"), ("a",), ("b",)]:
            x = worker.distribute(whole, sharding)
            for axis in (0, None):
                np.testing.assert_array_equal(ops.sum(x, axis=axis).numpy(), whole.sum(axis))

    thread_job(hosts=18, devices_per_host=3, mesh={"a": 2, "b": 27}).run(program)


def test_hosts_that_all_disagree_are_asked_once(thread_job):
    job = thread_job(hosts=HOSTS)
    calls, lined_up = count_calls(job), threading.Barrier(HOSTS)

    def program(worker):
        with pytest.raises(errors.FailedPreconditionError, match=r"(?s)host 0 call.*host 36 call"):
            worker.all_reduce(np.zeros(worker.index))
        lined_up.wait(20)

    with pytest.raises(errors.FailedPreconditionError):
        job.run(program)
    assert calls["survey"] == HOSTS
    assert calls["call_at"] <= 21 * HOSTS  # it asks again for a second, until all have got there


def test_a_plan_looks_at_each_host_once(monkeypatch):
    looks = Counter()

    def counted(function):
        return lambda *arguments: looks.update([function]) or function(*arguments)

    monkeypatch.setattr(moves.Cuts, "box", counted(moves.Cuts.box))
    monkeypatch.setattr(teams, "_provider", counted(teams._provider))
    hosts, mesh = Hosts(1024, 1), Mesh({"x": 1024})
    split, whole = Layout(mesh, ("x",)), Layout(mesh, (None,))
    gather = moves.plan_moves(*(moves.Cuts.of(each, (4096,)) for each in (split, whole)), hosts, 7)
    assert len(gather.sends) == len(gather.receives) == 1023
    assert len(teams.plan_teams(whole, ("x",), split, hosts, 7).mine) == 1024
    assert max(looks.values()) < 4 * 1024


def test_the_drivers_heartbeats_do_not_grow_with_the_job():
    for hosts in (2, 1024, 10_000):
        periods = [pulse_period(host, hosts) for host in range(hosts)]
        assert set(periods[:16]) == {1}
        assert sum(1 / period for period in periods) <= 16 + 64
