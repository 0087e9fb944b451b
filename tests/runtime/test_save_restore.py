import tempfile
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import checkpoint, errors, start
from cluster.checkpoint.distributed import save_task
from cluster.runtime.paths import Paths

GRID = np.arange(35, dtype=np.float32).reshape(7, 5)


@st.composite
def placements(draw, rank):
    mesh = {axis: draw(st.integers(1, 3)) for axis in "ab"}
    size = mesh["a"] * mesh["b"]
    hosts = draw(st.sampled_from([n for n in (1, 2, 3) if size % n == 0]))
    sharding = draw(st.permutations(["a", "b", None, None]))[:rank]
    return {"hosts": hosts, "devices_per_host": size // hosts, "mesh": mesh}, tuple(sharding)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.data())
def test_any_save_restores_on_any_mesh_and_stores_each_element_once(data):
    shape = tuple(data.draw(st.lists(st.integers(0, 5), max_size=3)))
    dtype = data.draw(st.sampled_from([np.float32, ml_dtypes.bfloat16, np.bool_, "S"]))
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    (saving, old), (restoring, new) = (data.draw(placements(len(shape))) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        with start(saving, in_process=True) as job:
            job.put("t", array, old)
            report = job.save(f"{folder}/ckpt")
        assert dtype == "S" or sum(device.size for device in report.devices) == array.nbytes
        assert all(file.name.startswith("ckpt.") for file in Path(folder).iterdir())
        with start(restoring, in_process=True) as job:
            job.restore(report, {"t": new})
            wholes = [job.get("t"), *job.run(lambda worker: worker.variables["t"].value.numpy())]
            assert job.run(lambda worker: worker.variables["t"].layout.sharding)[0] == new
    for whole in wholes:
        assert (whole.shape, whole.tolist()) == (shape, array.tolist())


def test_each_host_keeps_only_its_own_blocks(thread_job, tmp_path):
    checkpoint.write(tmp_path / "ckpt", {"w": GRID})
    job = thread_job(hosts=3)
    job.restore(tmp_path / "ckpt", "auto")
    held = job.run(lambda worker: [*worker.variables["w"].value.payload.blocks.values()])
    assert [[block.tolist() for block in blocks] for blocks in held] == [
        [GRID[:3].tolist()],
        [GRID[3:6].tolist()],
        [GRID[6:].tolist()],
    ]
    assert all(block.base is None for [block] in held)


def test_an_unmatched_tensor_keeps_its_variables_layout(thread_job, tmp_path, caplog):
    checkpoint.write(tmp_path / "ckpt", {"old": GRID, "new": GRID})
    job = thread_job(hosts=2)
    job.put("old", 0 * GRID, (None, "x"))
    job.put("unsaved", GRID)
    job.run(lambda w: w.restore(tmp_path / "ckpt", sharding={"tpyo": ("x",)}, missing="keep"))
    [layouts, _] = job.run(lambda w: {name: v.layout.sharding for name, v in w.variables.items()})
    assert (layouts["old"], layouts["new"]) == ((None, "x"), (None, None))
    assert "'tpyo'" in caplog.text
    assert "lacks 'unsaved'" in caplog.text


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        pytest.param(lambda f: f.write_bytes(f.read_bytes()[:-1]), "DataLossError", id="short"),
        pytest.param(
            lambda f: f.write_bytes(b"!" + f.read_bytes()[1:]), "DataLossError", id="flip"
        ),
        pytest.param(Path.unlink, "NotFoundError", id="missing"),
    ],
)
def test_damage_that_one_host_meets_changes_no_variable(thread_job, tmp_path, damage, error):
    job = thread_job(hosts=2)
    job.put("w", GRID, ("x",))
    job.save(tmp_path / "ckpt")
    job.put("w", -GRID, ("x",))
    damage(tmp_path / "ckpt.data-00001-of-00002")
    with pytest.raises(getattr(errors, error)) as caught:
        job.restore(tmp_path / "ckpt")
    assert "ckpt.data-00001-of-00002" in str(caught.value)
    assert "'w'" in str(caught.value)
    np.testing.assert_array_equal(job.get("w"), -GRID)


