"""Writing and merging: what is refused, and what a failure leaves behind."""

import errno
import itertools
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.formats.bundle.writer import Destination, write_parts
from cluster.checkpoint.pieces import threads

ROW = np.arange(6.0)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def without_links(monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)


def test_overwrite_takes_another_count_and_leaves_no_stale_file(tmp_path):
    (tmp_path / "ckpt.data-00000-of-00002").write_bytes(b"a dead writer's")
    for step, count in enumerate([1, 3, 1]):
        checkpoint.write(tmp_path / "ckpt", {"w": step})
        assert checkpoint.open(tmp_path / "ckpt").read("w") == step
        shards = {f"ckpt.data-0000{i}-of-0000{count}" for i in range(count)}
        assert set(contents(tmp_path)) == {"ckpt.index", "ckpt.data-00000-of-00002", *shards}


def test_new_directories_are_durable_before_anything_in_them(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    checkpoint.write(tmp_path / "a/b/ckpt", {"w": ROW})
    assert synced[:2] == [tmp_path.stat().st_ino, (tmp_path / "a").stat().st_ino]


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("call", ["fsync", "replace", "pwritev"])
@pytest.mark.parametrize("action", ["write", "merge"])
def test_a_full_disk_at_any_step_leaves_old_or_new(tmp_path, monkeypatch, action, call, links):
    if not links:
        without_links(monkeypatch)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    real = getattr(os, call)
    for failing in itertools.count():
        folder, calls = tmp_path / str(failing), itertools.count()
        for name, tensors in {"ckpt": {"old": ROW}, "a": {"a": ROW}, "b": {"b": ROW}}.items():
            checkpoint.write(folder / name, tensors)
        before = contents(folder)

        def fail_once(*args, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail_once)
            try:
                if action == "write":
                    checkpoint.write(folder / "ckpt", {"a": ROW, "b": ROW})
                else:
                    checkpoint.merge([folder / "a", folder / "b"], folder / "ckpt")
                break
            except errors.ResourceExhaustedError:
                pass
        reader = checkpoint.open(folder / "ckpt")
        if reader.keys() == ["old"]:
            assert contents(folder) == before
        else:  # only the last sync comes after the commit
            assert call == "fsync"
            assert reader.read("a").tolist() == reader.read("b").tolist() == ROW.tolist()
    assert failing > 0


def test_short_writes_are_finished(tmp_path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwritev", lambda fd, buffers, at: pwrite(fd, buffers[0][:5], at))
    monkeypatch.setattr(os, "pwrite", lambda fd, buffer, at: pwrite(fd, buffer[:7], at))
    checkpoint.write(tmp_path / "ckpt", {"a": ROW, "b": -ROW})
    assert checkpoint.open(tmp_path / "ckpt").read("b").tolist() == (-ROW).tolist()


def test_rival_writers_never_mix(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: checkpoint.write(tmp_path / "c", {"a": i, "b": i}), range(24)))
    reader = checkpoint.open(tmp_path / "c")
    assert reader.read("a") == reader.read("b")
    assert len({file.name[-5:] for file in tmp_path.glob("c.data*")}) == 1


@pytest.mark.parametrize("links", [True, False])
def test_merge_into_one_of_its_parts_moves_files(tmp_path, monkeypatch, links):
    if not links:
        without_links(monkeypatch)
    checkpoint.write(tmp_path / "a", {"a": ROW})
    checkpoint.write(tmp_path / "parts/b", {"b": -ROW})
    inode = (tmp_path / "parts/b.data-00000-of-00001").stat().st_ino
    checkpoint.merge([tmp_path / "a", tmp_path / "parts/b"], tmp_path / "parts/../a")
    assert set(contents(tmp_path)) == {"a.index", "a.data-00000-of-00002", "a.data-00001-of-00002"}
    assert ((tmp_path / "a.data-00001-of-00002").stat().st_ino == inode) == links
    reader = checkpoint.open(tmp_path / "a")
    assert reader.read("a").tolist() == (-reader.read("b")).tolist() == ROW.tolist()


@pytest.mark.parametrize(
    ("array", "span", "harm", "error"),
    [
        pytest.param(ROW, (2, 6), None, errors.InvalidArgumentError, id="overlap"),
        pytest.param(ROW, (0, 3), None, errors.InvalidArgumentError, id="repeat"),
        pytest.param(ROW, (0, 6), None, errors.InvalidArgumentError, id="whole-and-piece"),
        pytest.param(ROW[:5], (3, 5), None, errors.InvalidArgumentError, id="shape"),
        pytest.param(ROW.astype("i8"), (3, 6), None, errors.InvalidArgumentError, id="dtype"),
        pytest.param(ROW, (3, 6), lambda p: os.truncate(p, 23), errors.DataLossError, id="short"),
        pytest.param(ROW, (3, 6), os.unlink, errors.NotFoundError, id="missing"),
    ],
)
def test_refused_merge_changes_nothing(tmp_path, pieces_of, array, span, harm, error):
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    one, two = (Destination(f"{part}.data-00000-of-00001", f"{part}.index") for part in (a, b))
    sizes = write_parts({one: pieces_of("w", ROW, ((0, 3),)), two: pieces_of("w", array, (span,))})
    assert sizes == {one: 24, two: 8 * (span[1] - span[0])}
    if harm:
        harm(f"{b}.data-00000-of-00001")
    before = contents(tmp_path)
    with pytest.raises(error, match="'w'"):
        checkpoint.merge([a, b], tmp_path / "ckpt")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "tensors",
    [{"\0w": ROW}, {1: ROW}, {"w": None}, {"w": np.zeros(1, "M8[s]")}, {"w": np.ma.array([1])}, []],
)
def test_refused_write_makes_no_file(tmp_path, tensors):
    with pytest.raises(errors.InvalidArgumentError):
        checkpoint.write(tmp_path / "ckpt", tensors)
    assert not contents(tmp_path)


def test_a_directory_that_ray_deletes_is_refused(tmp_path, monkeypatch):
    doomed = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1"
    doomed.mkdir(parents=True)
    (tmp_path / "link").symlink_to(doomed)
    monkeypatch.chdir(doomed)
    with pytest.raises(errors.InvalidArgumentError, match="Ray deletes"):
        checkpoint.write("ckpt", {"w": ROW})
    with pytest.raises(errors.InvalidArgumentError, match="Ray deletes"):
        checkpoint.merge([], tmp_path / "link/runs/ckpt")


def test_strided_arrays_are_staged_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 2)
    array = np.arange(6 << 20, dtype=">i4").reshape(-1, 4).T
    back = np.empty(array.shape[::-1], "i4").T
    tracemalloc.start()
    try:
        checkpoint.write(tmp_path / "ckpt", {"w": array})
        checkpoint.open(tmp_path / "ckpt").read_into([("w", ((0, 4), (0, array.shape[1])), back)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(back, array)
    assert peak < array.nbytes / 2


def test_without_hard_links_a_merges_parts_are_whole_until_the_commit(tmp_path, monkeypatch):
    without_links(monkeypatch)
    for name in "ab":
        checkpoint.write(tmp_path / name, {name: np.arange(3)})
    replace, seen = os.replace, []

    def watched(source, target):  # what a kill after this call would leave
        replace(source, target)
        seen.extend(checkpoint.open(tmp_path / name).read(name).tolist() for name in "ab")

    monkeypatch.setattr(os, "replace", watched)
    checkpoint.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "ckpt")
    assert seen == [[0, 1, 2]] * 6
    assert checkpoint.open(tmp_path / "ckpt").read("b").tolist() == [0, 1, 2]
