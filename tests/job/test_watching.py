"""The watch for preemptions outlasts a failure of the private call that it rests on."""

import time

import ray

from cluster.core import ray_internals


def test_a_drain_is_noticed_after_ray_has_failed_to_tell(podslice_job, monkeypatch, caplog):
    monitor, calls = podslice_job()._gang._attempt.monitor, []

    def draining_nodes():
        calls.append(None)
        if len(calls) <= 2:
            raise AttributeError("it has moved")
        return {ray.get_runtime_context().get_node_id()}

    monkeypatch.setattr(ray_internals, "draining_nodes", draining_nodes)
    deadline = time.monotonic() + 60
    while monitor.notice is None and time.monotonic() < deadline:
        time.sleep(0.05)
    assert str(monitor.notice) == "the driver's node is being drained"
    assert caplog.text.count("being drained (AttributeError: it has moved)") == 1
