"""Train inside Ray Train. Run it again, with any number of workers, and it resumes.

python scripts/examples/ray_train.py DIRECTORY STEPS WORKERS
"""

import os
import sys

import ray.train.torch
import torch
from torch import nn

from cluster.checkpoint import Checkpointer


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 3))


def loss_at(step, model, rank, size):
    """On this worker's share of the step's batch, which is the same for any number of workers."""
    x = torch.randn(48, 8, generator=torch.Generator().manual_seed(step))[rank::size]
    labels = x[:, :3].abs().argmax(1)
    return nn.functional.cross_entropy(model(x), labels, reduction="sum") * size / 48


def train(config):
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    model = make_model()
    parallel = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)

    def state():  # not of `parallel`, whose names depend on the number of workers
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    with Checkpointer(config["directory"], keep=3) as checkpoints:
        done, restored = checkpoints.restore(state())
        model.load_state_dict(restored["model"])
        optimizer.load_state_dict(restored["optimizer"])
        for step in range(done + 1, config["steps"] + 1):
            (loss := loss_at(step, parallel, rank, size)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0 or step == config["steps"]:
                checkpoints.save(step, state())
                if rank == 0:
                    print(f"step {step}: loss {loss.item():.3f}", flush=True)


def main(directory, steps, workers):
    if "://" not in directory:
        directory = os.path.abspath(directory)  # Ray Train changes its workers' directory
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"directory": directory, "steps": steps},
        scaling_config=ray.train.ScalingConfig(num_workers=workers),
    ).fit()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
