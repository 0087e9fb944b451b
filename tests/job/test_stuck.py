"""Real workers that are terminated, frozen, stuck or only slow."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import ray

from cluster import errors

pytestmark = pytest.mark.slow


def first_time(flag):
    """Leaves this process's id there."""
    if flag.exists():
        return False
    flag.write_text(str(os.getpid()))
    return True


def is_gone(pid):
    try:
        process = psutil.Process(pid)
        return not psutil.wait_procs([process], 20)[1] or process.status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def count_to_five(worker, flag, disturb, listens=False):
    done, _ = worker.checkpoints.restore({"step": 0})
    for step in range(done + 1, 6):
        if step == 3 and worker.index == worker.count - 1 and first_time(flag):
            disturb(worker)
        stopping = listens and worker.should_stop()
        worker.barrier()
        if stopping or step == 1:
            worker.checkpoints.save(step, {"step": step}).result()
        if stopping:
            break
    return done


def terminate(worker):
    os.kill(os.getpid(), signal.SIGTERM)
    while not worker._current.asked_to_stop:
        time.sleep(0.01)


def terminate_and_go_on(worker):
    terminate(worker)
    while True:
        time.sleep(0.1)


def freeze(worker):
    os.kill(os.getpid(), signal.SIGSTOP)


def signal_the_committer(number):
    def disturb(worker):
        pid = ray.get(worker._save_group._peers._driver.system.pid.remote())
        worker.checkpoints.steps()
        os.kill(pid, number)
        time.sleep(1000)

    return disturb


@pytest.mark.parametrize(
    ("disturb", "keys", "resumed", "cause"),
    [
        pytest.param(terminate, {}, 3, "host 1 was sent SIGTERM", id="sigterm-saves-first"),
        pytest.param(terminate_and_go_on, {}, 1, "host 1 was sent SIGTERM", id="sigterm-unheard"),
        pytest.param(freeze, {"hosts": 1}, 1, "host 0 was silent", id="a-lone-frozen-host"),
        pytest.param(
            lambda _: time.sleep(1000),
            {"hang_timeout": 3},
            1,
            "host 1 kept the job waiting",
            id="hang",
        ),
        pytest.param(
            signal_the_committer(signal.SIGKILL), {}, 1, "the system actor", id="dead-committer"
        ),
        pytest.param(
            signal_the_committer(signal.SIGSTOP),
            {},
            1,
            "the system actor was silent",
            id="frozen-save-task",
        ),
    ],
)
def test_it_uses_a_restart(podslice_job, tmp_path, caplog, disturb, keys, resumed, cause):
    keys = {"hosts": 2, "restarts": 1, "heartbeat_timeout": 3, **keys}
    job = podslice_job(checkpoints={"directory": str(tmp_path / "run")}, **keys)
    results = job.run(count_to_five, tmp_path / "flag", disturb, listens=disturb is terminate)
    assert results == [resumed] * keys["hosts"]
    assert f"restart 1 of 1: {cause}" in caplog.text
    assert is_gone(int((tmp_path / "flag").read_text()))


def test_with_no_restart_left_each_is_an_error(podslice_job, tmp_path):
    def stuck_at_the_end(worker):
        while worker.index == 0:
            time.sleep(0.1)

    keys = {"hang_timeout": 3, "heartbeat_timeout": 2, "checkpoints": {"directory": str(tmp_path)}}
    job = podslice_job(hosts=2, **keys)
    job.put("w", np.ones(2))
    with pytest.raises(errors.DeadlineExceededError, match=r"(?s)host 0 kept.*host 0:.*sleep"):
        job.run(stuck_at_the_end)
    assert job.get("w").tolist() == [1, 1]
    with pytest.raises(errors.UnavailableError, match="host 1 was sent SIGTERM"):
        job.run(count_to_five, tmp_path / "terminated", terminate, listens=True)
    with pytest.raises(errors.UnavailableError, match="host 1 was silent"):
        podslice_job(hosts=2, **keys).run(lambda worker: worker.index and freeze(worker))


