"""One rank of a program under `jax.distributed`: `ranks.py PLAY RANK SIZE PORT FOLDER`.

It writes what it saw into `PLAY-RANK.json`, and test_ranks.py judges that.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from cluster import checkpoint
from cluster.checkpoint import Checkpointer, Json, PerHost
from cluster.checkpoint.distributed import save_task
from cluster.checkpoint.tools import exporting
from cluster.comm import jax_lockstep

PLAY, RANK, SIZE, PORT, ROOT = sys.argv[1], *map(int, sys.argv[2:5]), Path(sys.argv[5])
SHORT = 3  # seconds, where a rank is meant to stay away
ROWS = np.arange(12 * 5, dtype=np.float32).reshape(12, 5)
TABLE = np.arange(600 * 512, dtype=np.float32).reshape(600, 512)
seen = {}


def state_of(step):
    def placed(array, *spec):
        sharding = NamedSharding(jax.make_mesh((SIZE,), ("x",)), PartitionSpec(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    arrays = {"rows": placed(ROWS + step, "x"), "table": placed(TABLE + step)}
    return arrays | {"cursor": Json({"step": step}), "own": PerHost([step, RANK])}


def resumed(checkpoints, **options):
    step, state = checkpoints.restore(state_of(0), **options)
    for name, whole in (("rows", ROWS), ("table", TABLE)):
        for shard in state[name].addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index] + step)
    assert state["cursor"].value == {"step": step}
    return step, state["own"].values


def note(name, call):
    try:
        seen[name] = call()
    except Exception as error:
        seen[name] = f"{type(error).__name__}: {error}"
    (ROOT / f"{PLAY}-{RANK}.json").write_text(json.dumps(seen))


def meet(name, ranks=range(SIZE)):
    """Through files, since some ranks are out of step."""
    (ROOT / f"{name}-{RANK}").touch()
    deadline = time.monotonic() + 60
    while not all((ROOT / f"{name}-{rank}").exists() for rank in ranks):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def save(checkpoints, step, state=None, **options):
    report = checkpoints.save(step, state or state_of(step), **options).result()
    return [device.size for device in report.devices]


def instead_of_writing(rank, action):
    def write_parts(*arguments):
        save_task.write_parts = real
        action()
        return real(*arguments)

    real = save_task.write_parts
    if rank == RANK:
        save_task.write_parts = write_parts


def mishaps():
    """Every one but the last leaves the group able to go on."""
    run = Checkpointer(ROOT / "run", keep=2, keep_best={"metric": "loss"}, timeout=60)
    note("fresh", lambda: run.restore({"w": 1}))
    note("sizes", lambda: save(run, 1, metrics={"loss": 1}))
    alone = {"group": "alone"}
    own_bundle = ROOT / f"own-{RANK}"
    note(
        "alone",
        lambda: checkpoint.restore(
            checkpoint.save(own_bundle, [RANK], **alone).prefix, [9], **alone
        ),
    )
    note("another step", lambda: save(run, 2 + (RANK == 2)))
    note("another call", lambda: resumed(run) if RANK == 1 else save(run, 2))
    note("bad argument", lambda: save(run, 2, metrics={"loss": "low" if RANK == 1 else 2}))
    for rank in (0, 2):
        state = state_of(2) | {"extra": object() if rank == RANK else 1}
        note(f"bad leaf on {rank}", lambda state=state: save(run, 2, state))
    note("unequal", lambda: save(run, 2, state_of(2) | {"seed": RANK // 2}))
    instead_of_writing(1, lambda: os.write(-1, b""))
    note("failed write", lambda: save(run, 2))
    verify = jax_lockstep._verify
    if RANK == 1:  # as when another rank has skipped a step, and the check never ends
        jax_lockstep._verify = lambda *_: time.sleep(600)
    meet("stuck")
    note("stuck in XLA", lambda: save(Checkpointer(ROOT / "run", timeout=SHORT), 2))
    jax_lockstep._verify = verify
    preadv = os.preadv
    if RANK == 1:  # as on a hard NFS mount whose server has gone
        os.preadv = lambda *_: time.sleep(600)
    meet("hung")
    note("hung disk", lambda: resumed(Checkpointer(ROOT / "run", timeout=SHORT), step=1))
    os.preadv = preadv
    note("stands", lambda: (run.steps(), resumed(run)))

    (ROOT / f"disk-{RANK}").mkdir()
    os.chdir(ROOT / f"disk-{RANK}")
    if os.path.isdir(own := "/proc/self/cwd"):  # one path, and another folder on each rank
        note("unshared", lambda: save(Checkpointer(f"{own}/run"), 1))
        note("unshared small", lambda: save(Checkpointer(f"{own}/run"), 1, {"w": 1}))
        if RANK == 0:
            checkpoint.write(f"{own}/ckpt", {"w": TABLE})
        note("unshared restore", lambda: checkpoint.restore(f"{own}/ckpt", {"w": TABLE}))

    def slowly(self, real=exporting.Export.run):
        for _ in range(10):
            time.sleep(SHORT / 4)
            checkpoint.open(own_bundle)
        real(self)

    exporting.Export.run = slowly
    arrays = {name: state_of(7)[name] for name in ("rows", "table")}
    meet("export")
    note("slow export", lambda: checkpoint.export(ROOT / "export", arrays, timeout=SHORT))

    note(
        "goes on", lambda: [save(run, step, metrics={"loss": step}) and step for step in (2, 3, 4)]
    )
    note("watched", lambda: list(run.watch(timeout=0.1)))
    note("best", lambda: resumed(run, step="best")[0])
    run.close()
    hasty = Checkpointer(ROOT / "run", timeout=SHORT)
    if RANK != 2:
        note("never calls", lambda: save(hasty, 5))
    meet("end")


def death():
    """Fewer ranks resume, find the latest damaged, and lose one in the middle of a save."""
    run = Checkpointer(ROOT / "run", timeout=60)
    note("resumed", lambda: resumed(run, step=3))
    note("own", lambda: run.restore(state_of(0), step=3)[1]["own"].value)
    note("named", lambda: resumed(run, step=4))
    note("fallen back", lambda: resumed(run)[0])
    note("saved", lambda: len(save(run, 5)))
    instead_of_writing(1, lambda: os.kill(os.getpid(), signal.SIGKILL))
    note("dies", lambda: save(Checkpointer(ROOT / "run", timeout=SHORT), 5, state_of(6)))
    os._exit(0)  # JAX would wait for the dead rank


jax.distributed.initialize(
    f"127.0.0.1:{PORT}",
    SIZE,
    RANK,
    coordinator_bind_address=f"127.0.0.1:{PORT}",
    cluster_detection_method="deactivate",
)
globals()[PLAY]()
