"""Writes and reads that go past the page cache, on real files."""

import errno
import fcntl
import itertools
import os
import random
import resource
import signal
import threading

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.pieces.threads import run_all
from cluster.storage import direct, linux
from cluster.storage.posix import LocalDisk

PAGE = direct.PAGE


@pytest.fixture(autouse=True)
def is_direct(tmp_path, monkeypatch):
    """Makes small files direct too, and lists whether each write was."""
    monkeypatch.setattr(direct, "LEAST_BYTES", 1)
    monkeypatch.setattr(direct, "_thread", threading.local())
    with (tmp_path / "probe").open("wb") as file:
        if direct.DirectFile.over(file.fileno(), 1) is None:
            pytest.skip("this file system has no direct writes")
    (tmp_path / "probe").unlink()
    seen, pwritev = [], os.pwritev

    def watched(descriptor, buffers, offset):
        seen.append(bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT))
        return pwritev(descriptor, buffers, offset)

    monkeypatch.setattr(os, "pwritev", watched)
    return seen


def write(path, content, cuts, total=None):
    sink = LocalDisk().create(str(path))
    try:
        sink.expect(total or len(content))
        run_all([lambda a=a, b=b: sink.write_at(a, [content[a:b]]) for a, b in cuts])
        sink.sync()
    finally:
        sink.close()


@pytest.mark.parametrize("seed", range(40))
def test_any_cuts_in_any_order_give_the_same_file(tmp_path, monkeypatch, is_direct, seed):
    monkeypatch.setattr(direct, "STAGING_BYTES", 3 * PAGE)
    rng = random.Random(seed)
    near_edges = [page * PAGE + step for page in range(1, 12) for step in (-1, 0, 1, 100)]
    ends = sorted(rng.sample(near_edges, rng.randint(1, 12)))
    cuts, content = list(itertools.pairwise([0, *ends])), rng.randbytes(ends[-1])
    rng.shuffle(cuts)
    write(tmp_path / "file", content, cuts)
    assert (tmp_path / "file").read_bytes() == content
    assert set(is_direct) == {True}


@pytest.mark.parametrize("end", [PAGE, 2 * PAGE + 1])
def test_a_file_with_a_gap_never_counts_as_durable(tmp_path, end):
    with pytest.raises(errors.InternalError):
        write(tmp_path / "file", bytes(end), [(0, end)], total=2 * PAGE + 2)


def tensors():
    rng = np.random.default_rng(0)
    return {
        "strided": rng.random((1100, 1300), np.float32).T,
        "odd": rng.integers(0, 255, 9_000_001, np.uint8),
        "text": np.array([b"a", b"bc" * 5000], object),
    }


def assert_round_trip(prefix):
    checkpoint.write(prefix, saved := tensors())
    with checkpoint.open(prefix) as reader:
        for name, array in saved.items():
            np.testing.assert_array_equal(reader.read(name), array)


def test_a_checkpoints_data_goes_direct_and_its_indexes_do_not(tmp_path, is_direct):
    assert_round_trip(tmp_path / "ckpt")
    assert is_direct.count(False) == 2 < is_direct.count(True)


@pytest.mark.parametrize("refusal", ["allocation", "flag", "write", "short write"])
def test_a_file_system_that_refuses_gets_plain_writes(tmp_path, monkeypatch, is_direct, refusal):
    pwritev = os.pwritev

    def faulty(descriptor, buffers, offset):
        if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            return pwritev(descriptor, buffers, offset)
        if refusal == "write":
            raise OSError(errno.EINVAL, "Invalid argument")
        return min(pwritev(descriptor, buffers, offset), 5)

    monkeypatch.setattr(os, "pwritev", faulty)
    if refusal == "allocation":
        monkeypatch.setattr(linux, "allocate", lambda *_: False)
    if refusal == "flag":
        monkeypatch.setattr(direct, "_set_direct", lambda *_: False)
    assert_round_trip(tmp_path / "ckpt")
    assert is_direct.count(False) > 2


