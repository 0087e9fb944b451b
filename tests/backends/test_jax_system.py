"""Bring-up's checks. The devices here are stand-ins with the attributes that libtpu's have."""

import sys
from types import SimpleNamespace

import pytest
from jax.experimental import mesh_utils

from cluster import Topology, errors, start
from cluster.backends.jax_system import Hardware, checked, places_of
from cluster.backends.jax_wiring import device_grid
from cluster.backends.virtual import VirtualChips
from cluster.core.topology import parse_slice
from cluster.runtime.system import System


def devices_of(name, kind):
    topology = parse_slice(name)
    return [
        SimpleNamespace(id=id, process_index=host, device_kind=kind, coords=xyz, core_on_chip=core)
        for host, ids in enumerate(topology.device_ids().tolist())
        for id, (*xyz, core) in zip(ids, topology.device_coordinates[host].tolist(), strict=True)
    ]


V4 = devices_of("v4:2x2x2", "TPU v4")


@pytest.mark.parametrize(
    ("devices", "wanted", "message"),
    [
        (V4, Hardware("tpu", 2, 4, "v5p:2x2x2"), "v5p:2x2x2.*TPU v4"),
        (V4, Hardware("tpu", 2, 4, "v4:4x2x1"), "v4:4x2x1.*finds 2x2x2"),
        (V4, Hardware("tpu", 4, 4), "4 hosts.*on 2"),
        (V4, Hardware("tpu", 2, 2), "has 4 TPU v4 devices.*gives 2"),
        (V4, Hardware("tpu", 2, 1, is_counted=False), "no number.*devices_per_host: 4.*`slice`"),
        (V4[:-1], Hardware("tpu", 2, 4), "host 1 has 3"),
        (V4[:4] + devices_of("v5p:2x2x2", "TPU v5")[4:], Hardware("tpu", 2, 4), "TPU v4, TPU v5"),
    ],
)
def test_other_hardware_than_the_file_says_is_refused(devices, wanted, message):
    with pytest.raises(errors.FailedPreconditionError, match=message):
        checked(devices, wanted)


@pytest.mark.parametrize(("name", "kind"), [("v3:4x4", "TPU v3"), ("v5e:4x4", "TPU v5 lite")])
def test_the_topology_is_the_devices_own_not_the_plan(name, kind):
    real = parse_slice(name)
    count, each = real.num_tasks, real.devices_per_task
    devices = devices_of(name, kind)
    for device in devices:  # JAX need not number the hosts as the plan does
        device.process_index = count - 1 - device.process_index
    places = places_of(checked(devices, Hardware("tpu", count, each, name)))
    hosts = [VirtualChips(i, places[i * each : (i + 1) * each]) for i in range(count)]

    def call(method, arguments, timeout):
        return {i: getattr(hosts[i], method)(*values) for i, values in arguments.items()}

    planned = Topology.for_hosts(count, each).to_bytes()
    found = System(SimpleNamespace(count=count, call=call), planned, 5).initialize()
    assert Topology.from_bytes(found) == Topology(real.mesh_shape, real.device_coordinates[::-1])


@pytest.mark.parametrize("members", [{}, {"coords": [0]}, {"coords": [0, 0, 0]}])
def test_devices_without_distinct_coordinates_have_no_places(members):
    assert places_of([SimpleNamespace(**members)] * 2) is None


def test_missing_jax_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(errors.FailedPreconditionError, match=r"podslice\[jax\]"):
        start({"backend": "jax"}, in_process=True)


def test_several_hosts_cannot_share_a_process():
    with pytest.raises(errors.InvalidArgumentError, match="leave in_process out"):
        start({"backend": "jax", "hosts": 2}, in_process=True)


def test_numpy_has_no_jax_mesh(thread_job):
    with pytest.raises(errors.FailedPreconditionError, match="backend: jax"):
        thread_job().run(lambda worker: worker.jax_mesh)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"platform": "gpu", "devices_per_host": 1}, "platform: gpu.*no GPU"),
        ({"devices_per_host": 99}, "JAX_NUM_CPU_DEVICES=99"),
    ],
)
def test_missing_devices_are_an_error_not_a_fall_back(thread_job, keys, message):
    thread_job(backend="jax")  # JAX is now up, on the CPU alone
    with pytest.raises(errors.FailedPreconditionError, match=message):
        thread_job(backend="jax", **keys)


class Chip(SimpleNamespace):
    __hash__ = object.__hash__


def slices_of(name, kind, count):
    one = devices_of(name, kind)
    hosts = one[-1].process_index + 1
    return [
        Chip(
            **vars(d) | {"id": d.id + 100_000 * at, "process_index": d.process_index + hosts * at},
            slice_index=at,
            platform="tpu",
        )
        for at in range(count)
        for d in one
    ]


@pytest.mark.parametrize(
    ("name", "kind", "shape"),
    [
        ("v5e:4x4", "TPU v5 lite", (16,)),
        ("v5e:4x4", "TPU v5 lite", (2, 8)),
        ("v5p:2x2x2", "TPU v5p", (4, 2)),
        ("v4:2x4x4", "TPU v4", (1, 8, 4)),
    ],
)
def test_the_mesh_is_the_one_that_jax_builds_for_one_slice_and_for_two(name, kind, shape):
    devices = slices_of(name, kind, 2)
    by_id, each = sorted(devices, key=lambda device: device.id), len(devices) // 2
    options = {"allow_split_physical_axes": kind == "TPU v5 lite"}  # as in jax.make_mesh
    one = mesh_utils.create_device_mesh(shape, by_id[:each], **options)
    assert device_grid(devices[:each], shape, 1).tolist() == one.tolist()
    between = (2, *[1] * (len(shape) - 1))
    two = mesh_utils.create_hybrid_device_mesh(shape, between, by_id, **options)
    assert device_grid(devices, two.shape, 2).tolist() == two.tolist()


def test_several_slices_are_checked_one_by_one_and_stacked():
    devices, wanted = slices_of("v4:2x2x2", "TPU v4", 2), Hardware("tpu", 4, 4, "v4:2x2x2", True, 2)
    planned = parse_slice("v4:2x2x2").stacked(2).device_coordinates.reshape(-1, 4)
    assert places_of(checked(devices, wanted), 2) == list(map(tuple, planned.tolist()))
    with pytest.raises(errors.FailedPreconditionError, match=r"2 slices.*in 1.*MEGASCALE"):
        checked(devices[:8], wanted)
