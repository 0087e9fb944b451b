"""Shard two tensors over the mesh, save them, restore them another way, and compare."""

from types import SimpleNamespace

import numpy as np


def main(worker, rows, columns):
    weights = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
    bias = np.arange(columns, dtype=np.float32)
    worker.variable("weights", weights, ("model", "data"))
    worker.variable("bias", bias, ("model",))

    done, _ = worker.checkpoints.restore()
    saved = worker.checkpoints.save(done + 1).result()

    like = {
        "weights": SimpleNamespace(
            shape=weights.shape, dtype=np.float32, sharding=("data", "model")
        ),
        "bias": np.zeros_like(bias),
    }
    restored = worker.restore(saved.prefix, like)
    np.testing.assert_array_equal(restored["weights"].numpy(), weights)
    np.testing.assert_array_equal(restored["bias"], bias)
    if worker.index == 0:
        print(f"verified: checkpoint {done + 1}, restored with another layout, matches bit for bit")
