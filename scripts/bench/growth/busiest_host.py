"""How evenly 8 JAX processes share the writing of a model that each of them holds whole."""

from contextlib import closing
from pathlib import Path

from bench.report import ratio, table
from bench.suites.checkpoints.jax_processes import Podslice
from bench.suites.checkpoints.workload import digests, gpt2
from cluster import checkpoint

HOSTS, GOAL = 8, 1.2


def study(folder: Path) -> str:
    workload = gpt2(folder)
    with closing(Podslice(workload, folder / "saved", HOSTS, by_rows=False)) as hosts:
        written = hosts.gang.call("bytes_saved")
    arrays = workload.arrays()
    with checkpoint.open(folder / "saved" / "model") as reader:
        workload.check(digests({name: reader.read(name) for name in arrays}, "rows"), "rows")
    share = sum(array.nbytes for array in arrays.values()) / HOSTS
    if sum(written) < share * HOSTS:
        raise SystemExit("the kernel counted too few bytes: pass a --directory on a disk")
    sizes = [f"{size / 1e6:.1f} MB" for size in (share, min(written), max(written))]
    over = max(written) / share
    cells = [str(HOSTS), *sizes, f"**{ratio(over)}**", f"{GOAL}x", "yes" if over <= GOAL else "no"]
    return table(
        ("Hosts", "Even share", "Least", "Most", "Most over even", "Goal", "Holds"), [cells]
    )
