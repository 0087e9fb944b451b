"""PyTorch's distributed checkpoints, as real ranks wrote them. See dcp_scenario.py."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.formats.torch import reader as torch_reader
from cluster.checkpoint.formats.torch import views
from cluster.checkpoint.tools.comparing import compare
from cluster.checkpoint.tools.verifying import verify
from cluster.runtime import probes
from cluster.runtime.file_server import FileServer
from cluster.runtime.in_process import ThreadGang

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(single process|existing checkpoint)"),
]
GRID = np.arange(70, dtype=np.float32).reshape(7, 10) * 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    command = [sys.executable, Path(__file__).with_name("dcp_scenario.py"), folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved / "dcp", tmp_path / "dcp")


@pytest.mark.parametrize("is_tiny", [False, True], ids=["whole-views", "cut-views"])
def test_leaves_have_the_names_and_bits_that_podslice_gives_them(saved, monkeypatch, is_tiny):
    if is_tiny:
        monkeypatch.setattr(views, "BLOCK_BYTES", 16)
        monkeypatch.setattr(views, "WINDOW_BYTES", 32)
        monkeypatch.setattr(torch_reader, "BAND_BYTES", 64)
    reader = checkpoint.open(saved / "dcp")
    assert compare(reader, checkpoint.open(saved / "ours")).same
    assert {"optimizer/param_groups/0/betas/1", "notes/3/0", "in_a_tuple/0"} < set(reader.keys())
    assert reader.pieces("few_rows") == [((0, 1), (0, 10)), ((1, 2), (0, 10))]
    assert [box[1] for box in reader.pieces("columns")] == [(0, 4), (4, 8), (8, 10)]
    np.testing.assert_array_equal(reader.read("turned", np.s_[2:9, 1:]), GRID.T[2:9, 1:])
    chunks = [values.reshape(-1) for _, values in reader.chunks("turned", 20)]
    np.testing.assert_array_equal(np.concatenate(chunks), GRID.T.reshape(-1))
    assert (reader.has_checksums, checkpoint.open(reader.path).keys()) == (True, reader.keys())


def test_jax_restores_both_formats_where_torch_cannot_be_imported(saved, run_python):
    script = """
        import sys

        class NoTorch:
            def find_spec(name, *_):
                if name == "torch":
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, NoTorch)
        import jax, numpy as np
        from jax.sharding import NamedSharding, PartitionSpec
        from cluster import checkpoint

        halves = NamedSharding(jax.make_mesh((2,), ("x",)), PartitionSpec(None, "x"))
        like = {"columns": jax.ShapeDtypeStruct((7, 10), "bfloat16", sharding=halves)}
        for path in sys.argv[1:]:
            state = checkpoint.restore(path, like | {"notes": {"name": "", "step": 0}})
            assert state["notes"] == {"name": "éé", "step": 2}
            assert state["columns"].sharding == halves
            assert (state["columns"] == np.arange(70).reshape(7, 10) * 2).all()
    """
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    run_python(script, saved / "dcp", saved / "whole.pt", env=env)


def restore_on_hosts(worker, path):
    like = {"turned": np.zeros((10, 7), "f"), "columns": np.zeros((7, 10), ml_dtypes.bfloat16)}
    return worker.restore(path, like | {"notes": {"name": ""}, "plain": [None] * 4})


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared-disk", "file-server"])
@pytest.mark.parametrize("source", ["dcp", "whole.pt"])
def test_a_jobs_hosts_share_the_reading(saved, thread_job, monkeypatch, source, is_shared):
    server, served = FileServer(), []
    monkeypatch.setattr(server, "read", lambda *a: served.append(a) or FileServer.read(server, *a))
    monkeypatch.setattr(ThreadGang, "file_server", server)
    monkeypatch.setattr(probes, "is_seen", lambda probe: is_shared)
    with thread_job(hosts=4) as job:
        for state in job.run(restore_on_hosts, str(saved / source)):
            plain = [GRID[1:3], GRID.T, 2, np.zeros((0, 2))]
            expected = {"turned": GRID.T, "columns": GRID, "notes": {"name": "éé"}, "plain": plain}
            np.testing.assert_equal(state, expected)
    assert bool(served) != is_shared


def test_verify_finds_a_flipped_bit_in_one_chunk(copy):
    data = bytearray((file := copy / "__1_0.distcp").read_bytes())
    data[data.index(GRID[:, 4:8].astype(ml_dtypes.bfloat16).tobytes()) + 3] ^= 1
    file.write_bytes(data)
    dcp.load({"columns": torch.zeros(7, 10, dtype=torch.bfloat16)}, checkpoint_id=copy)
    reader = checkpoint.open(copy)
    assert [(f.tensor, f.file) for f in verify(reader).damaged] == [("columns", str(file))]
    np.testing.assert_array_equal(reader.read("columns", np.s_[:, :4]), GRID[:, :4])
    with pytest.raises(errors.DataLossError, match=r"'columns'.*fail their checksum"):
        checkpoint.restore(copy, {"columns": None})


def test_a_flipped_bit_in_a_pickled_item_or_in_a_name_is_found(copy):
    for word, words in ("éé".encode(), "fail their checksum"), (b"notes.step", "another name"):
        (file,) = [file for file in copy.iterdir() if word in file.read_bytes()]
        file.write_bytes(file.read_bytes().replace(word, word[:-1] + bytes([word[-1] ^ 1])))
        with pytest.raises(errors.DataLossError, match=words):
            checkpoint.open(copy)


def test_a_missing_or_short_file_costs_only_its_tensors(tmp_path):
    state = {name: torch.ones(100) for name in "abc"}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, single_file_per_rank=False))
    (tmp_path / "__0_0.distcp").unlink()
    (short := tmp_path / "__0_1.distcp").write_bytes(short.read_bytes()[:-1])
    reader = checkpoint.open(tmp_path)
    missing, truncated = verify(reader).damaged
    assert "__0_0.distcp" in missing.problem
    assert "__0_1.distcp is damaged: it is truncated" in truncated.problem
    assert reader.read("c").sum() == 100


def test_a_save_over_an_open_checkpoint_is_not_mixed_in(tmp_path):
    dcp.save({"a": torch.ones(3), "b": torch.ones(3)}, checkpoint_id=tmp_path)
    reader = checkpoint.open(tmp_path)
    dcp.save({"a": torch.zeros(3), "b": torch.zeros(3)}, checkpoint_id=tmp_path)
    with pytest.raises(errors.FailedPreconditionError, match="changed after it was opened"):
        reader.read("b")


def test_an_item_that_is_not_on_the_list_is_named_and_left_unread(tmp_path):
    state = {"args": argparse.Namespace(), "a.b": torch.ones(2)}
    dcp.save(state, checkpoint_id=tmp_path, planner=dcp.DefaultSavePlanner(False))
    reader = checkpoint.open(tmp_path)
    assert reader.read("a.b").tolist() == [1, 1]
    with pytest.raises(errors.UnimplementedError, match=r"'args'.*argparse\.Namespace"):
        reader.read("args")
