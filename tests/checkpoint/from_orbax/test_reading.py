"""What real Orbax wrote is read as podslice's own checkpoint of the same state is."""

import json
import pickle
import shutil
import socket
import subprocess
import tracemalloc
from contextlib import ExitStack
from itertools import product

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster import checkpoint, errors
from cluster.checkpoint import Checkpointer, Json
from cluster.checkpoint.formats.orbax import arrays
from cluster.checkpoint.tools.verifying import verify
from cluster.cli.app import app
from cluster.runtime import probes, remote_disk
from cluster.runtime.file_server import FileServer
from cluster.runtime.in_process import ThreadGang
from cluster.storage.files import DISK

pytestmark = pytest.mark.slow

VARIANTS = list(map("-".join, product(["ocdbt", "files"], ["zarr2", "zarr3"], ["zstd", "raw"])))
RUNS = ["steps", "padded_steps", "state_steps", "v1_steps"]
OTHERS = ["v0_run", "v1_path", "small_chunks", "v0_items", "v1_items", "many_leaves", "many_files"]


def noise(step=0):
    return np.random.default_rng(step).standard_normal((64, 48), np.float32)


def edit(file, change):
    change(document := json.loads(file.read_text()))
    file.write_text(json.dumps(document))


def data_file(item):
    return max(item.glob("ocdbt.process_0/d/*"), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("name", VARIANTS + RUNS + OTHERS)
def test_names_and_values_are_those_of_podslices_own_save(written, copy_of, assert_same, name):
    ours, theirs = checkpoint.open(written / "podslice" / name), checkpoint.open(copy_of(name))
    names = ours.keys()
    assert (theirs.format, theirs.keys()) == ("orbax", names)
    like = {each: ours.read(each) for each in names}
    for each, restored in checkpoint.restore(theirs.path, like).items():
        assert_same(restored, like[each])
        assert_same(theirs.read(each), like[each])
    assert not verify(theirs).damaged


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("steps/10/", ["step", "w"]),
        ("steps/10/default", ["step", "w"]),
        ("v1_steps/10/state", ["step", "w"]),
        ("v0_items/5/state", ["w"]),
        ("v0_items/5/data", ["data"]),
        ("v0_items/5/key", ["key"]),
        ("v1_items/table", ["table"]),
    ],
)
def test_a_step_or_an_item_opens_by_its_path(written, path, names):
    assert checkpoint.open(f"{written}/{path}").keys() == names


def test_plain_values_and_json_come_back_as_they_were(written):
    like = {"step": 0, "done": True, "note": "", "a.b": {"e/f": ""}, "empty": {"none": None}}
    assert checkpoint.restore(written / "v1_path", like) == {
        "step": 12,
        "done": False,
        "note": "naïve 日本\n",
        "a.b": {"e/f": "nested"},
        "empty": {"none": None},
    }
    data = checkpoint.restore(written / "v0_items", {"data": Json()})["data"]
    assert data.value == {"epoch": [1, None]}


def test_flax_and_optax_states_restore_into_the_same_like(programs, tmp_path):
    pytest.importorskip("flax")
    subprocess.run([*programs, "pytrees", tmp_path], check=True, timeout=300)


