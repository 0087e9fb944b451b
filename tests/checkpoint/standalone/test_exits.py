"""How a lone process ends: without `close`, with an error, or killed in the middle of a save."""

import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from cluster import errors
from cluster.checkpoint import Checkpointer, Json

pytestmark = pytest.mark.slow

SAVER = """
import itertools, sys
import numpy as np
from cluster.checkpoint import Checkpointer, Json

checkpoints = Checkpointer(sys.argv[1], keep=1)
for version in itertools.count(int(sys.argv[2])):
    state = {"a": np.full(300_000, version), "b": [np.full(9, version)] * 20, "at": Json(version)}
    checkpoints.save(version // 2, state).result()  # every other one replaces its step
    print(version, flush=True)
"""
LIKE = {"a": np.zeros(300_000, int), "b": [np.zeros(9, int)] * 20, "at": Json()}


def start_saver(folder, version):
    command = [sys.executable, "-c", SAVER, folder, str(version)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_a_program_that_never_closes_gets_its_checkpoints_and_imports_no_framework(
    folder, run_python
):
    script = """
        import os, sys, time
        import numpy as np
        from cluster import checkpoint
        from cluster.checkpoint import Checkpointer
        from cluster.checkpoint.distributed import save_task

        root, state = sys.argv[1], {"w": np.arange(5_000_000.0)}
        checkpoint.restore(checkpoint.save(f"{root}/plain", state), state)
        checkpoint.export(f"{root}/export", state)
        kept = Checkpointer(f"{root}/kept")
        kept.save(1, state).result()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        assert os.path.exists(f"{root}/kept/podslice.lease")
        assert kept.restore(state)[0] == 1
        print(sorted({"ray", "actors", "jax", "torch", "tensorflow"} & set(sys.modules)))

        write = save_task.write_parts
        save_task.write_parts = lambda *arguments: (time.sleep(0.3), write(*arguments))[1]
        kept.save(2, state)
        Checkpointer(f"{root}/dropped").save(2, state)
        failing = Checkpointer(f"{root}/plain.index/run")
        failing.save(2, state)
    """
    result = run_python(script, folder)
    assert result.stdout == "[]\n"
    assert result.stderr.count("the last save was not completed") == 1, result.stderr
    for name in ("kept", "dropped"):
        step, state = Checkpointer(folder / name).restore({"w": np.zeros(5_000_000)})
        assert (step, state["w"][-1]) == (2, 4_999_999)
        assert not (folder / name / "podslice.lease").exists()


def test_a_kill_at_any_moment_leaves_the_old_or_the_new_checkpoint(folder, caplog):
    moments, version = random.Random(13), 0
    for _ in range(8):
        with start_saver(folder, version + 1) as saver:
            first = saver.stdout.readline()
            time.sleep(moments.uniform(0, 0.1))
            saver.kill()
            durable = int([first, *saver.stdout][-1])
        assert saver.returncode == -signal.SIGKILL
        step, state = Checkpointer(folder).restore(LIKE)
        version = state["at"].value
        assert version in (durable, durable + 1)
        assert step == version // 2
        assert all((array == version).all() for array in (state["a"], *state["b"]))
    assert "DAMAGED" not in caplog.text
    with Checkpointer(folder, keep=1) as checkpoints:
        checkpoints.save(version + 1, state)
    assert [name for name in os.listdir(folder) if "podslice-" in name] == []


def test_a_live_writer_in_another_process_can_be_watched_but_not_joined(folder):
    with start_saver(folder, 2) as saver:
        try:
            checkpoints = Checkpointer(folder)
            steps = checkpoints.watch(timeout=60)
            assert next(steps) < next(steps) < next(steps)
            with pytest.raises(errors.FailedPreconditionError, match=f"process {saver.pid} on"):
                checkpoints.save(0, LIKE).result()
            assert saver.poll() is None
        finally:
            saver.kill()
