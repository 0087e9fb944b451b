"""A whole job on a local Ray whose four nodes claim to be two v7x slices."""

import pytest

pytestmark = pytest.mark.slow

ADDRESS = "127.0.0.1"

DRIVER = "two_slices_driver.py"


def host(name, worker, index, count, step):
    env = {"TPU_NAME": name, "TPU_WORKER_ID": str(worker)}
    env["TPU_WORKER_HOSTNAMES"] = f"{ADDRESS},{ADDRESS}"
    if count > 1:
        env |= {"MEGASCALE_COORDINATOR_ADDRESS": ADDRESS, "MEGASCALE_PORT": "8081"}
        env |= {"MEGASCALE_NUM_SLICES": str(count), "MEGASCALE_SLICE_ID": str(index)}
    return {"step": step, "slice": [index, count], "devices": 16 * count, "env": env}


def test_hosts_are_numbered_slice_by_slice_and_have_their_slices_variables(seen):
    assert seen["two"] == [host(n, w, i, 2, 0) for i, n in enumerate("ab") for w in (0, 1)]


def test_the_other_slice_goes_on_alone_from_the_snapshot_that_it_holds(seen):
    assert seen["one"] == [host("b", worker, 0, 1, 3) for worker in (0, 1)]
    assert seen["saved meanwhile"] == []


def test_it_keeps_its_reservation(seen):
    before, after = seen["kept"]
    assert len(before) == 2  # its head, and its hosts
    assert after == before


def test_the_job_grows_back_without_using_a_restart(seen):
    step = seen["grown"][0]["step"]
    assert step > 3
    assert seen["grown"] == [host(n, w, i, 2, step) for i, n in enumerate("ab") for w in (0, 1)]
    assert (seen["restarts"], seen["status"]) == (1, [0, 0, 1, 1])


def test_a_wait_says_how_many_slices_are_missing(seen):
    assert "2 of 2 slices are missing: no free TPU slice v7x:2x2x2" in seen["another job"]
