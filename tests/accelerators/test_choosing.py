import pytest
from ray._private.accelerators.tpu import VALID_TPU_TOPOLOGY, infer_tpu_pod_type_from_topology
from ray.util.tpu import get_tpu_worker_resources

from cluster.config import load_config
from cluster.job.tpu_slices import SliceSpec, shortage, survey


def wanted(slice):
    return SliceSpec.of(load_config({"slice": slice}))


def hosts(pod_type, shape, workers, tpus=4, alive=True):
    labels = {"slice-name": "s", "pod-type": pod_type, "topology": shape}
    return [
        {
            "NodeID": f"node-{worker}",
            "Alive": alive,
            "Resources": {"TPU": tpus},
            "Labels": {
                f"ray.io/tpu-{k}": v for k, v in (labels | {"worker-id": str(worker)}).items()
            },
        }
        for worker in workers
    ]


@pytest.mark.parametrize("version", VALID_TPU_TOPOLOGY)
def test_every_slice_that_ray_knows_is_counted_as_ray_does(version):
    for shape in VALID_TPU_TOPOLOGY[version]:
        count, resources = get_tpu_worker_resources(shape, version)
        pod_type = infer_tpu_pod_type_from_topology(shape, version)
        expected = SliceSpec(version, shape, pod_type, count, resources["TPU"])
        assert wanted(f"{version}:{shape}") == expected


@pytest.mark.parametrize(
    ("slice", "nodes", "has"),
    [
        ("v4:2x2x2", [], "no TPU nodes"),
        ("v4:4x4x8", hosts("v4-256", "4x8x4", range(32)), "(v4:4x8x4 on 32 hosts of 4 TPU)"),
        ("v6e:2x2", hosts("v5litepod-4", "2x2", [0]), "(v5e:2x2 on 1 host of 4 TPU)"),
        ("v5e:2x4", hosts("v5litepod-8", "2x4", [0, 1]), "(v5e:2x4 on 2 hosts of 4 TPU)"),
        (
            "v4:2x2x2",
            hosts("v4-16", "2x2x2", [0]) + hosts("v4-16", "2x2x2", [1], alive=False),
            "(v4:2x2x2 on 1 host of 4 TPU)",
        ),
    ],
    ids=["none", "same-chips-other-shape", "other-generation", "smaller-hosts", "dead-host"],
)
def test_a_near_miss_does_not_fit(slice, nodes, has):
    slices = survey(nodes, {node["NodeID"]: node["Resources"] for node in nodes})
    assert not any(each.fits(wanted(slice)) for each in slices)
    assert shortage(wanted(slice), slices).endswith(has)


@pytest.mark.parametrize("tpus", [4, 8], ids=["chips-as-on-gke", "devices-as-on-a-plain-vm"])
def test_v7x_is_found_however_ray_counts_it(tpus):
    nodes = hosts("v7x-16", "2x2x2", [0, 1], tpus)
    [found] = survey(nodes, {node["NodeID"]: node["Resources"] for node in nodes})
    assert found.fits(wanted("v7x:2x2x2"))


def test_one_chip_in_use_makes_a_slice_busy():
    free = {"node-0": {"TPU": 4}, "node-1": {"TPU": 3}}
    [found] = survey(hosts("v4-16", "2x2x2", [1, 0]), free)
    assert (found.fits(wanted("V4 : 2x02x2")), found.is_idle) == (True, False)
