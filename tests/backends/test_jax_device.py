"""`cluster.ops` under `backend: jax`, on two hosts, against the NumPy backend."""

import json
import logging
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from cluster import errors, ops, start
from cluster.config import load_config
from cluster.eager.nan_check import NanCheck
from cluster.eager.trace import Trace

pytestmark = pytest.mark.slow

QUICKSTART = Path(__file__).parents[2] / "configs" / "quickstart.yaml"
SMALL = [
    "slice=null",
    "hosts=2",
    "devices_per_host=2",
    "args.steps=3",
    "args.layers=1",
    "restarts=0",
]
ROWS, COLUMNS, BOTH = ("data",), (None, "model"), ("data", "model")
X = np.random.default_rng(0).standard_normal((8, 12)).astype(np.float32)
IDS = np.array([7, 0, 3, 3, 5, 1, 6, 2], np.int32)


def with_nan(row):
    return np.where(np.arange(8)[:, None] == row, np.float32("nan"), X)


# Each takes worker.distribute.
VALUES = {
    "clashing-layouts": lambda put: put(X, ROWS) + put(X, (None, "data")),
    "float64": lambda put: ops.sum(put(X.astype(float) / 3, BOTH) * (1 + 1e-11), axis=0),
    "int64": lambda put: ops.sum(put(IDS.astype(np.int64) << 40, ROWS)),
    "bfloat16": lambda put: ops.sum(put(np.full(1200, 1, ml_dtypes.bfloat16), ROWS)),
    "int4": lambda put: put(put(IDS.astype(ml_dtypes.int4), ROWS), ("model",)),
    "bool": lambda put: ops.any(put(X > 1, BOTH), axis=0),
    "argmax-ties": lambda put: ops.argmax(put(X.round(), BOTH), axis=0),
    "max-nan-first": lambda put: ops.max(put(with_nan(0), BOTH), axis=0),
    "max-nan-last": lambda put: ops.max(put(with_nan(7), BOTH), axis=0),
    "min-nan-inside-a-host": lambda put: ops.min(put(with_nan(7), ("model",)), axis=0),
    "segment-max-nan": lambda put: (x := put(with_nan(0), ROWS)).context.execute(
        "UnsortedSegmentMax", [x, put(IDS % 3, ROWS), 3]
    )[0],
    "uneven-slice": lambda put: put(X, BOTH)[1:4, ::5],
    "merged-axes": lambda put: put(X.reshape(2, 4, 12), BOTH).reshape(8, 12),
    "uneven-reshape": lambda put: put(X, BOTH).reshape(3, 32),
    "empty": lambda put: put(X[:0], BOTH) * 2,
    "relayout": lambda put: put(put(X, BOTH), ("model", "data")),
    "dropout": lambda put: ops.dropout(put(X, BOTH), 0.5, 7),
    "strings": lambda put: put(put(np.array([b"a", b"b"], object), ROWS), ()) == b"a",
}
GRADIENTS = {
    "matmul": (BOTH, lambda w, put: ops.tanh(put(X.T, ROWS) @ w)),
    "take": (("model",), lambda w, put: ops.square(ops.take(w, put(IDS, ROWS), axis=0))),
    "cross-entropy": (BOTH, lambda w, put: ops.cross_entropy(w, put(IDS, ROWS))),
    "uneven-parts": (COLUMNS, lambda w, put: ops.concatenate([w[:, :3], w[:, 5:7]], axis=1)),
}
REFUSALS = {
    r"index -1 is not in \[0, 8\)": lambda put: put(X, BOTH).context.execute(
        "GatherV2", [put(X, BOTH), put(IDS - 1, ROWS), 0]
    ),
    r"index 8 is not in \[0, 8\)": lambda put: ops.take(put(X, BOTH), put(IDS + 1, ROWS), axis=0),
    r"label 12 is not in": lambda put: ops.cross_entropy(put(X, BOTH), put(IDS + 5, ROWS)),
    "division by 0": lambda put: put(IDS, ROWS) // put(IDS, ROWS),
    "dimension 0 .* axis 'data'": lambda put: put(X[:3], ROWS),
    "dimension 1 .* axis 'model'": lambda put: put(put(X[:, :3], ()), COLUMNS),
    "AddV2 on shapes": lambda put: put(X, ROWS) + put(X.T, ROWS),
}


