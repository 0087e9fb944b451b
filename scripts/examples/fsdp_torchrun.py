"""Train with PyTorch's FSDP. Run it again, on any number of processes, and it resumes.

torchrun --nproc-per-node 2 scripts/examples/fsdp_torchrun.py DIRECTORY STEPS
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from cluster.checkpoint import Checkpointer


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 65), nn.Tanh(), nn.Linear(65, 1))


def loss_at(step, model, rank, size):
    """On this rank's share of the step's batch, which is the same for any number of ranks."""
    x = torch.randn(48, 8, generator=torch.Generator().manual_seed(step))[rank::size]
    return (model(x) - x.sin().sum(1, keepdim=True)).square().sum() * size / 48


def main(directory, steps):
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    with Checkpointer(directory, keep=3) as checkpoints:
        done, restored = checkpoints.restore(state())
        model.load_state_dict(restored["model"])
        optimizer.load_state_dict(restored["optimizer"])
        for step in range(done + 1, steps + 1):
            (loss := loss_at(step, model, rank, size)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0 or step == steps:
                checkpoints.save(step, state())
                if rank == 0:
                    print(f"step {step}: loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
