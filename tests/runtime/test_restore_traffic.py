"""What a restore reads from storage, sends between hosts, and adds to memory."""

import gc
import pickle
import re
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cluster import checkpoint, errors
from cluster.checkpoint.distributed import passing
from cluster.checkpoint.pieces import arena, threads
from cluster.storage import posix

pytestmark = pytest.mark.slow

ROWS, COLUMNS = ("x",), (None, "x")


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read_into = [], posix.DiskSource.read_into

    def counting(source, offset, buffer):
        sizes.append(buffer.nbytes)
        read_into(source, offset, buffer)

    monkeypatch.setattr(posix.DiskSource, "read_into", counting)
    return sizes


@pytest.mark.parametrize(
    ("savers", "old", "hosts", "new"),
    [
        pytest.param(8, ROWS, 8, COLUMNS, id="rows-to-columns"),
        pytest.param(8, COLUMNS, 8, ROWS, id="columns-to-rows"),
        pytest.param(8, ROWS, 8, (), id="replicated"),
        pytest.param(1, (), 8, ROWS, id="stored-whole"),
        pytest.param(4, ROWS, 8, ROWS, id="two-hosts-for-each-piece"),
        pytest.param(5, ROWS, 8, ROWS, id="two-or-three"),
        pytest.param(2, ROWS, 2, COLUMNS, id="two-hosts"),
    ],
)
@pytest.mark.parametrize(("count", "shape"), [(2, (400, 200)), (60, (8, 8))], ids=["big", "small"])
def test_storage_is_read_at_most_twice(
    thread_job, tmp_path, bytes_read, savers, old, hosts, new, count, shape
):
    arrays = {f"t{i}": np.random.default_rng(i).random(shape, np.float32) for i in range(count)}
    thread_job(hosts=savers).run(
        lambda w: w.save(tmp_path / "ckpt", {k: w.distribute(a, old) for k, a in arrays.items()})
    )
    job = thread_job(hosts=hosts)
    bytes_read.clear()
    job.restore(tmp_path / "ckpt", {"*": new})
    size = sum(file.stat().st_size for file in tmp_path.glob("ckpt.*"))
    assert size <= sum(bytes_read) <= 2 * size
    for name in ("t0", f"t{count - 1}"):
        for whole in job.run(lambda worker, name: worker.variables[name].value.numpy(), name):
            np.testing.assert_array_equal(whole, arrays[name])


def test_hosts_on_one_machine_share_its_cores_to_read_cached_files(
    thread_job, tmp_path, monkeypatch
):
    arrays = {f"t{i}": np.random.default_rng(i).random((200, 200), np.float32) for i in range(40)}
    checkpoint.write(tmp_path / "ckpt", arrays)
    next(tmp_path.glob("ckpt.data-*")).read_bytes()
    job, readers, read_into = thread_job(hosts=2), set(), posix.DiskSource.read_into

    def noting(source, offset, buffer):
        readers.add(threading.current_thread())
        read_into(source, offset, buffer)

    monkeypatch.setattr(threads, "CORES", 2)
    monkeypatch.setattr(posix.DiskSource, "read_into", noting)
    job.restore(tmp_path / "ckpt", {"*": COLUMNS})
    assert len(readers) == 2
    for name, array in arrays.items():
        np.testing.assert_array_equal(job.get(name), array)


def test_damage_in_a_piece_that_is_passed_on_changes_nothing(thread_job, tmp_path, monkeypatch):
    monkeypatch.setattr(passing, "BATCH_BYTES", 1 << 16)
    array = np.arange(200_000.0).reshape(500, 400)
    checkpoint.write(tmp_path / "ckpt", {"w": array})
    job = thread_job(hosts=4)
    job.put("w", -array, COLUMNS)
    with next(tmp_path.glob("ckpt.data-*")).open("r+b") as file:
        file.write(b"!")

    def program(worker):
        with pytest.raises(errors.DataLossError, match=r"'w'.*ckpt\.data-"):
            worker.restore(tmp_path / "ckpt")

    job.run(program)
    np.testing.assert_array_equal(job.get("w"), -array)


def watch_traffic(job):
    """The bytes that go from and to each host, in each exchange."""
    traffic, send = [], job._gang.send

    def counting(host, message):
        traffic.append((message.sequence, message.sender, host, len(pickle.dumps(message.payload))))
        send(host, message)

    job._gang.send = counting
    return traffic


