"""Other tools' checkpoints, laid out as Orbax and PyTorch document them."""

import io
import pickle
import re
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from cluster import checkpoint, errors
from cluster.checkpoint.formats import foreign
from cluster.cli.app import app
from cluster.storage.posix import LocalDisk


def zipped(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(name, pickle.dumps({}))
    return content.getvalue()


ZIP = zipped("archive/data.pkl")
LEGACY = pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2)
STEP = ["_CHECKPOINT_METADATA", "default/_METADATA"]
RUN = [f"{step}/{file}" for step in (100, 500) for file in STEP]
FOREIGN = [
    pytest.param(STEP, "", "an Orbax checkpoint", id="step"),
    pytest.param(STEP, "default", "an item of an Orbax", id="item"),
    pytest.param(STEP, "default/_METADATA", "part of an item of an Orbax", id="file-of-an-item"),
    pytest.param(["best/orbax.checkpoint"], "", "an Orbax checkpoint (in best)", id="v1"),
    pytest.param([".metadata", "__0_0.distcp"], "", "a PyTorch distributed", id="distributed"),
    pytest.param(["step-100/.metadata"], "", "PyTorch distributed checkpoint (in step-100)"),
    pytest.param({"model.pt": ZIP}, "model.pt", "a PyTorch file", id="pt"),
    pytest.param({"model.pt": ZIP[:9]}, "model.pt", "a PyTorch file", id="truncated-pt"),
    pytest.param({"weights": LEGACY}, "weights", "a PyTorch file", id="legacy-pickle"),
    pytest.param({"pytorch_model.bin": LEGACY}, "", "(pytorch_model.bin,", id="bin"),
    pytest.param({"epoch=1-step=9.ckpt": ZIP}, "", "a PyTorch checkpoint", id="lightning"),
    pytest.param({"checkpoint-5/training_args.bin": ZIP}, "", "PyTorch", id="trainer"),
    pytest.param({"checkpoint_000003/model.pth": ZIP}, "", "PyTorch", id="ray-train"),
]


def lay_out(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(files[name] if isinstance(files, dict) else b"{}")


@pytest.mark.parametrize(("files", "path", "words"), FOREIGN)
def test_each_format_is_named(tmp_path, files, path, words):
    lay_out(tmp_path, files)
    assert words in foreign.find_foreign(str(tmp_path / path)).kind


@pytest.mark.parametrize(
    "files",
    [
        pytest.param([], id="empty"),
        pytest.param(["ckpt-1.index", "ckpt-1.data-00000-of-00001", "checkpoint"], id="bundle"),
        pytest.param({"tokens.bin": bytes(99), "model.ckpt": zipped("a.npy")}, id="other-content"),
        pytest.param({"data/train.pt": ZIP, "2024/notes.txt": b""}, id="a-data-set"),
    ],
)
def test_other_files_are_not_foreign(tmp_path, files):
    lay_out(tmp_path, files)
    assert foreign.find_foreign(str(tmp_path)) is None
    assert foreign.find_foreign(str(tmp_path / "absent.pt")) is None


def test_a_large_directory_takes_few_listings(tmp_path, monkeypatch):
    lay_out(tmp_path, [f"log-{n}/events/a" for n in range(200)])
    listed, names_in = [], LocalDisk.names_in
    monkeypatch.setattr(LocalDisk, "names_in", lambda *a: listed.append(a) or names_in(*a))
    assert foreign.find_foreign(str(tmp_path)) is None
    assert len(listed) <= foreign.MAX_LISTINGS + 1
    lay_out(tmp_path, RUN)
    assert foreign.find_foreign(str(tmp_path)).kind == "an Orbax checkpoint (in 500)"


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(start=st.sampled_from([b"", b"\x80\x02", ZIP[:30]]), rest=st.binary(max_size=600))
def test_arbitrary_bytes_are_not_pytorchs(tmp_path_factory, start, rest):
    file = tmp_path_factory.getbasetemp() / "arbitrary.bin"
    file.write_bytes(start + rest)
    assert foreign.find_foreign(str(file)) is None


@pytest.mark.parametrize(("files", "path", "words"), [FOREIGN[at] for at in (2, 3, 5, 10, 11, 12)])
def test_a_path_beside_one_is_told_which_to_open(tmp_path, files, path, words):
    lay_out(tmp_path, files)
    with pytest.raises(
        errors.InvalidArgumentError, match=re.escape(words) + f".*: open {tmp_path}/"
    ):
        checkpoint.open(tmp_path / path)
    for verb in ("ls", "verify"):
        result = CliRunner().invoke(app, ["ckpt", verb, str(tmp_path / path)])
        assert (result.exit_code, words in result.output, "damaged" in result.output) == (2, 1, 0)


@pytest.mark.parametrize(
    ("files", "path", "kind", "words"),
    [
        (RUN, "", errors.UnimplementedError, "Orbax checkpoint is of a form"),
        (dict.fromkeys(STEP, b"{"), "", errors.DataLossError, "It is an Orbax"),
        ([".metadata", "__0_0.distcp"], "", errors.DataLossError, "It is a PyTorch distributed"),
        ({"model.pt": ZIP[:9]}, "model.pt", errors.DataLossError, "It is a PyTorch file"),
    ],
)
def test_one_that_cannot_be_read_is_named_for_what_it_is(tmp_path, files, path, kind, words):
    lay_out(tmp_path, files)
    with pytest.raises(kind, match=words):
        checkpoint.open(tmp_path / path)


def test_weights_beside_pytorchs_files_still_open(tmp_path):
    lay_out(tmp_path, {"optimizer.pt": ZIP})
    checkpoint.write(tmp_path / "model.safetensors", {"w": 1})
    assert checkpoint.open(tmp_path).keys() == ["w"]
