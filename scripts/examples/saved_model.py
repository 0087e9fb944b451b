"""Run a SavedModel over a batch. Each host takes its share of the rows, with no TensorFlow."""

import numpy as np

from cluster import graph


def main(worker, model, signature, inputs):
    """`inputs` maps each of the signature's inputs to a list, or to the path of a .npy file."""
    shares = {}
    for name, rows in inputs.items():
        batch = np.load(rows, mmap_mode="r") if isinstance(rows, str) else np.array(rows)
        shares[name] = np.array_split(batch, worker.count)[worker.index]
    session = graph.Session(graph.load(model), worker.context)
    own = session.call(signature, shares)
    count = len(next(iter(shares.values())))
    print(f"ran {count} rows")
    worker.report(1, rows_per_host=count)
    outputs = {name: worker.all_gather(own[name]) for name in sorted(own)}
    if worker.index == 0:
        for name, values in outputs.items():
            print(f"{name}: {values}")
    return outputs
