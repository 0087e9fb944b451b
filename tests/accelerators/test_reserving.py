"""Scheduling on one local Ray with a v4:2x2x2 slice, half of another, and five GPUs, all fake."""

import pytest

pytestmark = pytest.mark.slow

DRIVER = "fake_slices.py"


def test_bundle_i_is_on_worker_i_of_the_whole_slice(seen):
    places, resources, _ = seen["first"]
    assert places == [["whole", "0"], ["whole", "1"]]
    assert resources == {"CPU": 0.01, "TPU": 4}
    assert {"0": {"TPU-v4-16-head": 1}} in seen["held"]


def test_each_worker_has_what_libtpu_needs(seen):
    assert seen["first"][2] == [
        {
            "TPU_WORKER_ID": worker,
            "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1",
            "TPU_PROCESS_ADDRESSES": "127.0.0.1:8471,127.0.0.1:8471",
            "TPU_PROCESS_PORT": "8471",
        }
        for worker in "01"
    ]


def test_a_second_job_waits_and_says_why(seen):
    assert seen["second"].startswith("DeadlineExceededError")
    for text in seen["second"], seen["told"][0]:
        assert "no free TPU slice v4:2x2x2" in text
        assert "1 slice (v4:2x2x2 on 2 hosts of 4 TPU, in use)" in text
    assert seen["groups beside the first"] == 0


def test_a_released_slice_goes_to_the_job_that_waits(seen):
    assert seen["third"] == [["whole", "0"], ["whole", "1"]]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("other generation", "no TPU slice v5p:2x2x2 on 2 hosts of 4 TPU; the cluster has 1 slice"),
        ("one host", "no TPU slice v4:2x2x1 on 1 host of 4 TPU; the cluster has 1 slice (v4:2x2x2"),
        ("too many CPUs", "the job's `resources` are not free there"),
        ("too few GPUs", "no GPU for host 2 (each host needs 2 on one node; the cluster has 5"),
    ],
)
def test_a_mismatch_says_what_the_cluster_has(seen, case, message):
    assert seen[case].startswith("DeadlineExceededError")
    assert message in seen[case]


def test_a_range_takes_as_many_gpu_hosts_as_fit(seen):
    assert seen["gpus"] == [2, [{"CPU": 0.01, "GPU": 2}] * 2]


def test_gpu_hosts_are_packed_and_neighbours_have_adjacent_ranks(seen):
    assert (seen["2 packed"], seen["5 packed"]) == ([2], [2, 3])


def test_one_slice_of_two_is_not_taken(seen):
    assert "1 of 2 slices is missing: no other TPU slice v4:2x2x2" in seen["two slices"]
    assert seen["groups after two slices"] == 0


def test_nodes_without_chips_do_not_run_the_job_on_their_cpus(seen):
    assert seen["start"].startswith("FailedPreconditionError"), seen["start"]
    assert "JAX has no TPU to use" in seen["start"]


def test_nothing_stays_reserved(seen):
    assert seen["groups left"] == 0


def test_a_private_ray_is_not_waited_for(seen):
    tpu, gpu = seen["private"]
    assert tpu.startswith("FailedPreconditionError: platform: tpu finds no TPU slice v5e:4x4")
    assert gpu.startswith("FailedPreconditionError: platform: gpu finds no GPU for host")