def test_two_processes_save_with_orbax_and_resume_on_another_mesh(programs, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with ExitStack() as stack:
        ranks = [subprocess.Popen([*programs, "ranks", tmp_path, port, rank]) for rank in "01"]
        for rank in ranks:
            stack.enter_context(rank)
            stack.callback(rank.kill)
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    for name in ("v0", "v1"):
        np.testing.assert_array_equal(checkpoint.open(tmp_path / name).read("w"), noise(7))


WITHOUT = """
import sys
from cluster import checkpoint, errors

sys.modules.update(dict.fromkeys(["orbax", "tensorstore"]))
assert checkpoint.open(f"{sys.argv[1]}/files-zarr3-zstd").read("step") == 12
try:
    checkpoint.Checkpointer(f"{sys.argv[1]}/steps").restore({"step": 0})
except errors.FailedPreconditionError as error:
    print(error)
del sys.modules["tensorstore"]
for name in ("v0_run", "v1_path"):
    assert checkpoint.open(f"{sys.argv[1]}/{name}").read("params/embed").dtype == "bfloat16"
assert "jax" not in sys.modules
"""


def test_it_needs_no_orbax_and_names_the_extra_that_it_does_need(written, run_python):
    assert "pip install 'podslice[orbax]'" in run_python(WITHOUT, written).stdout


@pytest.mark.parametrize("name", ["ocdbt-zarr2-raw", "ocdbt-zarr3-zstd", "files-zarr2-zstd"])
def test_hosts_that_do_not_see_the_files_restore_any_sharding(
    written, thread_job, monkeypatch, name
):
    streamed, read_into = [], remote_disk._Source.read_into
    monkeypatch.setattr(ThreadGang, "file_server", FileServer())
    monkeypatch.setattr(probes, "is_seen", lambda probe: False)
    monkeypatch.setattr(
        remote_disk._Source, "read_into", lambda *a: streamed.append(len(a[2])) or read_into(*a)
    )
    job = thread_job(hosts=3)
    for sharding in [(None, "x"), ()]:
        job.restore(written / name, sharding={"params/w": sharding})
        np.testing.assert_array_equal(job.get("params/w"), noise())
    assert sum(streamed) > noise().nbytes


def test_a_share_holds_only_its_own_pieces(written):
    reader = checkpoint.open(written / "many_leaves")
    share = pickle.dumps(reader.subset({"layer7": [0]}))
    assert len(share) < len(pickle.dumps(reader)) / 10
    np.testing.assert_array_equal(pickle.loads(share).read("layer7"), reader.read("layer7"))


def test_a_window_reads_only_its_chunks(copy_of):
    (folder := copy_of("files-zarr2-zstd")).joinpath("params.w/1.1").unlink()
    found = checkpoint.open(folder).read("params/w", np.s_[3:30, 5:])
    np.testing.assert_array_equal(found, noise()[3:30, 5:])


def test_small_chunks_share_their_reads(written, monkeypatch):
    opened, open_file = [], DISK.open
    monkeypatch.setattr(DISK, "open", lambda path: opened.append(path) or open_file(path))
    checkpoint.restore(written / "many_leaves", {f"layer{n}": None for n in range(100)})
    files = set(opened)
    assert len(opened) <= 2 * len(files)


def test_large_chunks_are_not_all_decoded_at_once(written, monkeypatch):
    monkeypatch.setattr(arrays, "DECODING_BYTES", 1)
    busy, most, decode = [], [], arrays.Zarr.decode

    def watched(*arguments):
        busy.append(None)
        most.append(len(busy))
        return (decode(*arguments), busy.pop())[0]

    monkeypatch.setattr(arrays.Zarr, "decode", watched)
    reader, parts = checkpoint.open(written / "large"), np.empty((12, 5), np.float32)
    tracemalloc.start()
    try:
        reader.read_into((f"layer{n}", ((0, 5),), parts[n]) for n in range(12))
        assert tracemalloc.get_traced_memory()[1] < 3 * (4 << 20)
    finally:
        tracemalloc.stop()
    assert (max(most), parts[:, 0].tolist()) == (1, list(range(12)))


@pytest.mark.parametrize(
    ("name", "chunk"), [("files-zarr2-zstd", "zeros/1.0"), ("files-zarr3-raw", "zeros/c/1/0")]
)
def test_a_lost_chunk_is_not_zeros(copy_of, name, chunk):
    (folder := copy_of(name)).joinpath(chunk).unlink()
    with pytest.raises(errors.DataLossError, match=f"lacks the chunk '{chunk}'"):
        checkpoint.restore(folder, {"zeros": None})
    assert [fault.tensor for fault in verify(checkpoint.open(folder)).damaged] == ["zeros"]


def test_a_chunk_that_the_database_lacks_is_not_zeros(copy_of):
    import tensorstore

    folder = copy_of("ocdbt-zarr3-zstd")
    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
    del tensorstore.KvStore.open(spec).result()["zeros/c/1/0"]
    with pytest.raises(errors.DataLossError, match="lacks the chunk 'zeros/c/1/0'"):
        checkpoint.open(folder).read("zeros")


def rewrite(folder, leaf, driver, values, **metadata):
    """As TensorStore does by default, and did for early versions of Orbax."""
    import tensorstore

    shutil.rmtree(folder / leaf)
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": f"{folder / leaf}/"}}
    opening = tensorstore.open(
        spec | {"metadata": metadata}, create=True, shape=values.shape, dtype=values.dtype
    )
    opening.result().write(values).result()
    edit(folder / "_METADATA", lambda tree: tree.pop("store_array_data_equal_to_fill_value"))


def test_zeros_that_an_early_orbax_left_out_are_zeros_with_a_warning(copy_of, caplog):
    values, folder = np.arange(35, dtype=np.float32).reshape(5, 7), copy_of("files-zarr3-raw")
    values[:4, :5] = 0
    inner = {"chunk_shape": [2, 2], "codecs": [{"name": "bytes"}, {"name": "zstd"}]}
    grid = {"name": "regular", "configuration": {"chunk_shape": [4, 4]}}
    codecs = [{"name": "sharding_indexed", "configuration": inner}]
    rewrite(folder, "zeros", "zarr3", values, chunk_grid=grid, codecs=codecs)
    np.testing.assert_array_equal(checkpoint.open(folder).read("zeros"), values)
    assert "zeros/c/0/0 is not there, and reads as zeros" in caplog.text


def test_zarr_2_leaves_no_chunk_out_even_for_an_early_orbax(copy_of):
    values, folder = np.zeros((5, 7), np.float32), copy_of("files-zarr2-raw")
    values[4, 6] = 1.5
    rewrite(folder, "zeros", "zarr", values, chunks=[4, 4], compressor=None, dtype=">f4")
    np.testing.assert_array_equal(checkpoint.open(folder).read("zeros"), values)
    (folder / "zeros/0.0").unlink()
    with pytest.raises(errors.DataLossError, match="lacks the chunk"):
        checkpoint.open(folder).read("zeros")


def test_a_deep_index_is_read_whole(written, copy_of, assert_same):
    import tensorstore

    folder = copy_of("many_files")
    config = {"max_decoded_node_bytes": 400, "max_inline_value_bytes": 8}
    base = {"driver": "file", "path": f"{folder}/"}
    spec = {"driver": "ocdbt", "base": base, "config": config, "value_data_prefix": "d:% é/"}
    database = tensorstore.KvStore.open(spec).result()
    with tensorstore.Transaction() as transaction:
        for file in folder.glob("layer*/*"):
            key = str(file.relative_to(folder))
            database.with_transaction(transaction)[key] = file.read_bytes()
            file.unlink()
    assert tensorstore.ocdbt.dump(database.base).result()["versions"][-1]["root_height"] > 1
    edit(folder / "_METADATA", lambda tree: tree.update(use_ocdbt=True))
    theirs, ours = checkpoint.open(folder), checkpoint.open(written / "podslice/many_files")
    for name in ours.keys():  # noqa: SIM118
        assert_same(theirs.read(name), ours.read(name))


def test_leaves_that_orbax_wrote_over_each_other_are_refused(written):
    reader = checkpoint.open(written / "clash")
    assert reader.read("c") == 1
    for name in ("a.b", "a/b"):
        with pytest.raises(errors.DataLossError, match="two leaves over each other"):
            reader.read(name)


@pytest.mark.parametrize("name", ["files-zarr2-raw", "ocdbt-zarr2-raw"])
def test_a_later_save_at_the_same_path_is_not_mixed_in(written, copy_of, name):
    reader = checkpoint.open(folder := copy_of(name))
    shutil.rmtree(folder)
    other = "ocdbt-zarr2-zstd" if "ocdbt" in name else name
    shutil.copytree(written / other, folder, copy_function=shutil.copy)
    with pytest.raises((errors.FailedPreconditionError, errors.NotFoundError)):
        reader.read("params/w")


def test_an_item_of_an_unknown_handler_is_named_and_the_rest_is_read(copy_of):
    step = copy_of("v0_items") / "5"
    (step / "data/metadata").rename(step / "data/process_0-of-1.json")
    edit(step / "_CHECKPOINT_METADATA", lambda it: it["item_handlers"].update(data="a.Loader"))
    with pytest.raises(errors.UnimplementedError, match="written by Loader"):
        checkpoint.restore(step, {"data": Json()})
    np.testing.assert_array_equal(checkpoint.open(step).read("state/w"), noise())


def test_a_step_with_no_metadata_of_its_own_is_read(copy_of):
    run = copy_of("steps")
    for file in [*run.glob("*/_CHECKPOINT_METADATA"), *run.glob("**/commit_success.txt")]:
        file.unlink()
    assert [checkpoint.open(at).read("step") for at in (run, run / "10")] == [100, 10]


def test_the_commands_take_a_run(written, tmp_path):
    def ckpt(*arguments):
        result = CliRunner().invoke(app, ["ckpt", *map(str, arguments)])
        assert result.exit_code == 0, result.output
        return result.output

    assert "params/embed" in ckpt("ls", written / "v0_run")
    ckpt("verify", written / "v0_run")
    ckpt("convert", written / "v0_run", tmp_path / "ckpt")
    ckpt("diff", tmp_path / "ckpt", written / "podslice/v0_run")
    ckpt("diff", written / "v0_run", written / "v1_path")


# Resuming


def at(step):
    return {"w": noise(step), "step": step}


def resume(run, like=None, **options):
    with Checkpointer(run) as checkpoints:
        step, state = checkpoints.restore(like or at(0), **options)
    np.testing.assert_equal(state.get("state", state), at(step))
    return step


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_resumed_and_its_files_are_left_alone(copy_of, name):
    before = contents(run := copy_of(name))
    assert (resume(run), resume(run, step=9)) == (100, 9)
    assert contents(run) == before
    with Checkpointer(run, keep=1) as checkpoints:
        assert checkpoints.steps() == list(checkpoints.watch(timeout=0)) == [9, 10, 100]
        for step in (100, 101, 102):
            checkpoints.save(step, at(step))
        assert checkpoints.steps() == [9, 10, 100, 102]
    assert (resume(run), resume(run, step=100), checkpoint.open(run).read("step")) == (
        102,
        100,
        102,
    )
    assert before.items() <= contents(run).items()


def test_a_job_resumes_a_run(copy_of, thread_job):
    before = contents(run := copy_of("v1_steps"))

    def program(worker):
        step, state = worker.checkpoints.restore(at(0))
        np.testing.assert_equal(state, at(step))
        worker.checkpoints.save(step + 1, at(step + 1)).result()
        return step

    job = thread_job(hosts=2, checkpoints={"directory": str(run), "keep": 1})
    assert [job.run(program) for _ in range(3)] == [[100, 100], [101, 101], [102, 102]]
    assert before.items() <= contents(run).items()


@pytest.mark.parametrize("name", ["state_steps", "v1_steps"])
def test_like_may_have_the_key_of_a_lone_item(copy_of, name):
    run = copy_of(name)
    assert resume(run, {"state": at(0)}) == resume(run, {"state": at(0)}, missing="keep") == 100
    with Checkpointer(run) as checkpoints:
        checkpoints.save(101, {"state": at(101)})
    assert resume(run, {"state": at(0)}) == 101


def test_a_resume_drops_no_item(written):
    with pytest.raises(errors.InvalidArgumentError, match="also holds 'data'"):
        Checkpointer(written / "v0_items").restore({"state": {"w": noise()}})


def test_a_run_that_went_back_to_an_earlier_step_stays_there(copy_of, caplog):
    with Checkpointer(run := copy_of("steps")) as checkpoints:
        checkpoints.save(11, at(11))
    assert resume(run) == 11
    assert "restore with step=100" in caplog.text


def cut(file):
    file.write_bytes(file.read_bytes()[:-20])


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "lost-data": lambda item: data_file(item).unlink(),
    "cut-data": lambda item: data_file(item).write_bytes(b"\0" * 9),
    "lost-manifest": lambda item: (item / "manifest.ocdbt").unlink(),
    "flipped-manifest": lambda item: flip(item / "manifest.ocdbt"),
    "flipped-node": lambda item: list(map(flip, item.glob("d/*"))),
    "lost-tree": lambda item: (item / "_METADATA").unlink(),
    "cut-tree": lambda item: cut(item / "_METADATA"),
    "cut-step-metadata": lambda item: cut(item.parent / "_CHECKPOINT_METADATA"),
    "lost-item": shutil.rmtree,
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_step_falls_back_to_the_one_before(copy_of, caplog, how):
    DAMAGE[how]((run := copy_of("steps")) / "100/default")
    assert resume(run) == 10
    assert "FALLING BACK" in caplog.text
    with pytest.raises((errors.DataLossError, errors.NotFoundError)):
        resume(run, step=100)


def test_a_damaged_save_of_podslices_falls_back_to_orbaxs(copy_of):
    with Checkpointer(run := copy_of("steps")) as checkpoints:
        checkpoints.save(101, at(101))
    flip(next(run.glob("ckpt-101.data*")))
    assert resume(run) == 100


def in_place(step):
    (step / "commit_success.txt").unlink()
    edit(step / "_CHECKPOINT_METADATA", lambda it: it.update(commit_timestamp_nsecs=None))
    return step


def renamed(step):
    return step.rename(f"{step}.orbax-checkpoint-tmp-3")


@pytest.mark.parametrize("leave_unfinished", [renamed, in_place])
def test_an_unfinished_step_is_passed_over_but_is_not_step_zero(copy_of, caplog, leave_unfinished):
    step = leave_unfinished((run := copy_of("steps")) / "100")
    assert (resume(run), checkpoint.open(run).read("step")) == (10, 10)
    assert Checkpointer(run).steps() == [9, 10]
    assert f"passing over {step}" in caplog.text
    for each in ("9", "10"):
        shutil.rmtree(run / each)
    for use, path in [
        (resume, run),
        *((checkpoint.open, p) for p in (run, step, step / "default")),
    ]:
        with pytest.raises(errors.FailedPreconditionError, match="Orbax has not finished"):
            use(path)


def test_steps_under_two_prefixes_have_no_latest(copy_of):
    (run := copy_of("steps")).joinpath("10").rename(run / "best_10")
    for use in (resume, checkpoint.open):
        with pytest.raises(errors.FailedPreconditionError, match="'100', 'best_10'"):
            use(run)
    with Checkpointer(run) as checkpoints:
        checkpoints.save(101, at(101))
    assert resume(run) == 101


def test_a_lost_state_file_does_not_hide_podslices_steps(copy_of, caplog):
    with Checkpointer(run := copy_of("steps")) as checkpoints:
        checkpoints.save(101, at(101))
    (run / "checkpoint").unlink()
    assert (resume(run), checkpoint.open(run).read("step")) == (101, 100)
    assert "no state file names 'ckpt-101.index'" in caplog.text


def test_other_numbered_entries_are_no_steps(copy_of):
    (run := copy_of("steps")).joinpath("200").write_text("")
    for name in ("300/notes", "samples_400/images", "500"):
        (run / name).mkdir(parents=True)
    assert (resume(run), Checkpointer(run).steps()) == (100, [9, 10, 100])


@pytest.mark.parametrize("inner", ["", "best", "gemma2"])
def test_one_checkpoint_is_no_run_and_the_refusal_gives_its_path(written, tmp_path, inner):
    shutil.copytree(written / "steps/100", tmp_path / "run" / inner)
    with pytest.raises(errors.FailedPreconditionError) as caught:
        resume(tmp_path / "run")
    assert f"checkpoint.restore({str(tmp_path / 'run' / inner)!r}, like)" in str(caught.value)
