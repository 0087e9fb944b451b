"""What a path's name means: its format, and whose home it is in."""

import os
import pwd

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from cluster import checkpoint, errors, start
from cluster.checkpoint import writing
from cluster.checkpoint.tools.converting import plan_conversion
from cluster.runtime.paths import Paths
from cluster.storage.paths import as_path

OLD, NEW = {"w": np.zeros(2, np.float32)}, {"w": np.ones(2, np.float32)}


def read(path):
    return checkpoint.open(path).read("w").tolist()


def bundle_named(path, tensors):
    checkpoint.write(path.with_name("moved"), tensors)
    for file in path.parent.glob("moved.*"):
        file.rename(f"{path}{file.suffix}")


def test_a_safetensors_name_gets_safetensors(tmp_path, monkeypatch, assert_same):
    monkeypatch.setattr(writing, "STREAM_BYTES", 16)
    file, grid = tmp_path / "model.safetensors", np.arange(24).reshape(4, 6)
    save_file(OLD, file)
    bundle_named(file, OLD)
    tensors = {"strided": grid.T[::2], "empty": grid[:0], "one": np.array(True), "é": grid[0]}
    checkpoint.write(file, {**tensors, "swapped": grid.astype(">i4"), "step": 3})
    loaded = load_file(file)
    for name, array in {**tensors, "swapped": grid.astype("i4"), "step": np.array(3)}.items():
        assert_same(loaded.pop(name), array)
    assert (loaded, safe_open(file, "np").metadata()) == ({}, {"format": "pt"})
    assert os.listdir(tmp_path) == [file.name]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("text", "abc"),
        ("wide", np.zeros(1, np.complex128)),
        ("narrow", np.zeros(1, ml_dtypes.int4)),
        ("masked", np.ma.array([1], mask=True)),
        ("__metadata__", 1),
        (7, 1),
    ],
)
def test_what_safetensors_cannot_hold_is_refused_by_name(tmp_path, name, value):
    file = tmp_path / "model.safetensors"
    save_file(OLD, file)
    with pytest.raises(errors.InvalidArgumentError, match=f"tensor {name!r}"):
        checkpoint.write(file, {**NEW, name: value})
    assert (read(file), os.listdir(tmp_path)) == ([0, 0], [file.name])


@pytest.mark.parametrize("own", [{}, {"format": "tf"}, {"by": "me"}])
def test_a_conversion_adds_a_format_and_keeps_the_sources(tmp_path, own):
    save_file(OLD, tmp_path / "a.safetensors", own or None)
    plan_conversion(checkpoint.open(tmp_path / "a.safetensors"), tmp_path / "b.safetensors").run()
    assert safe_open(tmp_path / "b.safetensors", "np").metadata() == {"format": "pt"} | own


@pytest.mark.parametrize("name", ["m.safetensors", "m.safetensors.index.json", "m.pt", "m.bin"])
def test_no_bundle_goes_beside_a_file_that_others_load(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04" + bytes(26) + b"archive/data.pkl")
    checkpoint.write(tmp_path / "part", NEW)
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(errors.InvalidArgumentError, match=r"m\.safetensors"):
        checkpoint.merge([tmp_path / "part"], tmp_path / name)
    with start({}, in_process=True) as job:
        job.put("w", NEW["w"])
        with pytest.raises(errors.InvalidArgumentError, match=r"m\.safetensors"):
            job.save(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == before


def test_of_a_file_and_a_bundle_with_one_name_the_newer_opens(tmp_path):
    file = tmp_path / "model.safetensors"
    bundle_named(file, OLD)
    assert read(file) == [0, 0]
    save_file(NEW, file)
    os.utime(f"{file}.index", (100, 100))
    assert (read(file), read(f"{file}.index")) == ([1, 1], [0, 0])
    os.utime(file, (50, 50))
    assert read(file) == [0, 0]


def test_such_a_bundle_converts_in_place_only_if_nothing_is_lost(tmp_path):
    file = tmp_path / "model.safetensors"
    bundle_named(file, {**NEW, "text": "a"})
    with pytest.raises(errors.InvalidArgumentError, match="would replace the source"):
        plan_conversion(checkpoint.open(file), file)
    bundle_named(file, NEW)
    plan_conversion(checkpoint.open(file), file).run()
    assert (load_file(file)["w"].tolist(), os.listdir(tmp_path)) == ([1, 1], [file.name])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("ckpt", lambda path: checkpoint.write(path, {})),
        ("model.safetensors", lambda path: checkpoint.write(path, {})),
        ("ckpt", lambda path: checkpoint.merge([], path)),
    ],
)
def test_no_tensors_cannot_replace_some(tmp_path, name, save):
    save(tmp_path / name)
    save(tmp_path / name)
    checkpoint.write(tmp_path / name, NEW)
    with pytest.raises(errors.InvalidArgumentError, match="no tensors"):
        save(tmp_path / name)
    assert read(tmp_path / name) == [1, 1]


def test_a_tilde_is_the_home_in_every_call(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    checkpoint.write("~/part", NEW)
    checkpoint.merge(["~/part"], "~/whole")
    with start({}, in_process=True) as job:
        job.restore("~/whole")
        job.save("~/again")
    plan_conversion(checkpoint.open("~/again"), "~/m.safetensors").run()
    assert (read(tmp_path / "home/m.safetensors"), os.listdir()) == ([1, 1], ["home"])


@pytest.mark.parametrize("path", ["~/a", "file://~/a", "~{user}/a", "~no-such-user/a", "a/~"])
def test_a_job_and_the_library_agree_on_a_path(path):
    path = path.format(user=pwd.getpwall()[0].pw_name)
    found = Paths(os.getcwd(), os.path.expanduser("~"), "lm").for_writing(path)
    assert found == as_path(path) == os.path.abspath(os.path.expanduser(path.split("://")[-1]))
