"""Streaming through the keeper, with hosts as threads. tests/job has it on real nodes."""

import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from cluster import checkpoint, errors
from cluster.runtime import disks, probes, remote_disk
from cluster.runtime.file_server import FileServer
from cluster.runtime.host import Host
from cluster.runtime.in_process import ThreadGang
from cluster.storage.files import MOUNTS

GRID = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)
MIB = 1 << 20


class WatchedServer(FileServer):
    """Counts the bytes that pass, and the most that it holds at once."""

    def __init__(self):
        super().__init__()
        self.passed = self.held = self.most = self.delay = 0
        self.tamper = lambda data: data
        self._counting = threading.Lock()

    @contextmanager
    def _holding(self, size):
        with self._counting:
            self.passed, self.held = self.passed + size, self.held + size
            self.most = max(self.most, self.held)
        time.sleep(self.delay)
        yield
        with self._counting:
            self.held -= size

    def write(self, path, offset, data):
        with self._holding(len(data)):
            super().write(path, offset, self.tamper(data) if ".data" in path else data)

    def read(self, path, version, offset, size):
        with self._holding(size):
            return super().read(path, version, offset, size)


@pytest.fixture
def keeper(monkeypatch):
    monkeypatch.setattr(ThreadGang, "keeper", WatchedServer())
    return ThreadGang.keeper


@pytest.fixture
def unshared(keeper, monkeypatch):
    monkeypatch.setattr(probes, "is_seen", lambda probe: False)


def grid_job(thread_job, hosts=4):
    job = thread_job(hosts=hosts)
    job.put("w", GRID, ("x",))
    return job


def test_nothing_is_streamed_or_said_where_the_disk_is_shared(keeper, thread_job, tmp_path, caplog):
    job = grid_job(thread_job)
    job.restore(job.save(tmp_path / "ckpt"))
    assert keeper.passed == 0
    assert "lost" not in caplog.text
    assert not list(tmp_path.glob("*podslice*"))


def test_only_a_host_whose_files_do_not_arrive_streams(
    keeper, thread_job, tmp_path, monkeypatch, caplog
):
    answer = Host.answer_probe
    monkeypatch.setattr(Host, "answer_probe", lambda h, *at: h.index == 2 or answer(h, *at))
    job = grid_job(thread_job)
    job.save(tmp_path / "ckpt")
    assert GRID.nbytes // 4 < keeper.passed < GRID.nbytes // 2
    np.testing.assert_array_equal(checkpoint.open(tmp_path / "ckpt").read("w"), GRID)
    job.save(tmp_path / "again")
    job.save(tmp_path / "other" / "ckpt")
    assert caplog.text.count("not shared with host 2,") == 2


def test_a_file_url_is_a_path_on_the_drivers_node(keeper, unshared, thread_job, tmp_path):
    grid_job(thread_job).save(f"file://{tmp_path}/ckpt")
    assert keeper.passed > GRID.nbytes


def test_every_host_goes_straight_to_a_store(keeper, unshared, thread_job, monkeypatch):
    monkeypatch.setattr(keeper, "call", None)
    job = grid_job(thread_job)
    job.restore(job.save("memory://relay-test/ckpt"))
    np.testing.assert_array_equal(job.get("w"), GRID)
    assert keeper.passed == 0


def test_a_shared_disk_whose_cache_is_stale_only_costs_speed(
    keeper, thread_job, tmp_path, monkeypatch
):
    job = grid_job(thread_job)
    prefix = job.save(tmp_path / "ckpt")
    answers = iter([b"the keeper's"])
    monkeypatch.setattr(probes, "fingerprint", lambda *_: next(answers, b"cached"))
    job.restore(prefix)
    assert keeper.passed >= GRID.nbytes


def test_a_host_looks_only_at_its_own_files_and_streams_one_that_is_hidden(
    keeper, thread_job, tmp_path, monkeypatch
):
    job, looks, size_of_file = grid_job(thread_job, hosts=8), [], disks.size_of_file
    prefix = job.save(tmp_path / "ckpt")

    def cached(file):
        looks.append(file)
        return 0 if "data-00003" in file and looks.count(file) > 1 else size_of_file(file)

    monkeypatch.setattr(disks, "size_of_file", cached)
    job.restore(prefix)
    np.testing.assert_array_equal(job.get("w"), GRID)
    assert len(looks) == 8 + 8  # the keeper's of every data file, and one for each host
    assert keeper.passed == GRID.nbytes // 8