@pytest.mark.parametrize("hosts", [6, 20], ids=["straight", "in-stages"])
@pytest.mark.parametrize(("old", "new"), [(ROWS, COLUMNS), (COLUMNS, ROWS), (ROWS, ()), ((), ROWS)])
def test_no_exchange_floods_a_host(thread_job, tmp_path, monkeypatch, hosts, old, new):
    monkeypatch.setattr(passing, "BATCH_BYTES", batch := 1 << 18)
    monkeypatch.setattr(passing, "_LEAST_CHUNK_BYTES", 1 << 10)
    array = np.random.default_rng(0).random((960, 960) if new else (240, 240))
    job = thread_job(hosts=hosts)
    job.put("w", array, old)
    job.save(tmp_path / "ckpt")
    if not old:  # replicas cut it between them, and this case is about one large piece
        checkpoint.write(tmp_path / "ckpt", {"w": array})
    job.put("w", -array, new)
    traffic, loads = watch_traffic(job), Counter()
    placed, place = Counter(), passing.Passing._place

    def counting(self, parcels):
        parcels = list(parcels)
        placed[self._channel.rank] += sum(part.size for each in parcels for *_, part in each.parts)
        place(self, parcels)

    monkeypatch.setattr(passing.Passing, "_place", counting)
    job.restore(tmp_path / "ckpt")
    for sequence, sender, receiver, size in traffic:
        loads.update({(sequence, "from", sender): size, (sequence, "to", receiver): size})
    assert batch / 10 < max(loads.values()) <= 1.25 * batch
    assert placed == dict.fromkeys(range(hosts), array.size // hosts if new else array.size)
    np.testing.assert_array_equal(job.get("w"), array)


def test_a_host_is_told_only_of_its_own_pieces(thread_job, tmp_path):
    def most_heard(hosts):
        job = thread_job(hosts=hosts)
        for number in range(40):
            job.put(f"t{number}", np.zeros((hosts, 2)), ROWS)
        prefix = job.save(tmp_path / str(hosts))
        traffic, heard = watch_traffic(job), Counter()
        job.restore(prefix)
        for _, _, receiver, size in traffic:
            heard[receiver] += size
        assert heard.pop(0) < 400 * hosts  # the planner hears which boxes each host wants
        return max(heard.values())

    assert most_heard(24) < 1.2 * most_heard(3)


@settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_any_stored_cut_is_restored_onto_any_layout(thread_job, tmp_path_factory, data):
    def draw_job():
        hosts, each = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 3))
        rows = data.draw(st.sampled_from([n for n in range(1, 16) if hosts * each % n == 0]))
        return thread_job(hosts=hosts, devices_per_host=each, mesh={"a": rows, "b": -1})

    shardings = st.sampled_from([(), ("a",), ("b",), (None, "a"), ("a", "b"), ("b", "a")])
    shapes = data.draw(st.lists(st.tuples(*[st.integers(0, 12)] * 2), min_size=1, max_size=2))
    arrays = {
        f"t{n}": np.arange(np.prod(shape)).reshape(shape) + n for n, shape in enumerate(shapes * 2)
    }
    arrays["text"] = arrays["t0"].astype("S").astype(object)
    with draw_job() as job:
        for name, array in arrays.items():
            job.put(name, array, data.draw(shardings))
        prefix = job.save(tmp_path_factory.mktemp("saved") / "ckpt")
    with draw_job() as job, pytest.MonkeyPatch.context() as patch:
        patch.setattr(passing, "BATCH_BYTES", data.draw(st.sampled_from([64, 2048, 1 << 20])))
        patch.setattr(passing, "_LEAST_CHUNK_BYTES", 40)
        job.restore(prefix, {name: data.draw(shardings) for name in arrays})
        held = job.run(lambda w: {name: each.value.numpy() for name, each in w.variables.items()})
    for by_name in held:
        np.testing.assert_equal(by_name, arrays)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda w, at: w.restore(at, {"ab"[w.index]: np.zeros(4)}), id="names"),
        pytest.param(lambda w, at: w.restore(at, {"a": np.zeros(4 + w.index)}), id="shapes"),
        pytest.param(lambda w, at: w.restore(at, sharding={"a": ROWS[: w.index]}), id="rules"),
        pytest.param(lambda w, at: w.restore(at, sharding=[None, "auto"][w.index]), id="auto"),
    ],
)
def test_hosts_that_ask_for_different_things_are_told(thread_job, tmp_path, call):
    checkpoint.write(tmp_path / "ckpt", {"a": np.ones(4), "b": np.ones(4)})
    with pytest.raises(
        errors.FailedPreconditionError, match=f"shardings .* at {re.escape(__file__)}"
    ):
        thread_job(hosts=2).run(call, tmp_path / "ckpt")


def test_a_restore_mends_variables_that_a_failed_run_left_unlike(thread_job, tmp_path):
    def diverge(worker):
        worker.variable(f"only_{worker.index}", np.zeros(2))
        worker.variable("a", np.zeros(4), ROWS[worker.index :])

    checkpoint.write(tmp_path / "ckpt", {"a": np.arange(4.0)})
    job = thread_job(hosts=2)
    job.run(diverge)
    job.run(lambda worker: worker.restore(tmp_path / "ckpt", missing="keep"))
    assert job.run(lambda worker: worker.variables["a"].layout.sharding) == [ROWS] * 2
    np.testing.assert_array_equal(job.get("a"), np.arange(4.0))


def test_a_restore_adds_little_beyond_its_result_and_does_not_creep(
    thread_job, tmp_path, monkeypatch
):
    monkeypatch.setattr(passing, "BATCH_BYTES", 1 << 20)  # a sixteenth, like the tensor
    array = np.ones((4096, 2048), np.float32)
    checkpoint.write(tmp_path / "ckpt", {"w": array})
    job, held = thread_job(hosts=3), []

    def in_arenas():  # where results lie, unseen by tracemalloc
        return sum(each._size for each in gc.get_objects() if type(each) is arena._Pages)

    gc.collect()
    before = in_arenas()
    tracemalloc.start()
    try:
        job.restore(tmp_path / "ckpt", {"w": COLUMNS})
        peak = tracemalloc.get_traced_memory()[1] + in_arenas() - before
        assert array.nbytes < peak < array.nbytes + (8 << 20)
        for _ in range(20):
            job.restore(tmp_path / "ckpt")
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] < held[0] + (2 << 20)
    assert held[-1] + in_arenas() - before < array.nbytes + (2 << 20)
