import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.core.errors import InvalidArgumentError
from cluster.core.generations import GENERATIONS
from cluster.core.protos.topology_pb2 import TopologyProto
from cluster.core.topology import Topology, describe, parse_slice

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@pytest.mark.parametrize(
    ("text", "mesh_shape", "hosts", "devices"),
    [
        ("v2:4x4", (4, 4, 1, 2), 4, 8),
        ("v3:2x2", (2, 2, 1, 2), 1, 8),
        ("v4:2x2x3", (2, 2, 3, 1), 3, 4),
        ("v5p:4x4x4", (4, 4, 4, 1), 16, 4),
        ("v5e:1x1", (1, 1, 1, 1), 1, 1),
        ("v5litepod:2x4", (2, 4, 1, 1), 1, 8),
        ("v6e:4x4", (4, 4, 1, 1), 4, 4),
        ("tpu7x:2x2x2", (2, 2, 2, 2), 2, 8),
        (" V4: 2 \N{MULTIPLICATION SIGN} 2X2", (2, 2, 2, 1), 2, 4),
    ],
)
def test_slice_sizes(text, mesh_shape, hosts, devices):
    topology = parse_slice(text)
    assert topology.mesh_shape == mesh_shape
    assert (topology.num_tasks, topology.devices_per_task) == (hosts, devices)


def test_device_ids_run_over_the_whole_mesh():
    assert parse_slice("v5e:4x4").device_ids().tolist() == [
        [0, 1, 4, 5],
        [2, 3, 6, 7],
        [8, 9, 12, 13],
        [10, 11, 14, 15],
    ]
    assert parse_slice("v3:4x2").device_ids()[1].tolist() == [4, 5, 6, 7, 12, 13, 14, 15]
    assert Topology.for_hosts(2, 3).device_ids().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert Topology.for_hosts(9000, 1).device_ids().ravel().tolist() == list(range(9000))


@quick
@given(st.sampled_from(GENERATIONS), st.integers(2, 4), st.integers(1, 4), st.integers(1, 3))
def test_hosts_own_blocks_in_order(generation, across, down, planes):
    planes = planes if generation.rank == 3 else 1
    shape = "x".join(map(str, (2 * across, 2 * down, planes)[: generation.rank]))
    topology = Topology.for_slice(generation.name, shape)
    cores = range(generation.devices_per_chip)
    assert topology.device_coordinates.tolist() == [
        [[2 * i + x, 2 * j + y, z, core] for y in (0, 1) for x in (0, 1) for core in cores]
        for z in range(planes)
        for j in range(down)
        for i in range(across)
    ]
    assert Topology.from_bytes(topology.to_bytes()) == topology
    ids = topology.device_ids()[::-1]
    reversed_hosts = Topology.from_device_ids(topology.mesh_shape, ids)
    assert reversed_hosts != topology
    assert np.array_equal(reversed_hosts.device_coordinates, topology.device_coordinates[::-1])


def test_wire_format():
    assert Topology.for_hosts(1, 2).to_bytes() == bytes.fromhex(
        "0a04 02010101  1001  1802  2208 00000000 01000000"
    )


def test_is_a_value():
    source = np.zeros((1, 1, 4), np.int32)
    topology = Topology((2, 1, 1, 1), source)
    source[0, 0, 0] = 1
    copy = pickle.loads(pickle.dumps(topology))
    assert {topology, copy} == {Topology((2, 1, 1, 1), [[[0, 0, 0, 0]]])}
    with pytest.raises(ValueError, match="read-only"):
        copy.device_coordinates[0, 0, 0] = 1
    with pytest.raises(AttributeError):
        copy.mesh_shape = (1, 1, 1, 1)


def test_describe():
    assert describe(parse_slice("v4:2x2x2")) == "2 hosts of 4 devices, 2x2x2 chips"
    assert describe(parse_slice("v3:2x2")) == "1 host of 8 devices, 2x2x1 chips of 2 devices"


def proto(tasks, devices, coordinates):
    return TopologyProto(
        mesh_shape=[2, 1, 1, 1],
        num_tasks=tasks,
        num_tpu_devices_per_task=devices,
        device_coordinates=coordinates,
    ).SerializeToString()


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (parse_slice, ["v4-16"], "pod type"),
        (parse_slice, ["v8:2x2"], "use one of v2"),
        (parse_slice, ["v4:2x2"], "as in v4:2x2x4"),
        (parse_slice, ["v4:3x2x5"], "as in v4:4x2x5"),
        (parse_slice, ["v3:1x1"], "must be even"),
        (parse_slice, ["v4:99998x99998x99998"], "limit is 1,048,576"),
        (Topology.for_hosts, [0, 4], "at least one host"),
        (Topology, [(2, 2, 1), [[[0, 0, 0]]]], "four positive"),
        (Topology, [(2, 1, 1, 1), [[[0.5, 0, 0, 0]]]], "integers"),
        (Topology, [(2, 1, 1, 1), [[[2**32, 0, 0, 0]]]], "outside the mesh"),
        (Topology.from_device_ids, [(4, 1, 1, 1), [[0, 1], [2]]], "equally many"),
        (Topology.from_device_ids, [(4, 1, 1, 1), [[0, 4]]], "id 4 is outside"),
        (Topology.from_device_ids, [(4, 1, 1, 1), [[0, 1], [1, 2]]], "task 1 are both at"),
        (Topology.from_bytes, [b"\xff" * 12], "not a serialized"),
        (Topology.from_bytes, [proto(-1, -1, [0] * 4)], "-1 tasks"),
        (Topology.from_bytes, [proto(2, 1, [0] * 4)], "need 8"),
    ],
)
def test_refusals(make, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make(*arguments)


@quick
@given(st.integers(0, 43), st.binary(max_size=3))
def test_damaged_bytes_are_refused_or_stay_a_topology(position, junk):
    data = parse_slice("v4:2x2x2").to_bytes()
    try:
        topology = Topology.from_bytes(data[:position] + junk + data[position + 1 :])
    except InvalidArgumentError:
        return
    assert Topology.from_device_ids(topology.mesh_shape, topology.device_ids()) == topology