def test_a_nest_comes_back_in_the_form_of_like(thread_job, tmp_path):
    Moments = namedtuple("Moments", ["mean", "count"])

    def program(worker):
        w = worker.distribute(GRID, ("x",))
        state = {"layers": [w, None], "adam": Moments(GRID, np.int32(3)), "lr": 0.1, "note": "é"}
        saved = worker.save(tmp_path / "ckpt", state)
        columns = SimpleNamespace(shape=(7, 5), dtype="float32", sharding=(None, "x"))
        like = {
            "layers": [columns, None],
            "adam": Moments(0 * GRID, np.int32(0)),
            "lr": 0.0,
            "note": "",
        }
        back = worker.restore(saved, like)
        assert back["layers"][0].layout.sharding == (None, "x")
        np.testing.assert_array_equal(back["layers"][0].numpy(), GRID)
        np.testing.assert_array_equal(back["adam"].mean, GRID)
        return back["layers"][1], back["adam"].count, back["lr"], back["note"]

    assert thread_job(hosts=2).run(program) == [(None, 3, 0.1, "é")] * 2
    with checkpoint.open(tmp_path / "ckpt") as reader:
        assert sorted(reader.keys()) == ["adam/count", "adam/mean", "layers/0", "lr", "note"]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda worker: {"cursor": worker.index}, "'cursor' has different values on hosts 0 and 1"),
        (lambda worker: {f"w{worker.index}": 0}, "'w0' is .* on host 0, but absent on host 1"),
        (lambda worker: {"a/b": 0, "a": {"b": 1}}, "both be stored as 'a/b'"),
        (lambda worker: {"f": print}, "cannot save 'f'"),
    ],
)
def test_a_state_that_would_lose_something_is_refused(thread_job, tmp_path, state, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        thread_job(hosts=2).run(lambda worker: worker.save(tmp_path / "ckpt", state(worker)))
    assert not list(tmp_path.iterdir())


def test_a_program_resumes_from_its_latest_checkpoint(thread_job, tmp_path):
    def program(worker, steps, size=4):
        w = worker.variable("w", np.zeros(size), ("x",))
        done, _ = worker.checkpoints.restore()
        for step in range(done, steps):
            w.assign(w.value.numpy() + 1)
            worker.checkpoints.save(step + 1)
        return done, w.value.numpy().tolist()

    keys = {"checkpoints": {"directory": str(tmp_path / "run")}}
    with thread_job(hosts=2, **keys) as first:
        assert first.run(program, 2) == [(0, [2] * 4)] * 2
    assert thread_job(hosts=3, **keys).run(program, 11) == [(2, [11] * 4)] * 3
    with pytest.raises(errors.InvalidArgumentError, match=r"'w' is float64\[4\] in .*ckpt-11"):
        thread_job(**keys).run(program, 12, size=5)


COPY = "/tmp/ray/session/runtime_resources/working_dir_files/_ray_pkg_1"


@pytest.mark.parametrize(
    ("folder", "path", "expected"),
    [
        ("/code", "runs/a", "/code/runs/a"),
        ("/code", "~/a", "/home/me/a"),
        (COPY, "runs/a", "/home/me/podslice_results/lm/runs/a"),
        (f"{COPY}/configs", "../runs/a", "/home/me/podslice_results/lm/runs/a"),
        (COPY, "../runs/a", "/home/me/podslice_results/lm/runs/a"),
        (COPY, f"{COPY}/a", "/home/me/podslice_results/lm/a"),
        (COPY, "/data/a", "/data/a"),
    ],
)
def test_no_checkpoint_lands_in_rays_copy_of_the_code(folder, path, expected):
    assert Paths(folder, "/home/me", "lm").for_writing(path) == expected


def test_like_tensors_share_their_orders_and_keep_their_values(thread_job, tmp_path, monkeypatch):
    ordered, write_parts = [], save_task.write_parts

    def watched(parts, *rest):
        ordered.extend(group.names for groups in parts.values() for group in groups)
        return write_parts(parts, *rest)

    monkeypatch.setattr(save_task, "write_parts", watched)
    job, arrays = thread_job(hosts=2, devices_per_host=2), {}
    kinds = [("f4", ("x",)), ("i4", ("x",)), ("f4", (None, "x"))]
    for number, (dtype, sharding) in enumerate(kinds * 5):
        arrays[f"t{number}"] = np.arange(16, dtype=dtype).reshape(4, 4) + number
        job.put(f"t{number}", arrays[f"t{number}"], sharding)
    report = job.save(tmp_path / "ckpt")
    assert (len(ordered), report.tensors, report.devices[0].blocks) == (3 * 4, 15, 15)
    with checkpoint.open(report) as reader:
        for name, array in arrays.items():
            np.testing.assert_array_equal(reader.read(name), array, strict=True)