def test_no_room_is_said_and_the_old_checkpoint_stays(tmp_path):
    checkpoint.write(tmp_path / "ckpt", {"w": np.arange(3)})
    before, limits = sorted(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20, limits[1]))
    try:
        with pytest.raises(errors.ResourceExhaustedError, match="free some space"):
            checkpoint.write(tmp_path / "ckpt", tensors())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == before
    assert checkpoint.open(tmp_path / "ckpt").read("w").tolist() == [0, 1, 2]


@pytest.fixture
def direct_reads(monkeypatch):
    counts, read_into = [], direct.read_into
    monkeypatch.setattr(direct, "read_into", lambda *a: counts.append(n := read_into(*a)) or n)
    return counts


def test_only_what_the_cache_lacks_is_read_past_it(tmp_path, direct_reads):
    checkpoint.write(tmp_path / "ckpt", saved := tensors())
    [data], reader = tmp_path.glob("*.data-*"), checkpoint.open(tmp_path / "ckpt")
    if not is_evicted(data):
        pytest.skip("this file system keeps its files in memory")
    np.testing.assert_array_equal(reader.read("odd"), saved["odd"])
    assert sum(direct_reads) == saved["odd"].nbytes
    data.read_bytes()
    np.testing.assert_array_equal(reader.read("strided"), saved["strided"])
    assert sum(direct_reads) == saved["odd"].nbytes


def is_evicted(path):
    with path.open("rb") as file:
        return linux.is_uncached(file.fileno(), 1 << 20)


@pytest.mark.parametrize("fault", ["flipped", "truncated"])
def test_damage_is_found_past_the_cache_too(tmp_path, monkeypatch, direct_reads, fault):
    monkeypatch.setattr(linux, "is_uncached", lambda *_: True)
    checkpoint.write(tmp_path / "ckpt", {"w": np.zeros(3_000_001, np.uint8)})
    [data], reader = tmp_path.glob("*.data-*"), checkpoint.open(tmp_path / "ckpt")
    reader.check_sizes("w")
    data.write_bytes(bytes(2_500_000) + (b"\1" + bytes(500_000)) * (fault == "flipped"))
    with pytest.raises(errors.DataLossError, match=r"checksum|truncated"):
        reader.read("w")
    assert sum(direct_reads) >= 2_500_000


def test_a_direct_read_that_is_refused_is_made_plainly(tmp_path, monkeypatch, direct_reads):
    preadv = os.preadv

    def refusing(descriptor, buffers, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", refusing)
    monkeypatch.setattr(linux, "is_uncached", lambda *_: True)
    assert_round_trip(tmp_path / "ckpt")
    assert set(direct_reads) == {0}


def merged(folder, files, size):
    """A bundle with two tensors in each file, and those tensors."""
    rng, saved = np.random.default_rng(0), {}
    for at in range(files):
        part = {f"{half}{at}": rng.integers(0, 256, size, np.uint8) for half in "ab"}
        checkpoint.write(folder / f"part{at}", part)
        saved |= part
    checkpoint.merge([folder / f"part{at}" for at in range(files)], folder / "ckpt")
    return saved


def assert_restores(prefix, saved):
    like = {name: np.zeros_like(array) for name, array in saved.items()}
    np.testing.assert_equal(checkpoint.restore(prefix, like), saved)


@pytest.mark.parametrize("cached", [1, 2, 3])
def test_a_checkpoint_may_be_cached_in_part(tmp_path, direct_reads, cached):
    saved = merged(tmp_path, 4, 1_500_001)
    files = sorted(tmp_path.glob("*.data-*"))
    if not all(map(is_evicted, files)):
        pytest.skip("this file system keeps its files in memory")
    for file in files[:cached]:
        file.read_bytes()
    assert_restores(tmp_path / "ckpt", saved)
    assert sum(direct_reads) == (4 - cached) * 2 * 1_500_001


def test_more_cached_files_are_read_than_may_be_open(tmp_path, direct_reads):
    saved = merged(tmp_path, 150, 140_000)
    for file in tmp_path.glob("*.data-*"):
        file.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, limits[1]))
    try:
        assert_restores(tmp_path / "ckpt", saved)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not direct_reads
