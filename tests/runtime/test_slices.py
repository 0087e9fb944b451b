"""What crosses between slices, and meshes in which a host's positions are scattered."""

import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from cluster import errors, ops
from cluster.backends.backend import Backend
from cluster.checkpoint.distributed.save_plan import Kind, Writer, plan_save
from cluster.config import ConfigError, load_config
from cluster.core.routes import plan_stages_by_slice

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("slices", "each"), [(2, 1), (2, 4), (3, 5), (2, 40), (20, 2)])
def test_a_term_reaches_its_host_and_crosses_slices_last(slices, each):
    count = slices * each
    plans = [plan_stages_by_slice(count, host, slices) for host in range(count)]
    for level in zip(*plans, strict=True):
        sent = {(host, peer) for host, stage in enumerate(level) for peer in stage.partners}
        assert sent == {(peer, host) for host, stage in enumerate(level) for peer in stage.sources}
    for at, goal in RNG.integers(count, size=(200, 2)).tolist():
        for level in range(len(plans[0])):
            before, at = at, plans[at][level].towards(goal)
            assert before // each == at // each or before % each == goal % each
        assert at == goal


@pytest.mark.parametrize("on_the_mesh", [False, True])
def test_a_sum_is_made_inside_each_slice_first(thread_job, on_the_mesh):
    job, crossing = thread_job(slice="v4:2x2x4", slices=2), Counter()
    parts, send = RNG.integers(-9, 9, (32, 1 << 15)).astype(np.float32), job._gang.send

    def counting(host, message):
        crossing[host // 4 != message.sender // 4] += len(pickle.dumps(message.payload))
        send(host, message)

    def add(worker):
        if on_the_mesh:
            return ops.sum(worker.distribute(parts, ("x",)), axis=0).numpy()
        return worker.all_reduce(parts[worker.index :: 8].sum(0))

    job._gang.send = counting
    for total in job.run(add):
        np.testing.assert_array_equal(total, parts.sum(0))
    assert 2 <= crossing[True] / parts[0].nbytes < 2.2  # host to host, it would be 8


def test_both_slices_write_a_model_that_each_holds(thread_job, tmp_path):
    job = thread_job(slice="v4:2x2x2", slices=2, mesh={"data": 2, "model": 8})
    job.put("w", np.ones((1024, 1024), np.float32), ("model",))
    written = Counter()
    for device in job.save(tmp_path / "ckpt").devices:
        written[device.host // 2] += device.size
    assert written == {0: 2 << 20, 1: 2 << 20}


def test_slices_take_turns_at_shards_that_cannot_be_cut():
    holders = {((at << 20, at + 1 << 20),): [Writer(at, 0), Writer(at + 4, 0)] for at in range(4)}
    plan = plan_save([Kind("w", 1, (4 << 20,), np.dtype(np.float16), holders)], 8, slices=2)
    assert Counter(writer.rank // 4 for writer in plan) == {0: 2, 1: 2}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"slice": None}, "slices: say what each slice is"),
        ({"hosts": 2}, "remove hosts"),
        (
            {"mesh": {"model": 1, "data": 16}},
            "a multiple of 2; write model: -1, and make the other",
        ),
        ({"mesh": {"model": 1, "data": -1}}, "write model: -1, and give each other axis a size"),
        ({"mesh": {"data": -1, "model": 16}}, "divide the 8 devices of one slice"),
        ({"mesh": {"data": 4, "model": 8}}, "needs 32 devices, but the job has 16"),
        ({"slices": {"min": 1, "max": 2}, "mesh": {"a": 2, "b": -1}}, "must be -1, since their"),
        ({"slices": {"min": 3, "max": 2}}, "2 is less than min"),
        ({"slices": "1-4"}, "a range as in {min: 2, max: 4}"),
        ({"slice": "v4:16x16x16", "slices": 1000}, "the limit is 1,048,576"),
    ],
)
def test_a_job_that_cannot_span_its_slices_is_refused_with_the_fix(keys, message):
    with pytest.raises(ConfigError) as refusal:
        load_config({"slice": "v4:2x2x2", "slices": 2} | keys)
    assert message in str(refusal.value)


def test_a_range_changes_by_whole_slices():
    keys = {"slice": "v4:2x2x2", "slices": {"min": 1, "max": 3}, "mesh": {"a": -1, "b": 4}}
    config = load_config(keys)
    assert config.host_counts == [6, 4, 2]
    two = config.with_hosts(4)
    assert (two.slice_count, two.mesh_axes) == (2, {"a": 4, "b": 4})


@pytest.mark.parametrize("seed", range(20))
def test_nothing_assumes_that_a_hosts_positions_are_contiguous(
    thread_job, monkeypatch, tmp_path, seed
):
    rng = np.random.default_rng(seed)
    positions = tuple(rng.permutation(12).tolist())
    monkeypatch.setattr(
        Backend, "arrange", lambda _, hosts, __: replace(hosts, positions=positions)
    )
    whole, hosts = rng.integers(-9, 9, rng.integers(1, 30, 2)), int(rng.choice([2, 3, 4, 6]))
    shardings = [("a", "b"), ("b", "a"), ("a",), (None, "b"), ()]

    def program(worker):
        for old in shardings:
            x = worker.distribute(whole, old)
            worker.save(tmp_path / "ckpt", {"x": x})
            np.testing.assert_array_equal(ops.sum(x, axis=0).numpy(), whole.sum(0))
            np.testing.assert_array_equal(ops.reshape(x, [-1]).numpy(), whole.ravel())
            for new in shardings:
                y = worker.distribute(x, new)
                np.testing.assert_array_equal((x @ ops.transpose(y)).numpy(), whole @ whole.T)
            restored = worker.restore(
                tmp_path / "ckpt", {"x": worker.distribute(whole * 0, ("b",))}
            )
            np.testing.assert_array_equal(restored["x"].numpy(), whole)

    thread_job(hosts=hosts, devices_per_host=12 // hosts, mesh={"a": 3, "b": 4}).run(program)


@pytest.mark.parametrize("rows", [16, 13, 5])
def test_a_local_part_is_a_hosts_blocks_side_by_side(thread_job, monkeypatch, rows):
    positions = (0, 7, 1, 6, 2, 5, 4, 3)
    monkeypatch.setattr(
        Backend, "arrange", lambda _, hosts, __: replace(hosts, positions=positions)
    )
    whole, step = np.arange(rows), -(-rows // 8)

    def program(worker):
        part = whole[np.isin(whole // step, worker.mesh.local_ids)]
        np.testing.assert_array_equal(worker.distribute_local(part, ("x",)).numpy(), whole)

    thread_job(hosts=4, devices_per_host=2).run(program)
    with pytest.raises(errors.InvalidArgumentError, match="separate rectangles"):
        thread_job(hosts=4, devices_per_host=2, mesh={"x": 4, "y": 2}).run(
            lambda worker: worker.distribute_local(np.ones((2, 2)), ("x", "y"))
        )
