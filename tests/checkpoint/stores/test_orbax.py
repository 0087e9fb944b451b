"""What real Orbax wrote, copied to an object store."""

import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from cluster import checkpoint, errors

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).parents[1] / "from_orbax/programs.py"
NAMES = ["v1_path", "files-zarr2-zstd", "large", "many_leaves", "many_files", "steps"]
ODD = "run %41 #1?è日+"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if not (find_spec("orbax") and find_spec("tensorstore")):
        pytest.skip("Orbax is not installed")
    folder = tmp_path_factory.mktemp("orbax")
    subprocess.run([sys.executable, PROGRAMS, "write", folder, *NAMES], check=True, timeout=300)
    return folder


def upload(store, folder, without=()):
    for file in filter(Path.is_file, folder.rglob("*")):
        if (name := str(file.relative_to(folder))) not in without:
            store.put(f"{ODD}/{name}", file.read_bytes())
    return f"{store.url}/{ODD}"


def everything(path):
    reader = checkpoint.open(path)
    return {name: reader.read(name) for name in reader.keys()}  # noqa: SIM118


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_restore_from_a_store_gives_what_was_saved(written, store, assert_same, name):
    saved = everything(written / "podslice" / name)
    for each, restored in checkpoint.restore(upload(store, written / name), saved).items():
        assert_same(restored, saved[each])


def test_a_job_resumes_a_run_and_leaves_its_objects(written, store, thread_job):
    url = upload(store, written / "steps")
    before = {name: store.get(name) for name in store.names()}

    def program(worker):
        step, state = worker.checkpoints.restore({"w": None, "step": 0})
        worker.checkpoints.save(step + 1, state | {"step": step + 1}).result()
        return step, state["step"]

    job = thread_job(hosts=2, checkpoints={"directory": url, "keep": 1})
    assert [job.run(program)[1] for _ in range(3)] == [(100, 100), (101, 101), (102, 102)]
    assert checkpoint.Checkpointer(url).steps() == [9, 10, 100, 103]
    assert {name: store.get(name) for name in before} == before


def test_on_gcs_a_step_is_finished_only_with_its_commit_file(written, gcs, caplog):
    url = upload(gcs, written / "steps", without=["100/commit_success.txt"])
    assert checkpoint.Checkpointer(url).restore({"w": None, "step": 0})[0] == 10
    assert checkpoint.open(url).read("step") == 10
    assert f"passing over {url}/100" in caplog.text
    for path in ("100", "100/default"):
        with pytest.raises(errors.FailedPreconditionError, match="add an empty commit_success"):
            checkpoint.open(f"{url}/{path}")
    gcs.put(f"{ODD}/100/commit_success.txt", b"")
    assert checkpoint.open(url).read("step") == 100


def test_a_later_save_at_the_same_url_is_not_mixed_in(written, store):
    reader = checkpoint.open(upload(store, written / "files-zarr2-zstd"))
    store.put(f"{ODD}/_METADATA", (written / "many_files/_METADATA").read_bytes())
    with pytest.raises(errors.FailedPreconditionError, match="changed after it was opened"):
        reader.read("params/w")


def test_a_database_of_many_leaves_takes_few_requests(written, store, proxy):
    saved, url = (
        everything(written / "podslice/many_leaves"),
        upload(store, written / "many_leaves"),
    )
    np.testing.assert_equal(checkpoint.restore(url, saved), saved)
    data_files = list((written / "many_leaves").glob("**/d/*"))
    assert len(proxy.requests) <= 25 + 2 * len(data_files) < len(saved)


@pytest.mark.parametrize("file", ["/.zarray", "/0.0"])
def test_a_file_for_each_leaf_is_not_asked_for_in_turn(written, store, proxy, file):
    saved, url = everything(written / "podslice/many_files"), upload(store, written / "many_files")
    together, asked = threading.Barrier(8), []

    def hold_the_first(request):
        if request.key.endswith(file) and len(asked) < together.parties:
            asked.append(request)
            together.wait(20)

    proxy.fault = hold_the_first
    np.testing.assert_equal(checkpoint.restore(url, saved), saved)
    assert (len(asked), together.broken) == (together.parties, False)
