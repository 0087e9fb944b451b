"""A `Checkpointer` in one process: steps, retention, damage, and others on its directory."""

import json
import os
import threading
import time
import weakref

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint import Checkpointer, Json
from cluster.checkpoint.distributed import save_task
from cluster.checkpoint.pieces.arena import Arena

LOSSES = {1: 0.9, 2: 0.2, 3: 0.5, 4: 0.3, 5: float("nan"), 6: 0.8, 7: 0.7}


def state_of(step):
    return {"w": np.full((4, 3), step, np.float32), "step": step}


def save(checkpoints, *steps):
    for step in steps:
        checkpoints.save(step, state_of(step))


def restored(checkpoints, **options):
    step, state = checkpoints.restore(state_of(0), **options)
    assert state["step"] == step
    assert (state["w"] == step).all()
    return step


@pytest.fixture
def gate(monkeypatch):
    """Saves write nothing until it is set."""
    opened, real = threading.Event(), save_task.write_parts

    def write_parts(*arguments):
        assert opened.wait(20)
        return real(*arguments)

    monkeypatch.setattr(save_task, "write_parts", write_parts)
    return opened


def test_a_new_directory_gives_like_itself_and_is_not_made(folder):
    like = state_of(0)
    with Checkpointer(folder) as checkpoints:
        step, state = checkpoints.restore(like)
        assert step == 0
        assert state is like
        assert checkpoints.steps() == list(checkpoints.watch(timeout=0)) == []
        with pytest.raises(errors.NotFoundError, match="has no step 0; it has none"):
            checkpoints.restore(like, step=0)
    assert not folder.exists()


def test_steps_rise_and_the_latest_is_the_one_saved_last(folder):
    with Checkpointer(folder) as checkpoints:
        save(checkpoints, 0, 100, np.int64(20), 3)
        assert checkpoints.steps() == [0, 3, 20, 100]
        assert restored(checkpoints) == 3
        assert [restored(checkpoints, step=step) for step in (0, np.int32(100))] == [0, 100]
        with pytest.raises(errors.NotFoundError, match=r"no step 4; .* 0, 3, 20, 100"):
            restored(checkpoints, step=4)


def test_one_step_is_not_taken_for_a_new_directory(folder):
    with Checkpointer(folder) as checkpoints:
        save(checkpoints, 10)
    with pytest.raises(errors.FailedPreconditionError, match="restore with step=10"):
        restored(Checkpointer(folder / "ckpt-10"))


def test_a_save_goes_on_in_the_background_from_a_copy(folder, gate):
    state = {"large": np.ones(100_000), "cursor": Json({"files": ["a"]})}
    with Checkpointer(folder) as checkpoints:
        handle = checkpoints.save(1, state)
        state["large"][:] = 2
        state["cursor"].value["files"].append("b")
        assert not handle.done()
        gate.set()
    assert handle.done()
    back = checkpoint.restore(handle.result(), state)
    assert (back["large"] == 1).all()
    assert back["cursor"].value == {"files": ["a"]}


@pytest.mark.parametrize(
    ("keys", "kept", "best"),
    [
        pytest.param({"keep": 1, "keep_best": {"count": 2}}, [2, 4, 7], 2, id="lowest"),
        pytest.param({"keep": 2, "keep_best": {"mode": "max"}}, [1, 6, 7], 1, id="highest"),
        pytest.param({"keep": 1, "keep_every": 3, "keep_best": {}}, [2, 3, 6, 7], 2, id="every"),
        pytest.param({"keep_best": {}}, list(LOSSES), 2, id="all-without-keep"),
    ],
)
def test_the_best_are_kept_across_restarts(folder, keys, kept, best):
    keys = keys | {"keep_best": {"metric": "loss", **keys["keep_best"]}}
    for step, loss in LOSSES.items():
        with Checkpointer(folder, **keys) as checkpoints:
            checkpoints.save(step, state_of(step), metrics={"loss": np.float32(loss), "other": 1})
    reader = Checkpointer(folder)  # which names no metric
    assert reader.steps() == kept
    assert restored(reader, step="best") == best
    assert restored(reader) == 7
    assert sum(name.endswith(".index") for name in os.listdir(folder)) == len(kept)
    json.loads((folder / "podslice.json").read_text(), parse_constant=pytest.fail)


