"""A `Checkpointer` and `export` on an object store, with no job."""

import numpy as np

from cluster import checkpoint
from cluster.checkpoint import Checkpointer, Json


def state_of(step):
    return {"w": np.full(5, step, np.float32), "cursor": Json([step])}


def test_steps_the_best_and_a_takeover(store):
    url, keys = f"{store.url}/run è+%20", {"keep": 1, "keep_best": {"metric": "loss"}}
    first = Checkpointer(url, **keys)
    assert first.restore(state_of(0))[0] == 0
    first.save(1, state_of(1), metrics={"loss": 0.5})
    with Checkpointer(url, **keys) as second:
        assert second.restore(state_of(0))[0] == 1
        for step, loss in ((2, 0.1), (3, 0.3), (4, 0.4)):
            second.save(step, state_of(step), metrics={"loss": loss})
    assert list(first.watch(timeout=0)) == [2, 4]
    np.testing.assert_equal(first.restore(state_of(0), step="best"), (2, state_of(2)))
    assert [name for name in store.names() if "lease" in name or "ckpt-3" in name] == []


def test_an_export_replaces_the_last(store):
    for value, size, files in ((1, 20, 3), (2, 20, 3), (3, 100, 1)):
        state = {"a": np.full(5, value, np.float32), "b": np.full(5, -value, np.float32)}
        checkpoint.export(store.url, state, max_shard_size=size)
        assert len(store.names()) == files
        np.testing.assert_equal(checkpoint.restore(store.url, state), state)
    assert store.names() == ["model.safetensors"]
