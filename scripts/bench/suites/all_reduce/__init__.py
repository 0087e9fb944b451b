"""A float32 sum between two hosts."""

from bench.suite import CLOSE_RACE, OURS, Goal, Row, Suite


def _row(size: str, count: int, repeats: int, ratio: float) -> Row:
    goals = (Goal(("gloo",), ratio),)
    return Row(f"All-reduce between 2 hosts, {size}", "all_reduce", goals, (count // 4, repeats))


SUITE = Suite(
    {OURS: f"{__name__}.podslice_job:Podslice", "gloo": f"{__name__}.gloo:Gloo"},
    (
        _row("4 KB", 4 << 10, 200, 1),
        _row("1 MB", 1 << 20, 50, 1 / 3),
        _row("64 MB", 64 << 20, 5, 1 / 3),
    ),
    rounds=CLOSE_RACE,
)