def test_a_launch_file_keeps_the_best_and_a_lone_process_reads_them(folder, thread_job):
    def program(worker):
        for step, loss in LOSSES.items():
            worker.checkpoints.save(step, state_of(step), metrics={"loss": loss})
        return worker.checkpoints.steps(), restored(worker.checkpoints, step="best")

    keys = {"directory": str(folder), "keep": 1, "keep_best": {"metric": "loss", "count": 2}}
    assert thread_job(hosts=2, checkpoints=keys).run(program) == [([2, 4, 7], 2)] * 2
    assert restored(Checkpointer(folder), step="best") == 2


def test_best_needs_a_ranking_and_a_number(folder):
    with Checkpointer(folder) as checkpoints:
        checkpoints.save(1, state_of(1), metrics={"loss": 1})
        with pytest.raises(errors.FailedPreconditionError, match="give keep_best a metric"):
            restored(checkpoints, step="best")
    assert restored(Checkpointer(folder, keep_best={"metric": "loss"}), step="best") == 1
    with pytest.raises(errors.NotFoundError, match="has a number for 'score'"):
        restored(Checkpointer(folder, keep_best={"metric": "score"}), step="best")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.save(-1, state_of(1)), "whole number, not -1"),
        (lambda c: c.save(1.5, state_of(1)), "whole number, not 1.5"),
        (lambda c: c.save(1), "nothing to save"),
        (lambda c: c.save(1, state_of(1), metrics={"los": 1}), r"'loss', .* only \['los'\]"),
        (lambda c: c.save(1, state_of(1), metrics={"loss": np.ones(2)}), "single numbers"),
        (lambda c: c.save(1, state_of(1), metrics=0.0), "single numbers"),
        (lambda c: c.restore(state_of(1), step="latest"), 'or "best", not .latest.'),
        (lambda c: c.restore(state_of(1), missing="skip"), '"error" or "keep"'),
        (lambda c: c.watch(timeout="5m"), "number of seconds"),
        (lambda c: Checkpointer(c.directory, keep=0), "keep is a whole number from 1"),
        (lambda c: Checkpointer(c.directory, keep_best="loss"), "write it as {'metric'"),
        (lambda c: Checkpointer(c.directory, group="mpi"), '"jax", "torch", "alone" or'),
        (lambda c: Checkpointer(c.directory, timeout=0), "positive number of seconds"),
    ],
)
def test_a_wrong_call_is_refused_at_once(folder, call, message):
    with Checkpointer(folder, keep_best={"metric": "loss"}) as checkpoints:
        with pytest.raises(errors.InvalidArgumentError, match=message):
            call(checkpoints)
        assert not folder.exists()
        save(checkpoints, 1)
        assert restored(checkpoints) == 1


def test_a_runtime_that_is_named_must_be_up(folder):
    with pytest.raises(errors.FailedPreconditionError, match=r"jax.distributed.initialize\(\)"):
        Checkpointer(folder, group="jax")


def test_close_raises_a_failure_once_but_never_hides_the_programs(tmp_path, caplog):
    (tmp_path / "file").touch()
    checkpoints = Checkpointer(tmp_path / "file" / "run")
    save(checkpoints, 1)
    with pytest.raises(errors.Error, match="file"):
        checkpoints.close()
    checkpoints.close()

    def program():
        with checkpoints:
            save(checkpoints, 2)
            raise KeyError

    with pytest.raises(KeyError):
        program()
    assert "the last save was not completed" in caplog.text


def flip(file):
    content = file.read_bytes()
    file.write_bytes(content[:9] + bytes([content[9] ^ 1]) + content[10:])


def truncate(file):
    os.truncate(file, file.stat().st_size - 1)


@pytest.mark.parametrize("damage", [flip, truncate, os.remove])
@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_damage_falls_back_loudly_but_never_from_a_named_step(folder, caplog, damage, suffix):
    with Checkpointer(folder) as checkpoints:
        save(checkpoints, 1, 2)
    damage(folder / f"ckpt-2.{suffix}")
    with Checkpointer(folder, keep=2) as checkpoints:
        with pytest.raises((errors.DataLossError, errors.NotFoundError), match=r"ckpt-2|step 2"):
            restored(checkpoints, step=2)
        assert restored(checkpoints) == 1
        assert f"DAMAGED CHECKPOINT {folder}/ckpt-2" in caplog.text
        assert "the work after step 1 is lost" in caplog.text
        save(checkpoints, 3)
        assert restored(checkpoints, step=1) == 1  # the damaged one does not count towards `keep`
        for step in (1, 3):
            damage(folder / f"ckpt-{step}.{suffix}")
        with pytest.raises(errors.DataLossError):
            restored(checkpoints)


