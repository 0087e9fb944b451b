"""Arrays that must be equal on all hosts are compared."""

import gc
import sys

import ml_dtypes
import numpy as np
import pytest

from cluster import errors, ops
from cluster.checkpoint.pieces.checksum import fingerprint


def own(worker, size=4):
    """Only the last host's differs."""
    return np.full(size, float(worker.index == worker.count - 1))


def assigned(worker):
    variable = worker.variable("w", np.zeros(4), ("x",))
    variable.assign(own(worker))
    return variable.value


def rows(worker, size=4):
    return worker.distribute(np.ones(size), ("x",))


MISTAKES = {
    "initial value of 'w'": lambda w: w.variable("w", own(w), ("x",)).value,
    "initial value of 'f'": lambda w: (
        w.variable("f", lambda _: own(w), shape=[4], dtype="f8").value
    ),
    "array to distribute": lambda w: w.distribute(own(w), ("x",)),
    "assigned to 'w'": assigned,
    "operand of Mul": lambda w: rows(w) * own(w),
    "operand of AddV2": lambda w: rows(w) + float(own(w)[0]),
    "operand of Sub": lambda w: rows(w, 10_000) - w.context.tensor(own(w, 10_000)),
}
every_mistake = pytest.mark.parametrize("what", MISTAKES)


def message(what):
    return (
        rf"hosts \d and 2 disagree.*{what}.* at test_replica_check.py:\d+.*seed.*distribute_local"
    )


@every_mistake
def test_no_checkpoint_is_committed(thread_job, tmp_path, what):
    def program(worker):
        tensor = MISTAKES[what](worker)
        with pytest.raises(errors.InvalidArgumentError, match=message(what)):
            worker.save(tmp_path / "ckpt", {"t": -tensor})

    thread_job(hosts=3).run(program)
    assert not list(tmp_path.iterdir())


@every_mistake
def test_the_end_of_the_run_tells(thread_job, what):
    with pytest.raises(errors.InvalidArgumentError, match=message(what)):
        thread_job(hosts=3).run(lambda worker: MISTAKES[what](worker).shape)


@pytest.mark.parametrize("collective", [lambda w: ops.sum(rows(w)), lambda w: w.all_reduce(1)])
def test_the_next_collective_tells(thread_job, collective):
    def program(worker):
        worker.distribute(own(worker))
        with pytest.raises(errors.InvalidArgumentError, match="array to distribute"):
            collective(worker)

    thread_job(hosts=2).run(program)


def test_blocks_that_only_some_hosts_share_are_compared(thread_job):
    def program(worker, value):
        def block(at):
            return np.full(2, value(worker, at[0].start))

        worker.variable("w", block, ("b",), shape=[4], dtype="i8")

    job = thread_job(hosts=4, mesh={"a": 2, "b": 2})
    job.run(program, lambda worker, start: start)
    with pytest.raises(errors.InvalidArgumentError, match=r"'w'.*hosts 1 and 3 both hold"):
        job.run(program, lambda worker, start: int(worker.index == 3))


@pytest.mark.parametrize(
    "spread",
    [
        pytest.param(lambda worker, w, path: ops.sum(rows(worker) * w.value), id="reduce"),
        pytest.param(lambda worker, w, path: (rows(worker) * w.value).numpy(), id="gather"),
        pytest.param(lambda worker, w, path: worker.save(path), id="save"),
        pytest.param(lambda worker, w, path: None, id="end"),
    ],
)
def test_what_one_host_computed_alone_cannot_spread(thread_job, tmp_path, spread):
    def program(worker):
        w = worker.variable("w", np.ones(4))
        if worker.index == 0:
            w.assign(w.value * 2)
        spread(worker, w, tmp_path / "ckpt")

    with pytest.raises(errors.InvalidArgumentError, match=r"only one host used.*operand of Mul"):
        thread_job(hosts=2).run(program)
    assert not list(tmp_path.iterdir())


def test_hosts_may_compute_alone_in_turns_and_declare_in_any_order(thread_job, tmp_path):
    def program(worker):
        for size in [2, 3][:: 1 - 2 * worker.index]:
            worker.distribute(np.ones(size))
        w, seen = worker.variable("w", np.ones(4)), []
        for step in range(4):
            w.assign(w.value + 1.0)
            if worker.index == step % 2:
                seen.append(float(ops.sum(w.value * worker.distribute(np.full(4, step + 1.0)))))
        loss = ops.sum(rows(worker) * w.value)
        if worker.index == 0:
            seen.append(float(loss * 2))
        worker.save(tmp_path / "ckpt", {"w": w, "loss": loss})
        return seen

    assert thread_job(hosts=2).run(program) == [[8, 48, 40], [24, 80]]


def test_hosts_agree_again_after_a_failed_run(thread_job, tmp_path):
    def program(worker, fails):
        w = worker.variable("w", own(worker) if fails else np.ones(4), ("x",))
        if fails and worker.index == 0:
            raise KeyError("the program's own")
        worker.barrier()
        worker.save(tmp_path / "ckpt")
        return float(ops.sum(w.value))

    job = thread_job(hosts=2)
    with pytest.raises(KeyError):
        job.run(program, True)
    assert job.run(program, False) == [4, 4]


def test_a_loop_without_collectives_keeps_nothing_per_step(thread_job):
    def program(worker):
        x, large, counts = rows(worker), np.ones(10_000), []
        for steps in (200, 2000):
            for step in range(steps):
                x = x + float(step)
                rows(worker, 10_000) * large
            worker.barrier()
            gc.collect()
            counts.append(sys.getallocatedblocks())
            worker.barrier()
        return counts[1] - counts[0]

    assert max(thread_job(hosts=2).run(program)) < 1000


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_fingerprint_is_of_the_values_however_they_lie_in_memory(dtype):
    values = np.random.default_rng(0).random((900, 700)).astype(dtype)
    assert fingerprint(np.asfortranarray(values)) == fingerprint(values) != fingerprint(values.T)
    repeated = np.broadcast_to(values[0], values.shape)
    assert fingerprint(repeated) == fingerprint(repeated.copy())
