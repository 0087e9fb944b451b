"""Streaming through the file server, with hosts as threads. tests/job has it on real nodes."""

import os
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from cluster import checkpoint, errors
from cluster.runtime import probes, remote_disk
from cluster.runtime.file_server import FileServer
from cluster.runtime.in_process import ThreadGang
from cluster.storage.files import DISK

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
def server(monkeypatch):
    monkeypatch.setattr(ThreadGang, "file_server", WatchedServer())
    return ThreadGang.file_server


@pytest.fixture
def unshared(server, monkeypatch):
    monkeypatch.setattr(probes, "is_seen", lambda probe: False)


def grid_job(thread_job, hosts=4):
    job = thread_job(hosts=hosts)
    job.put("w", GRID, ("x",))
    return job


def test_nothing_is_streamed_or_said_where_the_disk_is_shared(server, thread_job, tmp_path, caplog):
    job = grid_job(thread_job)
    job.restore(job.save(tmp_path / "ckpt"))
    assert server.passed == 0
    assert "lost" not in caplog.text
    assert not list(tmp_path.glob("*podslice*"))


def test_only_a_host_whose_files_do_not_arrive_streams(
    server, thread_job, tmp_path, monkeypatch, caplog
):
    answer = probes.answer
    monkeypatch.setattr(probes, "answer", lambda probe, host: host == 2 or answer(probe, host))
    job = grid_job(thread_job)
    job.save(tmp_path / "ckpt")
    assert GRID.nbytes // 4 < server.passed < GRID.nbytes // 2
    np.testing.assert_array_equal(checkpoint.open(tmp_path / "ckpt").read("w"), GRID)
    job.save(tmp_path / "again")
    job.save(tmp_path / "other" / "ckpt")
    assert caplog.text.count("not shared with host 2,") == 2


def test_a_file_url_is_a_path_on_the_drivers_node(server, unshared, thread_job, tmp_path):
    grid_job(thread_job).save(f"file://{tmp_path}/ckpt")
    assert server.passed > GRID.nbytes


def test_every_host_goes_straight_to_a_store(server, unshared, thread_job, monkeypatch):
    monkeypatch.setattr(server, "call", None)
    job = grid_job(thread_job)
    job.restore(job.save("memory://relay-test/ckpt"))
    np.testing.assert_array_equal(job.get("w"), GRID)
    assert server.passed == 0


@pytest.mark.parametrize("how", ["hidden", "stale"])
def test_a_file_that_a_nodes_cache_has_wrong_is_streamed(
    server, thread_job, tmp_path, monkeypatch, how
):
    job, looks = grid_job(thread_job, hosts=8), []
    prefix = job.save(tmp_path / "ckpt")
    (tmp_path / "stale").write_bytes(bytes(GRID.nbytes // 8))
    os.utime(tmp_path / "stale", (0, 0))

    def open_cached(file):
        looks.append(file)
        return DISK.open(str(tmp_path / how) if "data-00003" in file else file)

    monkeypatch.setattr(remote_disk, "DISK", SimpleNamespace(open=open_cached))
    job.put("w", 0 * GRID, ("x",))
    job.restore(prefix)
    np.testing.assert_array_equal(job.get("w"), GRID)
    assert sum(".data-" in file for file in looks) == 2 * 8  # its own: for the size, and to read
    assert server.passed == GRID.nbytes // 8


@pytest.mark.parametrize("name", ["ckpt", "model.safetensors"])
def test_a_streamed_restore_names_the_real_path(server, unshared, thread_job, tmp_path, name):
    checkpoint.write(tmp_path / "ckpt", {"w": GRID})
    save_file({"w": GRID}, tmp_path / "model.safetensors")
    job = thread_job(hosts=3)
    job.restore(tmp_path / name, sharding={"w": (None, "x")})
    np.testing.assert_array_equal(job.get("w"), GRID)
    assert server.passed >= GRID.nbytes
    with pytest.raises(errors.NotFoundError) as caught:
        job.run(lambda worker: worker.restore(tmp_path / name, {"v": 0}))
    assert str(caught.value).startswith(f"{tmp_path / name} lacks")


def test_bytes_damaged_on_the_way_fail_their_checksum(server, unshared, thread_job, tmp_path):
    server.tamper = lambda data: data[::-1]
    with pytest.raises(errors.DataLossError):
        checkpoint.open(grid_job(thread_job).save(tmp_path / "ckpt")).read("w")


def test_a_full_disk_at_the_server_leaves_what_was_there(server, unshared, thread_job, tmp_path):
    def refuse(data):
        raise errors.ResourceExhaustedError("no space")

    job = grid_job(thread_job, hosts=12)
    job.save(tmp_path / "ckpt")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    job.put("w", -GRID, ("x",))
    server.tamper = refuse
    with pytest.raises(errors.ResourceExhaustedError, match="no space"):
        job.save(tmp_path / "ckpt")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_straggler_cannot_write_once_its_save_is_over(tmp_path):
    server, begun, late = FileServer(), str(tmp_path / "begun"), str(tmp_path / "late")
    server.expect([begun, late])
    server.create(begun)
    server.dismiss([begun, late])
    for attempt in (lambda: server.write(begun, 0, b"x"), lambda: server.create(late)):
        with pytest.raises(errors.UnavailableError, match="given up"):
            attempt()


def test_a_file_replaced_between_chunks_is_refused(tmp_path):
    server, file = FileServer(), tmp_path / "file"
    file.write_bytes(b"old")
    _, version = server.describe(str(file))
    file.write_bytes(b"newer")
    with pytest.raises(errors.UnavailableError, match="changed"):
        server.read(str(file), version, 0, 3)


def test_a_slow_server_holds_back_many_writers(server, unshared, thread_job, tmp_path):
    job = thread_job(hosts=24)
    job.put("w", np.ones((24, 8 * MIB), np.uint8), ("x",))
    server.delay = 0.05
    tracemalloc.start()
    try:
        job.save(tmp_path / "ckpt")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert server.passed > 192 * MIB
    assert server.most <= remote_disk.BYTES_IN_FLIGHT
    assert peak < 3 * remote_disk.BYTES_IN_FLIGHT  # of all hosts and the file server together


def test_a_slow_server_holds_back_many_readers(server, tmp_path):
    content = np.random.default_rng(0).bytes(MIB + 1)
    (tmp_path / "file").write_bytes(content)
    disks, server.delay = [remote_disk.RemoteDisk(server, 64) for _ in range(64)], 0.02

    def read(host):
        buffer = bytearray(len(content))
        host.open(str(tmp_path / "file")).read_into(0, memoryview(buffer))
        return buffer == content

    with ThreadPoolExecutor(128) as pool:
        assert all(pool.map(read, disks * 2))
    assert server.most <= remote_disk.BYTES_IN_FLIGHT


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
