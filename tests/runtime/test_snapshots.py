"""Snapshots among hosts that are threads: the same plans, files and restores as on Ray."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import checkpoint, errors
from cluster.checkpoint import Checkpointer, Json, PerHost
from cluster.checkpoint.directory.manifest import read_manifest
from cluster.checkpoint.distributed import save_task
from cluster.checkpoint.snapshots.copies import check_room, partners
from cluster.checkpoint.snapshots.files import MemoryFiles

WHOLE = np.arange(24 * 4096, dtype=np.float32).reshape(24, 4096)
seeded = settings(max_examples=100, derandomize=True, deadline=None)


@pytest.fixture
def job_of(thread_job, tmp_path):
    def make(hosts=2, **keys):
        return thread_job(hosts=hosts, checkpoints={"directory": str(tmp_path / "run"), **keys})

    return make


def state_at(worker, step, sharding=("x",)):
    return {"w": worker.distribute(WHOLE + step, sharding), "all": WHOLE * step, "note": Json(step)}


def take(worker, *steps, how="snapshot"):
    for step in steps:
        assert getattr(worker.checkpoints, how)(step, state_at(worker, step))
        worker._current.get().snapshotter.wait()
        worker.barrier()


def resume(worker, sharding=("x",)):
    step, state = worker.checkpoints.restore(state_at(worker, 0, sharding))
    np.testing.assert_array_equal(state["w"].numpy(), WHOLE + step)
    np.testing.assert_array_equal(state["all"], WHOLE * step)
    assert state["note"].value == step
    return step


def catalog_of(job):
    return job._gang._snapshots.catalog


def damage(share):
    [*_, chunks] = share.copies[0].data.values()
    chunks[-1][-1] ^= 1


@pytest.mark.parametrize("hosts", [1, 2, 4])
@pytest.mark.parametrize("sharding", [("x",), (None, "x"), ()])
def test_the_newest_is_restored_in_any_layout_and_two_are_held(job_of, tmp_path, hosts, sharding):
    job = job_of(hosts)
    job.run(take, 1, 2, 3)
    assert job.run(resume, sharding) == [3] * hosts
    assert [each.step for each in catalog_of(job).all()] == [2, 3]
    assert not list(tmp_path.glob("run/ckpt*"))
    held = sum(
        index.size for share in catalog_of(job).all()[0].shares for index in share.indexes.values()
    )
    assert 2 * WHOLE.nbytes <= held < 2 * WHOLE.nbytes + 100  # a replicated tensor is held once


def test_the_program_may_change_its_arrays_at_once(job_of):
    def program(worker):
        array = WHOLE.copy()
        for step in (1, 2):
            worker.checkpoints.snapshot(step, {"a": array, "own": PerHost(worker.index)})
            array += 1
        _, state = worker.checkpoints.restore({"a": array, "own": PerHost(None)})
        return np.array_equal(state["a"], WHOLE + 1), state["own"].value

    assert job_of().run(program) == [(True, 0), (True, 1)]


def test_the_later_of_memory_and_storage_wins_and_storage_wins_a_tie(job_of, caplog):
    caplog.set_level("INFO")
    job = job_of()
    job.run(take, 1, how="save")
    job.run(take, 2)
    assert job.run(resume) == [2, 2]
    assert caplog.messages[-1] == "restored the snapshot of step 2"
    for step in (2, 3):
        job.run(take, step, how="save")
        assert job.run(resume) == [step] * 2
        assert caplog.messages[-1].endswith(f"ckpt-{step}")


@pytest.mark.parametrize("how", ["save", "snapshot"])
def test_going_back_outdates_later_snapshots(job_of, how):
    job = job_of()
    job.run(take, 8, 9)
    job.run(take, 3, how=how)
    assert job.run(resume) == [3, 3]


def test_damage_falls_back_to_the_other_copy_the_one_before_and_storage(job_of, caplog):
    job = job_of()
    job.run(take, 3)
    spare = catalog_of(job).all()[0].shares[1].copies[0]
    job.run(take, 1, how="save")
    job.run(take, 2, 3)
    before, newest = catalog_of(job).all()
    damage(newest.shares[1])
    newest.shares[1].copies.append(spare)
    assert job.run(resume) == [3, 3]
    newest.shares[1].copies.pop()
    assert job.run(resume) == [2, 2]
    damage(before.shares[0])
    assert job.run(resume) == [1, 1]
    assert caplog.text.count("DAMAGED SNAPSHOT") == 4
    assert "checksum" in caplog.text


def test_a_snapshot_that_has_lost_both_copies_is_passed_over(job_of, tmp_path, caplog):
    job = job_of()
    job.run(take, 1, 2)
    catalog_of(job).all()[1].shares[1].copies[0].node = "gone"
    [left] = catalog_of(job).candidates(str(tmp_path / "run"), lambda nodes: {"gone"})
    assert left.step == 1
    assert "step 2 is lost: no node with the shards of host 1 is left" in caplog.text


def test_the_one_that_was_restored_stays_while_the_next_is_made(job_of, tmp_path):
    job = job_of()
    job.run(take, 1, 2)
    catalog_of(job).make_way(str(tmp_path / "run"), 2)
    assert [each.step for each in catalog_of(job).all()] == [1]


def test_all_hosts_skip_while_one_is_in_flight_and_a_whole_one_stays(job_of, monkeypatch, caplog):
    job, gate = job_of(3), threading.Event()
    job.run(take, 1, 2)
    snapshots, entered = job._gang._snapshots, threading.Event()

    def slow_add(snapshot, add=snapshots.add):
        entered.set()
        assert gate.wait(60)
        add(snapshot)

    monkeypatch.setattr(snapshots, "add", slow_add)

    def program(worker):
        taken = [worker.checkpoints.snapshot(step, state_at(worker, step)) for step in (3, 4, 5)]
        assert entered.wait(60)
        held = [each.step for each in snapshots.catalog.all()]
        worker.barrier()
        gate.set()
        return taken, held, resume(worker)

    assert job.run(program) == [([True, False, False], [2], 3)] * 3
    assert (
        caplog.text.count("step 5 is not kept: its snapshot was skipped while that of step 3") == 1
    )


def test_it_does_not_queue_behind_a_save(job_of, monkeypatch):
    gate, write = threading.Event(), save_task.write_parts

    def slow_disk(parts, with_nans, files):
        assert isinstance(files, MemoryFiles) or gate.wait(60)
        return write(parts, with_nans, files)

    monkeypatch.setattr(save_task, "write_parts", slow_disk)

    def program(worker):
        saving = worker.checkpoints.save(1, state_at(worker, 1))
        take(worker, 2, 3)
        was_done = saving.done()
        worker.barrier()
        gate.set()
        return was_done, resume(worker)

    assert job_of().run(program) == [(False, 3)] * 2


def test_hosts_that_disagree_are_refused(job_of):
    job = job_of()
    with pytest.raises(errors.InvalidArgumentError, match="'a' has different values on hosts 0"):
        job.run(lambda worker: worker.checkpoints.snapshot(1, {"a": worker.index}))
    with pytest.raises(errors.FailedPreconditionError, match=r"snapshot\(0\)(?s:.*)snapshot\(1\)"):
        job.run(lambda worker: worker.checkpoints.snapshot(worker.index, {"a": 1}))
    assert catalog_of(job).all() == []


def test_the_newest_sound_one_is_saved_at_the_end_for_any_number_of_hosts(job_of, tmp_path):
    with job_of(4, keep=1) as job:
        job.run(take, 1, how="save")
        job.run(take, 2, 3)
        damage(catalog_of(job).all()[1].shares[3])
    assert Checkpointer(tmp_path / "run").steps() == [2]
    assert not [file for file in (tmp_path / "run").iterdir() if "tmp" in file.name]
    assert job_of(3).run(resume) == [2] * 3


def test_a_saved_snapshot_with_nans_does_not_push_out_the_last_sound_step(job_of, tmp_path):
    with job_of(keep=1) as job:
        job.run(lambda worker: worker.checkpoints.save(1, {"a": np.ones(3)}).result() and None)
        job.run(lambda worker: worker.checkpoints.snapshot(2, {"a": np.full(3, np.nan)}))
    assert Checkpointer(tmp_path / "run").steps() == [1, 2]
    assert [list(d.tensors) for d in read_manifest(str(tmp_path / "run")).divergences] == [["a"]]


def test_a_snapshot_that_storage_has_overtaken_is_not_saved(job_of, tmp_path):
    with job_of() as job:
        job.run(take, 1)
        job.run(take, 2, how="save")
    assert Checkpointer(tmp_path / "run").steps() == [2]


def test_it_is_saved_to_an_object_store(thread_job, tmp_path):
    url = f"memory://{tmp_path.name}/run"
    with thread_job(hosts=2, checkpoints={"directory": url}) as job:
        job.run(take, 5)
    np.testing.assert_array_equal(checkpoint.open(url).read("w"), WHOLE + 5)


def test_outside_a_job_it_names_the_cure(tmp_path):
    with pytest.raises(errors.FailedPreconditionError, match=r"needs a podslice job.*`save`"):
        Checkpointer(tmp_path).snapshot(1, {"a": 1})


@seeded
@given(st.lists(st.integers(0, 7), min_size=1, max_size=24), st.integers(1, 4))
def test_a_partner_is_on_another_node(places, slice_count):
    nodes = list(map(str, places))
    found = partners(nodes, {str(n): str(n % slice_count) for n in range(8)})
    assert (found is None) == (len(set(nodes)) == 1)
    assert all(nodes[partner] != nodes[host] for host, partner in enumerate(found or ()))


@pytest.mark.parametrize("slices", [2, 3, 4])
def test_equal_slices_keep_each_others_copies_evenly(slices):
    nodes = [str(node) for node in range(4 * slices)]
    found = partners(nodes, {node: str(int(node) % slices) for node in nodes})
    assert sorted(found) == list(range(4 * slices))
    assert all(host % slices != partner % slices for host, partner in enumerate(found))


def test_the_room_that_is_needed_is_five_shares():
    check_room([80, 80], "ab", "ba", {"a": 500, "b": 500})
    with pytest.raises(errors.ResourceExhaustedError, match=r"node b.*--object-store-memory 501"):
        check_room([80, 80], "ab", "ba", {"a": 500, "b": 499})


@seeded
@given(st.lists(st.sampled_from([0, 1, 100, 70_000]), max_size=8), st.randoms())
def test_memory_files_give_back_any_range(sizes, chance):
    files, writes, content = MemoryFiles(), [], b""
    for size in sizes:
        buffer = np.random.default_rng(len(content)).bytes(size)
        writes.append((len(content), [buffer[: size // 3], buffer[size // 3 :], buffer]))
        content += 2 * buffer
    sink = files.create("file")
    for offset, buffers in chance.sample(writes, len(writes)):
        sink.write_at(offset, buffers)
    start, stop = sorted(chance.randint(0, len(content)) for _ in range(2))
    files.open("file").read_into(start, read := memoryview(bytearray(stop - start)))
    assert read == content[start:stop]
    with pytest.raises(errors.DataLossError):
        files.open("file").read_into(len(content), memoryview(bytearray(1)))
