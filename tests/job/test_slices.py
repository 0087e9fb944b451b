"""Jobs on several virtual slices, and on meshes that are in the order of real slices' wiring."""

import json
import os
import signal

import numpy as np
import pytest
import ray

from cluster import errors, ops

pytestmark = pytest.mark.slow

ROWS = np.random.default_rng(0).standard_normal((64, 16), np.float32)
# JAX's own tables, for CPU devices that stand where a slice's chips do.
WIRED = """
import types
from jax._src import mesh_utils
from cluster.core.topology import parse_slice

topology = parse_slice("{slice}")
coordinates = topology.device_coordinates.reshape(-1, 4).tolist()

def arrange(shape, devices, **_):
    chips = [
        types.SimpleNamespace(coords=place[:3], core_on_chip=0, cpu=device)
        for device, place in zip(devices, coordinates)
    ]
    grid = mesh_utils.device_kind_handler_dict["{kind}"](shape, chips)
    return mesh_utils.np.array([chip.cpu for chip in grid.flat]).reshape(shape)

mesh_utils.device_kind_handler_dict["cpu"] = arrange
"""


def train(worker):
    import jax

    by_row = jax.NamedSharding(worker.jax_mesh, jax.P("data"))
    by_column = jax.NamedSharding(worker.jax_mesh, jax.P(None, "model"))
    x = jax.make_array_from_callback(ROWS.shape, by_row, ROWS.__getitem__)
    w = jax.make_array_from_callback((16, 16), by_column, ROWS[:16].__getitem__)

    @jax.jit
    def step(w, x):
        loss, grad = jax.value_and_grad(lambda w: (jax.numpy.tanh(x @ w) ** 2).mean())(w)
        return w - 5 * grad, loss

    losses = []
    for _ in range(5):
        w, loss = step(w, x)
        losses.append(float(loss))
    spans = [{device.process_index for device in row} for row in worker.jax_mesh.devices]
    return losses, spans, (worker.slice_index, worker.slice_count)


def test_two_slices_give_the_losses_of_one(podslice_job):
    keys = {"backend": "jax", "slice": "v4:2x2x1", "mesh": {"data": -1, "model": 2}}
    with podslice_job(keys) as job:
        [(alone, _, place)] = job.run(train)
    first, second = podslice_job(keys | {"slices": 2}).run(train)
    assert alone[-1] < alone[0]
    np.testing.assert_allclose(first[0], alone, rtol=1e-5)
    assert first[1] == [{0}, {0}, {1}, {1}]  # only the first axis crosses the slices
    assert [place, first[2], second[2]] == [(0, 1), (0, 2), (1, 2)]


def use_the_mesh(worker, prefix):
    import jax

    own = jax.make_mesh((worker.mesh.size,), ("x",))
    assert own.devices.tolist() == worker.jax_mesh.devices.tolist()
    w = worker.variables["w"].value
    np.testing.assert_allclose(ops.sum(w, axis=0).numpy(), ROWS.sum(0), atol=1e-4)
    np.testing.assert_array_equal(worker.distribute(w, (None, "x")).numpy(), ROWS)

    blocks = np.split(ROWS, worker.mesh.size)
    part = np.concatenate([blocks[at] for at in sorted(worker.mesh.local_ids)])
    np.testing.assert_array_equal(worker.distribute_local(part, ("x",)).numpy(), ROWS)

    worker.save(prefix)
    by_column = jax.NamedSharding(own, jax.P(None, "x"))
    like = {"w": jax.ShapeDtypeStruct(ROWS.shape, ROWS.dtype, sharding=by_column)}
    for shard in worker.restore(prefix, like)["w"].addressable_shards:
        np.testing.assert_array_equal(shard.data, ROWS[shard.index])
    return worker.mesh.local_ids


@pytest.mark.parametrize(
    ("slice", "kind", "first_hosts_positions"),
    [("v5e:4x4", "TPU v5 lite", (0, 1, 15, 6)), ("v5p:2x2x2", "TPU v5p", (0, 1, 3, 2))],
)
def test_a_mesh_in_the_order_of_the_wiring(
    podslice_job, tmp_path, slice, kind, first_hosts_positions
):
    (tmp_path / "sitecustomize.py").write_text(WIRED.format(slice=slice, kind=kind))
    job = podslice_job(
        backend="jax",
        slice=slice,
        env={"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])},
    )
    job.put("w", ROWS, ("x",))
    assert job.run(use_the_mesh, str(tmp_path / "ckpt"))[0] == first_hosts_positions
    np.testing.assert_array_equal(job.get("w"), ROWS)


def groups():
    table = ray.util.placement_group_table()
    return {id for id, each in table.items() if each["state"] == "CREATED"}


def test_virtual_slices_keep_their_reservations_and_show_in_status(
    podslice_job, podslice, podslice_ray
):
    before = groups()
    job = podslice_job(name="two", slice="v4:2x2x1", slices=2, restarts=1)
    held = groups() - before
    os.kill(job.run(lambda _: os.getpid())[1], signal.SIGKILL)
    assert job.run(lambda worker: worker.slice_index) == [0, 1]
    assert (len(held), groups() - before) == (2, held)
    assert "slice 1, host 1: process" in podslice("status").stdout
    [shown] = (
        each for each in json.loads(podslice("status", "--json").stdout) if each["name"] == "two"
    )
    assert [host["slice"] for host in shown["hosts"]] == [0, 1]


def test_no_slice_is_held_while_others_are_missing(podslice_job, podslice_ray):
    before, cpus = groups(), ray.cluster_resources()["CPU"]
    with pytest.raises(errors.DeadlineExceededError, match=r"1 of 2 slices is missing.*room for 1"):
        podslice_job(slice="v4:2x2x1", slices=2, resources={"CPU": cpus}, init_timeout=1)
    assert groups() == before
