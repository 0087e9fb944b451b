"""What crosses between hosts, counted at the transport."""

import pickle
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from cluster import errors, ops

RNG = np.random.default_rng(0)


def count_traffic(job):
    """Bytes by sender."""
    sent, send = Counter(), job._gang.send

    def counting(host, message):
        sent[message.sender] += len(pickle.dumps(message.payload))
        send(host, message)

    job._gang.send = counting
    return sent


@pytest.mark.parametrize("hosts", [2, 4, 16])
def test_an_all_reduce_sends_under_twice_the_array_whatever_the_hosts(thread_job, hosts):
    parts = RNG.standard_normal((hosts, 100_001), np.float32)
    job = thread_job(hosts=hosts)
    sent = count_traffic(job)
    totals = job.run(lambda worker: worker.all_reduce(parts[worker.index]))
    assert max(sent.values()) < 2 * parts[0].nbytes
    totals += job.run(lambda worker: worker.all_reduce(parts[worker.index]))
    assert len({total.tobytes() for total in totals}) == 1
    np.testing.assert_allclose(totals[0], parts.sum(0), atol=1e-5)


def test_devices_combine_inside_their_host_first(thread_job):
    terms = RNG.standard_normal((8, 10_000), np.float32)
    job = thread_job(hosts=2, devices_per_host=4)
    sent = count_traffic(job)
    job.run(lambda worker: ops.sum(worker.distribute(terms, ("x",)), axis=0).numpy())
    assert terms[0].nbytes < sent[0] < 1.1 * terms[0].nbytes


def test_each_collective_on_uneven_arrays(thread_job):
    parts = RNG.integers(-9, 9, (3, 4, 100))

    def program(worker):
        mine, rows = parts[worker.index], slice(2 * worker.index, 2 * worker.index + 2)
        for got, want in [
            (worker.all_reduce(mine, "max"), parts.max(0)),
            (worker.all_reduce(ml_dtypes.bfloat16(worker.index), "mean"), ml_dtypes.bfloat16(1)),
            (worker.reduce_scatter(mine), parts.sum(0)[rows]),
            (worker.all_gather(mine[: worker.index]), np.vstack([parts[1, :1], parts[2, :2]])),
            (worker.all_to_all(mine, 0, 1), np.hstack(parts[:, rows])),
            (worker.broadcast(mine, root=2), parts[2]),
        ]:
            np.testing.assert_array_equal(got, want, strict=True)

    thread_job(hosts=3).run(program)


@pytest.mark.parametrize(
    "call",
    [
        lambda worker: worker.all_reduce(1.0, ["sum", "max"][worker.index]),
        lambda worker: worker.all_reduce(np.zeros(worker.index + 1)),
        lambda worker: worker.broadcast(0, root=worker.index),
        lambda worker: worker.broadcast(0, root=1 - worker.index),
        lambda worker: [ops.sum, ops.max][worker.index](worker.distribute(np.ones(4), ("x",))),
        lambda worker: worker.distribute(np.arange(4), ("x",))[worker.index],
    ],
    ids=["op", "shape", "both-send", "both-wait", "mesh-op", "index"],
)
def test_calls_that_differ_in_any_way_are_refused(thread_job, call):
    with pytest.raises(errors.FailedPreconditionError, match=r"(?s)host 0 called.*host 1 called"):
        thread_job(hosts=2).run(call)


WIDTH, WORDS = 64, 4096


@pytest.mark.parametrize(
    ("batch", "shardings", "budget"),
    [
        # Budgets are in units of the weights' size.
        pytest.param(("x",), [(), (), ()], 1.05, id="data-parallel-sends-only-gradients"),
        pytest.param((), [("x",), (None, "x"), ("x",)], 0.05, id="tensor-parallel-sends-no-weight"),
        pytest.param(("x",), [("x",), ("x",), ("x",)], 0.15, id="fully-sharded-small-batch"),
    ],
)
def test_a_step_moves_no_weight_that_it_need_not(thread_job, caplog, batch, shardings, budget):
    shapes = [(WORDS, WIDTH), (WIDTH, 1024), (1024, WIDTH)]
    weights = [RNG.standard_normal(shape, np.float32) / 8 for shape in shapes]
    tokens = RNG.integers(0, WORDS, 4)

    def loss(params, tokens):
        table, up, down = params
        hidden = ops.relu(ops.take(table, tokens, axis=0) @ up) @ down
        return ops.mean(ops.cross_entropy(hidden @ table.T, tokens))

    def step(worker):
        params = list(map(worker.distribute, weights, shardings))
        _, grads = ops.value_and_grad(loss)(params, worker.distribute(tokens, batch))
        assert [grad.layout for grad in grads] == [param.layout for param in params]

    job = thread_job(hosts=2)
    sent = count_traffic(job)
    job.run(step)
    # The table is used twice, so it has two gradients to reduce.
    assert sent[0] < budget * sum(weight.nbytes for weight in [weights[0], *weights])
    assert not caplog.messages


def test_a_sharded_weights_gradient_is_reduce_scattered(thread_job):
    x, w = RNG.standard_normal((4096, 64)), RNG.standard_normal((64, 64))

    def step(worker):
        batch = worker.distribute(x, ("x",))
        ops.value_and_grad(lambda w: ops.sum(ops.tanh(batch @ w)))(worker.distribute(w, ("x",)))

    job = thread_job(hosts=2)
    sent = count_traffic(job)
    job.run(step)
    assert w.nbytes < sent[0] < 1.1 * w.nbytes  # half to gather it, and half for its gradient
