"""Three ranks save with PyTorch's distributed checkpoint, and two restore that with podslice.

FOLDER/dcp is what PyTorch wrote, and FOLDER/ours is podslice's own save of the same state.
"""

import multiprocessing
import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

from cluster import checkpoint
from cluster.core import nests


def trained(steps, size):
    torch.manual_seed(steps)
    model = torch.nn.Sequential(torch.nn.Embedding(7, 4), torch.nn.Linear(4, 7))
    model[1].weight = model[0].weight
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1 + steps, betas=(0.5 + steps / 8, 0.9))
    for _ in range(steps):
        model(torch.arange(7)).square().sum().backward()
        optimizer.step()
    mesh, grid = init_device_mesh("cpu", (size,)), torch.arange(70.0).reshape(7, 10) * steps
    state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
    state |= {
        "columns": distribute_tensor(grid.bfloat16(), mesh, [Shard(size % 2)]),
        "few_rows": distribute_tensor(grid[:2], mesh, [Shard(0)]),
        "turned": distribute_tensor(grid, mesh, [Shard(0)]).T,
        "plain": [grid[1:3], grid.T, torch.tensor(steps), torch.zeros(0, 2)],
        "in_a_tuple": (grid[0].clone(), steps),
        "notes": {"name": "é" * steps, "step": steps, "none": None, 3: [0.5, steps]},
    }
    return model, optimizer, state


def whole(state):
    leaves = nests.named_leaves(state).items()
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in leaves}


def save(size, folder):
    *_, state = trained(2, size)
    dcp.save(state, checkpoint_id=folder / "dcp")
    checkpoint.save(folder / "ours", state)
    expected = whole(state)
    if dist.get_rank() == 0:
        torch.save(expected, folder / "whole.pt")


def restore(size, folder):
    expected = torch.load(folder / "whole.pt")
    model, optimizer, like = trained(0, size)
    for source in ("dcp", "whole.pt"):
        state = checkpoint.restore(folder / source, like)
        assert state["columns"].placements == like["columns"].placements
        found = whole(state)
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            is_tensor = isinstance(value, torch.Tensor)
            assert torch.equal(found[name], value) if is_tensor else found[name] == value, name
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def rank_main(work, rank, size, folder, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=60), size, rank)
    work(size, folder)
    dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    for work, size in (save, 3), (restore, 2):
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = size, Path(sys.argv[1]), free.getsockname()[1]
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=rank_main, args=(work, n, *shared)) for n in range(size)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join(80)
            each.kill()
        assert [each.exitcode for each in ranks] == [0] * size, work.__name__
