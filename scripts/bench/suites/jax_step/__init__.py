"""What podslice, and a save in every 50 steps, add to a JAX training step."""

from bench.suite import CLOSE_RACE, OURS, Goal, Row, Suite

SUITE = Suite(
    {
        OURS: f"{__name__}.podslice_job:Podslice",
        "bare JAX": f"{__name__}.bare:Bare",
        "the job without saves": f"{__name__}.podslice_job:WithoutSaves",
    },
    (Row("JAX step, saving every 50", "time_step", (Goal(("bare JAX",), 1 / 1.05),)),),
    lambda folder: folder / "final-loss",
    alone=True,
    rounds=CLOSE_RACE,
)
