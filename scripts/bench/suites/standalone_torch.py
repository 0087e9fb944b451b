"""Saves and restores under `torch.distributed`, with no job."""

from bench.suite import CLOSE_RACE, OURS, Goal, Row, Suite
from bench.suites.checkpoints.workload import gpt2

_OURS, _DCP = f"{OURS}, standalone PyTorch", "DCP on 2 ranks"


def _row(title: str, method: str, ratio: float, *arguments: str) -> Row:
    return Row(f"2 PyTorch ranks, {title}", method, (Goal((_DCP,), ratio, _OURS),), arguments)


SUITE = Suite(
    {
        _OURS: "bench.suites.checkpoints.torch_ranks:Podslice",
        _DCP: "bench.suites.checkpoints.torch_ranks:Dcp",
    },
    (
        _row("durable save", "time_save", 1.3),
        _row("warm restore", "time_restore", 2, "rows", "warm"),
        _row("rows to columns", "time_restore", 3, "columns", "warm"),
    ),
    gpt2,
    rounds=3 * CLOSE_RACE,  # DCP's rounds differ threefold, and rows to columns is near its goal
)
