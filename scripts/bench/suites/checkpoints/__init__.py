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
_STANDALONE = f"{OURS}, standalone JAX"
_JAX_PROCESSES = {
    _STANDALONE: f"{__name__}.jax_processes:Podslice",
    "Orbax on 2 processes": f"{__name__}.jax_processes:Orbax",
}
_ORBAX_PAIR = ("Orbax on 2 processes",)
_EITHER_ORBAX = ("Orbax", *_ORBAX_PAIR)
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
        **_JAX_PROCESSES,
    },
    (
        Row(
            "Background save, time blocked",
            "time_blocked",
            (
                Goal(_EITHER_ORBAX, 20, _MESH),
                Goal(_ORBAX_PAIR, 3, _JAX),
                Goal(_ORBAX_PAIR, 3, _STANDALONE),
            ),
        ),
    ),
    gpt2,
)
STANDALONE_JAX = Suite(
    _JAX_PROCESSES | {"raw O_DIRECT": _RAW["raw O_DIRECT"]},
    (
        Row("2 processes, durable save", "time_save", (Goal(_ORBAX_PAIR, 2, _STANDALONE),)),
        Row(
            "2 processes, warm restore",
            "time_restore",
            (Goal(_ORBAX_PAIR, 4, _STANDALONE),),
            ("rows", "warm"),
        ),
    ),
    gpt2,
    rounds=CLOSE_RACE,
)