def test_a_damaged_best_is_an_error(folder):
    with Checkpointer(folder, keep_best={"metric": "loss"}) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state_of(step), metrics={"loss": step}).result()
        flip(folder / "ckpt-1.data-00000-of-00001")
        with pytest.raises(errors.DataLossError, match="ckpt-1"):
            restored(checkpoints, step="best")


def test_watch_gives_each_step_once_beside_a_live_writer(folder):
    seen = []
    with Checkpointer(folder, keep=2) as writer:
        save(writer, 1, 2)
        reader = Checkpointer(folder)
        for step in reader.watch(timeout=30):
            seen.append(restored(reader, step=step))
            if step == 5:
                break
            if step > 1:
                threading.Timer(0.1, save, (writer, step + 1)).start()
        assert seen == [1, 2, 3, 4, 5]
        began = time.monotonic()
        assert list(reader.watch(timeout=0.2)) == [4, 5]
        assert time.monotonic() - began >= 0.2


def test_a_reader_always_finds_a_whole_step_beside_a_writer_that_keeps_one(folder):
    with Checkpointer(folder, keep=1) as writer:
        save(writer, 1)
        reader, seen = Checkpointer(folder), []
        thread = threading.Thread(target=save, args=(writer, *range(2, 40)))
        thread.start()
        while thread.is_alive():
            seen.append(restored(reader))
            assert reader.steps()
    assert seen == sorted(seen)
    assert min(seen) >= 1
    assert restored(reader) == 39


def test_a_later_checkpointer_takes_over_from_one_that_was_never_closed(folder, gate):
    first = Checkpointer(folder)
    save(first, 1)
    threading.Timer(0.2, gate.set).start()
    with Checkpointer(f"{folder}/") as second:
        assert restored(second) == 1
        save(second, 2)
        assert second.steps() == first.steps() == [1, 2]
        with pytest.raises(errors.FailedPreconditionError, match="another Checkpointer"):
            first.save(3, state_of(3)).result()
        save(second, 4)
    with pytest.raises(errors.FailedPreconditionError, match="would set its work back"):
        first.save(3, state_of(3)).result()
    assert restored(second) == restored(first) == 4
    assert not (folder / "podslice.lease").exists()  # reading after `close` takes none


def test_one_that_is_dropped_gives_up_the_lease_and_tells_of_a_failure(folder, caplog):
    Checkpointer(folder).save(1, state_of(1)).result()
    save(Checkpointer(folder / "checkpoint" / "in a file"), 1)
    deadline = time.monotonic() + 20
    while (folder / "podslice.lease").exists() or "was not completed" not in caplog.text:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_jobs_directory_can_be_read_but_not_saved_to(folder, thread_job):
    job = thread_job(checkpoints={"directory": str(folder)}, args={"rate": 1}, program="a.b:main")
    job.run(lambda worker: save(worker.checkpoints, 1))
    job.close()
    with Checkpointer(folder) as checkpoints:
        assert restored(checkpoints) == 1
        with pytest.raises(errors.FailedPreconditionError, match=r"was written by a.b:main"):
            checkpoints.save(2, state_of(2)).result()
    with Checkpointer(folder, may_change=["program", "rate"]) as checkpoints:
        save(checkpoints, 2)
        assert checkpoints.steps() == [1, 2]


def test_jax_arrays_that_were_dropped_are_freed_before_a_restore_makes_others(folder, monkeypatch):
    def empty(*arguments, real=Arena.empty):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref((array := real(*arguments)).base))
        return array

    jnp = pytest.importorskip("jax.numpy")
    state, made, alive = {"w": jnp.zeros(1 << 16)}, [], []
    checkpoint.save(folder / "ckpt", state)
    monkeypatch.setattr(Arena, "empty", empty)
    for _ in range(5):
        checkpoint.restore(folder / "ckpt", state)["w"].block_until_ready()
    assert alive == [0] * 5
