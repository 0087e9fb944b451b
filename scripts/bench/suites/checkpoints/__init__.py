"""Sharded saves and restores."""

from bench.suite import CLOSE_RACE, OURS, Goal, Row, Suite
from bench.suites.checkpoints.workload import gpt2, small_tensors

_CHECKPOINTERS = {
    OURS: f"{__name__}.podslice_job:Podslice",
    "DTensor": f"{__name__}.dtensor:DTensor",
    "DCP": f"{__name__}.dcp:Dcp",
    "Orbax": f"{__name__}.orbax_pytree:Orbax",
}
_RAW = {
    "raw write": f"{__name__}.raw:Buffered",
    "raw early writeback": f"{__name__}.raw:EarlyWriteback",
    "raw O_DIRECT": f"{__name__}.raw:Direct",
}
_PEERS = ("DTensor", "DCP", "Orbax")
_MESH, _JAX = f"{OURS}, mesh variables", f"{OURS}, JAX arrays"
_PER_TENSOR = (Goal(("DCP", "Orbax"), 10), Goal(("DTensor",), 1))

# A restore reads the save of its own round.
GPT2 = Suite(
    _CHECKPOINTERS | _RAW,
    (
        Row("GPT-2, durable save", "time_save", (Goal(_PEERS, 1.5), Goal(tuple(_RAW), 1 / 1.2))),
        Row("GPT-2, warm restore", "time_restore", (Goal(_PEERS, 1.2),), ("rows", "warm")),
        Row("GPT-2, cold restore", "time_restore", (Goal(_PEERS, 1.2),), ("rows", "cold")),
        Row("GPT-2, rows to columns", "time_restore", (Goal(_PEERS, 1.5),), ("columns", "warm")),
    ),
    gpt2,
    rounds=CLOSE_RACE,
)
SMALL_TENSORS = Suite(
    _CHECKPOINTERS | {"DTensor": f"{__name__}.dtensor:DTensorPerTensor"},
    (
        Row("5,000 small tensors, save", "time_save", _PER_TENSOR),
        Row("5,000 small tensors, restore", "time_restore", _PER_TENSOR, ("rows", "warm")),
    ),
    small_tensors,
)
BACKGROUND = Suite(
    {
        _MESH: f"{__name__}.podslice_background:MeshVariables",
        _JAX: f"{__name__}.podslice_background:JaxArrays",
        "DCP": _CHECKPOINTERS["DCP"],
        "Orbax": _CHECKPOINTERS["Orbax"],
    },
    (
        Row(
            "Background save, time blocked",
            "time_blocked",
            (Goal(("Orbax",), 20, _MESH), Goal(("Orbax",), 1, _JAX)),
        ),
    ),
    gpt2,
)