def test_a_restart_forgets_neither_the_checkpoint_nor_the_lease(podslice_job, thread_job, tmp_path):
    def program(worker, lose_storage):
        if worker.checkpoints.restore({"w": 0})[0] == 0 or lose_storage:
            worker.checkpoints.save(1, {"w": 1}).result()
            if lose_storage:
                os.rename(tmp_path / "run", tmp_path / "unmounted")
            os.kill(os.getpid(), signal.SIGKILL)

    keys = {"checkpoints": {"directory": str(tmp_path / "run")}}
    job = podslice_job(restarts=2, **keys)
    job.run(program, False)
    with pytest.raises(errors.FailedPreconditionError, match="is running and saves"):
        thread_job(**keys).run(lambda worker: worker.checkpoints.save(2, {"w": 2}))
    with pytest.raises(errors.FailedPreconditionError, match="earlier in this job"):
        job.run(program, True)


def test_a_death_while_workers_start_uses_a_restart(podslice_job, tmp_path, caplog):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def hook(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'cluster.runtime.host':\n"
        f"        if not os.path.exists(flag := {str(tmp_path / 'flag')!r}):\n"
        "            open(flag, 'w').close()\n"
        "            os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(hook)\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    job = podslice_job(restarts=1, env={"PYTHONPATH": path})
    assert job.run(lambda worker: worker.index) == [0]
    assert "restart 1 of 1: while the job was starting, host 0 died" in caplog.text


def burn(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def burn_in_a_child(seconds):
    child = multiprocessing.get_context("fork").Process(target=burn, args=(1000,))
    child.start()
    time.sleep(seconds)
    child.terminate()
    child.join()  # which never returns if the child has kept the worker's handler


def test_a_host_that_is_only_slow_is_left_alone(podslice_job):
    def program(worker):
        time.sleep(4)  # all at once, so nobody waits
        for work in (ctypes.PyDLL(None).sleep, burn_in_a_child):  # the first keeps the GIL
            if worker.index == 1:
                work(6)
            worker.barrier()
        if worker.index == 0:
            burn(6)
            for part in range(10):  # an upload, which takes no CPU
                print("sent part", part)
                time.sleep(0.5)
        return worker.index

    assert podslice_job(hosts=2, hang_timeout=3, heartbeat_timeout=2).run(program) == [0, 1]


def test_a_heartbeat_that_fails_once_is_neither_a_hang_nor_the_end_of_the_watch(podslice_job):
    def program(worker):
        from cluster.runtime import activity

        real = activity._cpu_of_children

        def fail_once():
            activity._cpu_of_children = real
            raise OSError("no /proc")

        worker.barrier()
        if worker.index == 0:
            activity._cpu_of_children = fail_once
        for _ in range(20):
            time.sleep(0.25 * worker.index)
            worker.barrier()

    job = podslice_job(hosts=2, hang_timeout=3)
    job.run(program)
    with pytest.raises(errors.DeadlineExceededError, match="host 1 kept the job waiting"):
        job.run(lambda worker: time.sleep(1000) if worker.index else worker.barrier())


def jax_steps(worker, size, stuck, pause=0):
    import jax

    rows = jax.NamedSharding(worker.jax_mesh, jax.P("x"))
    w = jax.make_array_from_callback((size,), rows, lambda at: np.zeros(size, "f")[at])
    step = jax.jit(lambda w: w + w.mean() + 1, out_shardings=rows)
    for number in range(12):
        if worker.index == stuck and number == 2:
            threading.Event().wait()
        time.sleep(pause * worker.index)
        w = step(w).block_until_ready()


# The CPU runs a small computation inside the call, and a large one after it.
@pytest.mark.parametrize(("size", "stuck"), [(4, 0), (400_000, 1)])
def test_the_host_that_keeps_others_in_xla_is_blamed(podslice_job, size, stuck):
    job = podslice_job(hosts=2, backend="jax", hang_timeout=4)
    job.run(jax_steps, size, None, pause=0.6)  # always waiting, but never for long
    with pytest.raises(errors.DeadlineExceededError) as caught:
        job.run(jax_steps, size, stuck)
    said = str(caught.value)
    assert said.startswith(f"host {stuck} kept the job waiting")
    assert f"host {1 - stuck} waited inside XLA" in said
    assert "Event().wait()" in said.partition(f"host {stuck}:")[2]
    assert "step(w)" in said.partition(f"host {1 - stuck}:")[2]