def results(worker):
    put = worker.distribute
    made = {name: compute(put) for name, compute in VALUES.items()}
    made["random"] = ops.random_normal(worker.context, (8, 12), 3, layout=BOTH)
    for name, (sharding, compute) in GRADIENTS.items():
        w = put(X, sharding)
        _, made[name] = ops.value_and_grad(lambda w, f=compute: ops.sum(f(w, put)))(w)
        assert made[name].layout == w.layout, name
    wholes = {name: tensor.numpy() for name, tensor in made.items()}
    for name, tensor in made.items():
        shards = tensor.payload
        for block, array in shards.blocks.items():
            box = tuple(slice(*span) for span in shards.box(block))
            assert array.tobytes() == wholes[name][box].tobytes(), name
    return wholes


def behaviour(worker, folder):
    import jax

    put, device = worker.distribute, worker.context.find_custom_device("MESH:0")
    for message, compute in REFUSALS.items():
        with pytest.raises(errors.InvalidArgumentError, match=message):
            compute(put)
    assert not jax.config.jax_enable_x64

    x = put(X, BOTH)
    assert isinstance((x * 0.5).payload.array, jax.Array)
    assert (x * 0.5).layout == x.layout
    compiled = len(device._programs)
    np.testing.assert_array_equal((x * 0.25).numpy(), X * 0.25)
    assert len(device._programs) == compiled

    loss = ops.sum(x)
    if worker.index == 0:  # none of this may need the other host
        assert "data" in repr(x)
        assert float(loss * 2) == pytest.approx(X.sum() * 2, rel=1e-5)

    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("podslice").addHandler(handler)
    worker.context.add_op("Sin", lambda x: x[::-1])
    for _ in range(2):
        np.testing.assert_array_equal(ops.sin(x).numpy(), X[::-1])
    logging.getLogger("podslice").removeHandler(handler)
    assert ["Sin has a handler" in line for line in said] == [True] * (worker.index == 0)

    trace = Trace(folder / "trace.json")
    worker.context.register_custom_device(device.name.replace("MESH", "TRACE"), trace)
    ops.square(x)
    event = json.loads(Path(trace.path).read_text())[-1]
    assert event["args"]["outputs"] == [f"float32[8, 12] sharded {BOTH}"]

    worker.context.register_custom_device(device.name.replace("MESH", "NAN"), NanCheck())
    with pytest.raises(errors.InvalidArgumentError, match="Log gave a NaN"):
        ops.log(x)


def disagree(worker):
    x = worker.distribute(X, ROWS)
    total = ops.sum(x, axis=0) if worker.index else ops.prod(x, axis=0)
    return total.numpy()


def test_programs_give_the_same_numbers_on_both_backends(podslice_job, tmp_path):
    reference = load_config(QUICKSTART, [*SMALL, f"checkpoints.directory={tmp_path / 'numpy'}"])
    with start(reference, in_process=True) as job:
        losses, expected = job.run_program()[0], job.run(results)[0]

    job = podslice_job(QUICKSTART, *SMALL, "backend=jax", f"checkpoints.directory={tmp_path}/jax")
    for host in job.run_program():
        np.testing.assert_allclose(host, losses, rtol=1e-5)
    for host in job.run(results):
        for name, array in expected.items():
            assert (host[name].dtype, host[name].shape) == (array.dtype, array.shape), name
            close = {"float32": 1e-5, "float64": 1e-13}.get(array.dtype.name, 0)
            np.testing.assert_allclose(
                host[name].astype(float), array.astype(float), close, close, err_msg=name
            )
    job.run(behaviour, tmp_path)
    with pytest.raises(errors.Error, match=r"(?s)Prod\(.*Sum\(|Sum\(.*Prod\("):
        job.run(disagree)
