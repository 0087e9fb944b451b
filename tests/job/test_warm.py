"""Snapshots and warm restarts on a real Ray, with real kills."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

from cluster import checkpoint, errors
from cluster.record.reading import Record
from cluster.record.summary import summarize

pytestmark = pytest.mark.slow


def test_a_kill_costs_one_step_and_no_new_process_or_compilation(podslice_job, tmp_path):
    def look_at_standby():
        from jax._src import xla_bridge

        return os.getpid(), "optax" in sys.modules, xla_bridge.backends_are_initialized()

    def program(worker, last, dies):
        import jax
        import optax

        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
        rows = jax.NamedSharding(worker.jax_mesh, jax.P("x"))
        step = jax.jit(lambda w: optax.apply_updates(w, w.mean()), donate_argnums=0)
        done, [w] = worker.checkpoints.restore([jax.device_put(np.ones(1 << 16, "f"), rows)])
        for number in range(done + 1, last + 1):
            w = step(w)
            worker.report(number, loss=w.mean())
            while not worker.checkpoints.snapshot(number, [w]):
                time.sleep(0.01)
        if dies and not (tmp_path / "died").exists():
            worker.barrier()
            if worker.index == 1:
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(60)
        missed = [event for event in hits if event.endswith("cache_misses")]
        return done, os.getpid(), float(w.mean()), len(missed), os.nice(0)

    keys = {"checkpoints": {"directory": str(tmp_path / "run")}, "restarts": 1}
    job = podslice_job(hosts=2, backend="jax", env={"XDG_CACHE_HOME": str(tmp_path)}, **keys)
    first = job.run(program, 3, False)
    assert all(each[3] for each in first)
    lasting, system = job._gang._job, ray.get(job._gang._system.pid.remote())
    bundles = lasting.reservation.bundles
    deadline = time.monotonic() + 30
    while len(standbys := lasting.pool._standbys) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    # Others' tests keep every core busy, and these imports would wait for a free one.
    for process in standbys:
        pid = ray.get(process.actor.call_here.remote(os.getpid))
        while 19 not in (ranks := priorities(pid)).values() and not is_done(process.warming):
            time.sleep(0.01)
        for thread in [each for each in ranks if ranks[each] == 19 and os.geteuid() == 0]:
            os.setpriority(os.PRIO_PROCESS, thread, 0)
    ray.get([process.warming for process in standbys], timeout=300)
    seen = ray.get([process.actor.call_here.remote(look_at_standby) for process in standbys])
    assert [each[1:] for each in seen] == [(True, False)] * 2

    second = job.run(lambda worker: program(worker, 5 if (tmp_path / "died").exists() else 3, True))
    assert [(done, mean, misses) for done, _, mean, misses, _ in second] == [(3, 32, 0)] * 2
    assert {each[1] for each in second} == {pid for pid, *_ in seen}
    assert [each[4] for each in second] == [each[4] for each in first]
    assert (lasting.reservation.bundles, ray.get(job._gang._system.pid.remote())) == (
        bundles,
        system,
    )
    assert not [pid for _, pid, *_ in first if is_running(pid)]
    job.close()
    run = summarize(Record(tmp_path / "run"))
    assert run.metrics["loss"].values.tolist() == [2, 4, 8, 16, 32]
    assert ([each.restored_step for each in run.restarts], run.checkpoints[0].step) == ([3], 5)


def priorities(pid):
    found = {}
    for thread in psutil.Process(pid).threads():
        with suppress(OSError):
            found[thread.id] = os.getpriority(os.PRIO_PROCESS, thread.id)
    return found


def is_done(call):
    return bool(ray.wait([call], timeout=0)[0])


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("end", ["all workers die", "and the system actor", "an exception"])
def test_a_job_that_gives_up_saves_its_newest_snapshot(podslice_job, tmp_path, end):
    whole = np.arange(1 << 18, dtype=np.float32)

    def program(worker, system):
        worker.checkpoints.snapshot(7, {"w": worker.distribute(whole, ("x",))})
        pids = worker.all_gather(np.array(os.getpid())).tolist()
        if end == "an exception":
            raise ValueError("no more")
        for pid in [] if worker.index else [*system, *reversed(pids)]:
            os.kill(pid, signal.SIGKILL)
        time.sleep(60)

    job = podslice_job(hosts=2, checkpoints={"directory": str(tmp_path)})
    system = [ray.get(job._gang._system.pid.remote())] if "system" in end else []
    with pytest.raises(ValueError if end == "an exception" else errors.UnavailableError):
        job.run(program, system)
    saved = checkpoint.open(tmp_path)
    assert saved.path.endswith("ckpt-7")
    np.testing.assert_array_equal(saved.read("w"), whole)


DEAF = """
import time

def main(worker):
    step, _ = worker.checkpoints.restore({"step": 0})
    while True:
        step += 1
        if worker.checkpoints.snapshot(step, {"step": step}):
            print("taken", step, flush=True)
        time.sleep(0.1)
"""


def test_sigterm_loses_nothing_of_a_program_that_never_listens(user_env, tmp_path):
    (tmp_path / "train.py").write_text(DEAF)
    (tmp_path / "job.yaml").write_text("program: train.py:main\ncheckpoints: {directory: run}")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        ["podslice", "run", "job.yaml"], env=user_env, cwd=tmp_path, **pipes
    ) as run:
        try:
            lines = [run.stdout.readline() for _ in range(3)]
            run.terminate()
            lines += run.stdout.readlines()
            told = run.communicate(timeout=120)[1]
        finally:
            run.kill()
    last = int(lines[-1].split()[1])
    assert run.returncode == 143, told
    assert f"saved the snapshot of step {last} as" in told
    assert checkpoint.open(tmp_path / "run").read("step") == last


@pytest.mark.timeout(600)
def test_nodes_that_die_come_and_keep_failing(user_env, tmp_path):
    command = [sys.executable, Path(__file__).with_name("warm_driver.py"), tmp_path]
    result = subprocess.run(command, env=user_env, capture_output=True, text=True, timeout=580)
    assert result.returncode == 0, result.stdout + result.stderr
    seen = json.loads(result.stdout.splitlines()[-1])
    assert "--object-store-memory" in seen["too large"]
    # From the copy on the other node, on one host, while Ray still takes the dead node for alive.
    assert seen["shrunk"] == {"step": 3, "hosts": 1, "ray thinks it alive": True}
    assert seen["grown"].pop("resumed at") > 3
    assert seen["grown"] == {"hosts": 2, "restarts": 1}
    assert "growing to 2 hosts" in result.stderr
    *stayed, moved = seen["flaky"]
    assert stayed == [stayed[0]] * 3  # the same node, and the same one of its GPUs
    assert stayed[0][1] in ("0", "1")
    assert moved[0] != stayed[0][0]
    assert "keeps failing" in result.stderr