@pytest.mark.parametrize("name", ["ckpt", "model.safetensors"])
def test_a_relayed_restore_names_the_real_path(keeper, unshared, thread_job, tmp_path, name):
    checkpoint.write(tmp_path / "ckpt", {"w": GRID})
    save_file({"w": GRID}, tmp_path / "model.safetensors")
    job = thread_job(hosts=3)
    job.restore(tmp_path / name, sharding={"w": (None, "x")})
    np.testing.assert_array_equal(job.get("w"), GRID)
    assert keeper.passed >= GRID.nbytes
    with pytest.raises(errors.NotFoundError) as caught:
        job.run(lambda worker: worker.restore(tmp_path / name, {"v": 0}))
    assert str(caught.value).startswith(f"{tmp_path / name} lacks")
    job.close()
    assert not MOUNTS


def test_bytes_damaged_on_the_way_fail_their_checksum(keeper, unshared, thread_job, tmp_path):
    keeper.tamper = lambda data: data[::-1]
    with pytest.raises(errors.DataLossError):
        checkpoint.open(grid_job(thread_job).save(tmp_path / "ckpt")).read("w")


def test_a_full_disk_at_the_keeper_leaves_what_was_there(keeper, unshared, thread_job, tmp_path):
    def refuse(data):
        raise errors.ResourceExhaustedError("no space")

    job = grid_job(thread_job, hosts=12)
    job.save(tmp_path / "ckpt")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    job.put("w", -GRID, ("x",))
    keeper.tamper = refuse
    with pytest.raises(errors.ResourceExhaustedError, match="no space"):
        job.save(tmp_path / "ckpt")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_straggler_cannot_write_once_its_save_is_over(tmp_path):
    keeper, begun, late = FileServer(), str(tmp_path / "begun"), str(tmp_path / "late")
    keeper.expect([begun, late])
    keeper.create(begun)
    keeper.expect([])
    for attempt in (lambda: keeper.write(begun, 0, b"x"), lambda: keeper.create(late)):
        with pytest.raises(errors.UnavailableError, match="given up"):
            attempt()


def test_a_file_replaced_between_chunks_is_refused(tmp_path):
    keeper, file = FileServer(), tmp_path / "file"
    file.write_bytes(b"old")
    _, version = keeper.describe(str(file))
    file.write_bytes(b"newer")
    with pytest.raises(errors.UnavailableError, match="changed"):
        keeper.read(str(file), version, 0, 3)


def test_a_slow_keeper_holds_back_many_writers(keeper, unshared, thread_job, tmp_path):
    job = thread_job(hosts=24)
    job.put("w", np.ones((24, 8 * MIB), np.uint8), ("x",))
    keeper.delay = 0.05
    tracemalloc.start()
    try:
        job.save(tmp_path / "ckpt")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert keeper.passed > 192 * MIB
    assert keeper.most <= remote_disk.BYTES_IN_FLIGHT
    assert peak < 3 * remote_disk.BYTES_IN_FLIGHT  # of all hosts and the keeper together


def test_a_slow_keeper_holds_back_many_readers(keeper, tmp_path):
    content = np.random.default_rng(0).bytes(MIB + 1)
    (tmp_path / "file").write_bytes(content)
    relays, keeper.delay = [remote_disk.RemoteDisk(keeper, 64) for _ in range(64)], 0.02

    def read(host):
        buffer = bytearray(len(content))
        host.open(host.path_to(str(tmp_path / "file"))).read_into(0, memoryview(buffer))
        host.unmount()
        return buffer == content

    with ThreadPoolExecutor(128) as pool:
        assert all(pool.map(read, relays * 2))
    assert keeper.most <= remote_disk.BYTES_IN_FLIGHT


def test_a_probe_that_a_crash_left_is_cleared_by_the_next(tmp_path):
    (tmp_path / ".podslice-probe-mine").touch()
    probes.place(str(tmp_path))
    probes.remove(probes.place(str(tmp_path)))
    assert [file.name for file in tmp_path.iterdir()] == [".podslice-probe-mine"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=20)), st.integers(1, 9))
def test_chunks_hold_the_same_bytes_and_are_full(buffers, size):
    whole = b"".join(buffers)
    chunks = [b"".join(views) for views in remote_disk.regrouped(buffers, size)]
    assert chunks == [whole[start : start + size] for start in range(0, len(whole), size)]
