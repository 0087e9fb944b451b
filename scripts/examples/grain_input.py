"""Fit a line to data that Grain shuffles, and resume on any number of hosts with the same batches.

An `ElasticIterator` cuts each global batch between the hosts, and its state is the same on all of
them. So that state is one `Json` leaf, beside the weights.
"""

import grain
import numpy as np

from cluster.checkpoint import Json

ROWS, FEATURES = 1000, 8
TRUTH = np.linspace(-1, 1, FEATURES)


def example(row):
    rng = np.random.default_rng(row)
    x = rng.normal(size=FEATURES)
    return {"row": row, "x": x, "y": x @ TRUTH + rng.normal(scale=0.1)}


def main(worker, steps, batch, rate, save_every):
    """Writes the rows of each batch to `batches/` among the run's files."""
    if batch % worker.count:
        raise ValueError(f"a batch of {batch} does not divide between {worker.count} hosts")
    data = grain.MapDataset.range(ROWS).shuffle(seed=0).repeat().map(example)
    share = grain.sharding.ShardOptions(shard_index=worker.index, shard_count=worker.count)
    batches = grain.experimental.ElasticIterator(data, batch, share)

    done, state = worker.checkpoints.restore(
        {"w": np.zeros(FEATURES), "data": Json(batches.get_state())}
    )
    w = state["w"]
    batches.set_state(state["data"].value)
    (folder := worker.output_dir / "batches").mkdir(exist_ok=True)

    for step in range(done + 1, steps + 1):
        own = next(batches)
        error = own["x"] @ w - own["y"]
        w = w - rate * worker.all_reduce(error @ own["x"]) / batch
        worker.report(step, loss=np.mean(error**2))  # the record has the mean over the hosts
        rows = worker.all_gather(own["row"][:, None], axis=1).ravel()
        if worker.index == 0:
            np.savetxt(folder / f"{step}.txt", rows, "%d")
        if step % save_every == 0 or step == steps:
            worker.checkpoints.save(step, {"w": w, "data": Json(batches.get_state())})
    return w
