"""`export`, read back with the safetensors package."""

import json
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint import Json
from cluster.checkpoint.tools import batching, exporting

safetensors = pytest.importorskip("safetensors")
INDEX = "model.safetensors.index.json"


def model(value):
    layers = [{"w": np.arange(100, dtype=np.float32).reshape(10, 10) / 3 + value}] * 3
    return {"h": layers, "ids": np.arange(5) + value}


def flat(value):
    state = model(value)
    return {f"h.{n}.w": each["w"] for n, each in enumerate(state["h"])} | {"ids": state["ids"]}


def export(folder, state, **options):
    checkpoint.export(folder, state, rename=lambda name: name.replace("/", "."), **options)


def load(folder):
    """As transformers chooses the files."""
    files = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        files = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    tensors = {}
    for file in files:
        with safetensors.safe_open(folder / file, "np") as opened:
            assert opened.metadata() == {"format": "pt"}
            tensors |= {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    return tensors


def shards(count):
    return [f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)]


def test_each_export_replaces_the_last_and_leaves_nothing_else(folder):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    single, by_size = ["model.safetensors"], {850: 2, 1: 4, 400: 4}
    for value, size in enumerate([10**9, 850, 1, 400, 850, 10**9, 10**9]):
        export(folder, model(value), max_shard_size=size)
        files = [*shards(by_size[size]), INDEX] if size in by_size else single
        assert sorted(os.listdir(folder)) == ["config.json", *files]
        np.testing.assert_equal(load(folder), flat(value))
        np.testing.assert_equal(checkpoint.restore(folder, flat(0)), flat(value))


def test_the_index_counts_the_stored_bytes_and_only_floats_are_cast(folder):
    export(folder, model(1), dtype="bfloat16", max_shard_size=400)
    first, second = shards(2)
    assert json.loads((folder / INDEX).read_text()) == {
        "metadata": {"total_size": 640},
        "weight_map": {"h.0.w": first, "h.1.w": first, "h.2.w": second, "ids": second},
    }
    loaded = load(folder)
    assert loaded["ids"].dtype == np.int64
    assert loaded["h.2.w"].tobytes() == flat(1)["h.2.w"].astype(ml_dtypes.bfloat16).tobytes()


def test_scalars_and_empty_tensors_are_exported(folder):
    state = {"scale": np.float32(2), "none": np.zeros((0, 3), np.float32), "flag": np.ones(2, bool)}
    export(folder, state, dtype=np.float16)
    np.testing.assert_equal(load(folder), state)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"at": Json(1)}, {}, "cannot export 'at', since safetensors has no string"),
        ({"a.w": 1.0, "a": {"w": 2.0}}, {}, "gives 'a.w' for both"),
        ({}, {}, "nothing to save"),
        (model(2), {"dtype": "int8"}, "float type"),
        (model(2), {"dtype": "float17"}, "float17"),
        (model(2), {"max_shard_size": "5GB"}, "number of bytes"),
        (model(2), {"max_shard_size": float("inf")}, "number of bytes"),
        ({"w": np.float32([1e9])}, {"dtype": "float16"}, "as float16 would be inf"),
    ],
)
def test_a_refused_export_changes_nothing(folder, state, options, message):
    export(folder, model(1))
    with pytest.raises(errors.InvalidArgumentError, match=message):
        export(folder, state, **options)
    assert os.listdir(folder) == ["model.safetensors"]
    np.testing.assert_equal(load(folder), flat(1))


def test_an_export_that_fails_half_way_leaves_the_old_one(folder, monkeypatch):
    export(folder, model(1), max_shard_size=850)
    real = exporting.writer.write

    def write(path, *arguments):
        if path.endswith(shards(2)[1]):
            raise errors.ResourceExhaustedError("the disk is full")
        real(path, *arguments)

    monkeypatch.setattr(exporting.writer, "write", write)
    with pytest.raises(errors.ResourceExhaustedError):
        export(folder, model(2), max_shard_size=850)
    assert sorted(os.listdir(folder)) == [*shards(2), INDEX]
    np.testing.assert_equal(load(folder), flat(1))


def test_a_killed_export_leaves_one_model_or_none(folder, run_python):
    script = """
        import itertools, os, signal, sys
        import numpy as np
        from cluster.checkpoint import export

        def export_in_child(folder, value, size, changes=None):
            def count(event, _):
                if event in ("os.rename", "os.remove") and next(made) == changes:
                    os.kill(os.getpid(), signal.SIGKILL)

            if os.fork() == 0:
                made = itertools.count()
                sys.addaudithook(count)
                export(folder, dict.fromkeys("ab", np.full(1, value)), max_shard_size=size)
                os._exit(0)
            return os.wait()[1]

        for old, new in ((8, 8), (16, 8), (8, 16)):
            assert export_in_child(first := f"{sys.argv[1]}/first-{old}", 1, old) == 0
            for changes in itertools.count():
                os.makedirs(folder := f"{sys.argv[1]}/case-{old}-{new}-{changes}")
                for name in os.listdir(first):
                    os.link(f"{first}/{name}", f"{folder}/{name}")
                if (status := export_in_child(folder, 2, new, changes)) != signal.SIGKILL:
                    break
            assert status == 0
    """
    run_python(script, folder)
    found = set()
    for case in folder.glob("case-*"):
        loads = (case / INDEX).exists() or (case / "model.safetensors").exists()
        found.add(tuple(each.item() for each in load(case).values()) if loads else None)
        export(case, model(3))
        assert os.listdir(case) == ["model.safetensors"]
    assert found == {(1, 1), (2, 2), None}


def test_the_names_of_files_lead_to_the_right_call(folder):
    with pytest.raises(errors.InvalidArgumentError, match=r"write those with export\("):
        checkpoint.save(folder / "model.safetensors", model(1))
    with pytest.raises(errors.InvalidArgumentError, match="export takes a folder"):
        export(folder / "model.safetensors", model(1))


def test_a_tensor_split_by_columns_is_never_whole_in_memory(folder, thread_job, monkeypatch):
    monkeypatch.setattr(batching, "STREAM_BYTES", 1 << 20)
    whole = np.arange(16 << 20, dtype=np.float32).reshape(4096, -1)
    job, peaks, real = thread_job(hosts=2), [], exporting.Export.run

    def run(self):
        tracemalloc.start()
        try:
            real(self)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(exporting.Export, "run", run)
    job.run(lambda worker: worker.export(folder, {"w": worker.distribute(whole, (None, "x"))}))
    [peak] = peaks
    assert peak < whole.nbytes / 4
    np.testing.assert_array_equal(load(folder)["w"], whole)
