"""A job on a store learns at its start that it cannot save there."""

import numpy as np
import pytest

from cluster import checkpoint, errors

STATE = {"w": np.arange(3)}


def never(worker):
    pytest.fail("the program ran")


def test_a_missing_bucket_stops_any_job_before_its_program(s3, thread_job):
    job = thread_job(checkpoints={"directory": "s3://no-such-bucket/run"})
    with pytest.raises(errors.FailedPreconditionError, match="no-such-bucket"):
        job.run(never)


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_a_missing_right_stops_a_writer_and_no_reader(s3, proxy, thread_job, method):
    with checkpoint.Checkpointer(f"{s3.url}/run") as checkpoints:
        checkpoints.save(1, STATE)
    proxy.fault = lambda request: 403 if request.method == method else None
    proxy.requests.clear()
    reader = thread_job(hosts=2, checkpoints={"directory": f"{s3.url}/run"})
    assert reader.run(lambda worker: worker.checkpoints.restore(STATE)[0]) == [1, 1]
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}
    with pytest.raises(errors.FailedPreconditionError, match="cannot be saved to"):
        checkpoint.Checkpointer(f"{s3.url}/run", keep=2).restore(STATE)
    with pytest.raises(errors.FailedPreconditionError, match="cannot be saved to"):
        thread_job(checkpoints={"directory": f"{s3.url}/new", "keep": 2}).run(never)


def test_each_host_tries_its_own_credentials(s3, proxy, thread_job):
    def fault(request):
        probes.add(request.path if request.method == "PUT" else None)
        return 403 if request.method == "PUT" and len(probes - {None}) > 1 else None

    probes, keys = set(), {"hosts": 2, "checkpoints": {"directory": s3.url, "keep": 2}}
    thread_job(**keys).run(lambda worker: None)
    assert s3.names() == []
    proxy.fault = fault
    with pytest.raises(errors.FailedPreconditionError, match="every host writes there"):
        thread_job(**keys).run(never)


def test_an_outage_during_the_probe_does_not_fail_a_resume(s3, proxy):
    proxy.fault = lambda request: 503 if request.method == "PUT" else None
    assert checkpoint.Checkpointer(s3.url, keep=2).restore(STATE) == (0, STATE)
    assert any(request.method == "PUT" for request in proxy.requests)
