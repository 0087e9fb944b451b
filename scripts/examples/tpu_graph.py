"""Train a TF1 graph that was built for a TPU, with no TensorFlow. Run it again, and it resumes."""

import numpy as np

from cluster import graph


def batch_at(step):
    x = np.random.default_rng(step).standard_normal((64, 4), np.float32)
    return {"x:0": x, "y:0": np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3] / 2}


def main(worker, model, steps):
    """Every host makes the same calls. Each computes only the replicas on its own devices."""
    loaded = graph.load(model)
    session = graph.Session(loaded, worker.context)
    session.run(["topology:0", "init"])
    names = [node.name[5:] for node in loaded.graph_def.node if node.name.startswith("read/")]
    reads = {name: f"read/{name}:0" for name in names if not name.endswith("ReadVariableOp")}
    done, state = worker.checkpoints.restore(session.run(reads))
    session.run("load_all", {f"load/{name}:0": value for name, value in state.items()})
    losses = []
    for step in range(done + 1, steps + 1):
        losses.append(float(session.run("loss:0", batch_at(step))))
        worker.report(step, loss=losses[-1])
        if step % 20 == 0 or step == steps:
            worker.checkpoints.save(step, session.run(reads))
            if worker.index == 0:
                print(f"step {step}: loss {losses[-1]:.4f}")
    return losses
