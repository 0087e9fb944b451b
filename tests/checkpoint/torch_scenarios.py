"""What the ranks of test_torch_ranks.py do.

For each line `NAME RANKS FOLDER` that it reads, it forks the ranks and prints their exit codes. So
PyTorch is imported once. The ranks' errors go to FOLDER/stderr.
"""

import multiprocessing
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.placement_types import _StridedShard

from cluster import checkpoint
from cluster.checkpoint import Checkpointer, PerHost
from cluster.core.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)


def join(rank, size, port, seconds=60):
    address = f"tcp://127.0.0.1:{port}"
    dist.init_process_group("gloo", address, timedelta(seconds=seconds), size, rank)


def assert_same(found, expected):
    for name, each in expected.items():
        assert type(found[name]) is type(each), name
        if isinstance(each, DTensor):
            assert (found[name].placements, found[name].shape) == (each.placements, each.shape)
            assert torch.equal(found[name].to_local(), each.to_local()), name
        else:
            assert torch.equal(found[name], each), name


def placements(rank, size, folder, port):
    join(rank, size, port)
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    ways = [
        (line, [Shard(0)]),
        (line, [Shard(1)]),
        (line, [Replicate()]),
        (square, [Shard(0), Shard(1)]),
        (square, [Shard(0), Shard(0)]),
        (square, [Replicate(), Shard(1)]),
        (square, [_StridedShard(0, split_factor=2), Shard(0)]),
        (pair := DeviceMesh("cpu", [3, 1]), [Shard(0)]),
        (pair, [Replicate()]),
    ]
    torch.manual_seed(0)
    shapes = [(8, 4), (5, 7), (1, 2), (0, 3), (301, 257)]
    whole = {
        f"{way} {shape}": torch.randn(shape).to(torch.bfloat16 if way % 2 else torch.float32)
        for way in range(len(ways))
        for shape in shapes
    }

    def placed(turn):
        return {
            name: distribute_tensor(
                each, *ways[(int(name[0]) + turn) % len(ways)], src_data_rank=None
            )
            for name, each in whole.items()
        }

    checkpoint.save(folder / "c", placed(0))
    assert_same(checkpoint.restore(folder / "c", whole), whole)
    for turn in (0, 1, 3):
        assert_same(checkpoint.restore(folder / "c", placed(turn)), placed(turn))
    arrays = checkpoint.restore(folder / "c", {"0 (5, 7)": np.zeros((5, 7), np.float32)})
    np.testing.assert_array_equal(arrays["0 (5, 7)"], whole["0 (5, 7)"].numpy())

    own = torch.full((4,), float(rank))
    for leaf, message in [
        (DTensor.from_local(own, line, [Partial()]), "Partial.*redistribute"),
        (DTensor.from_local(own, line, [_StridedShard(0, split_factor=2)]), "separate blocks"),
        (DTensor.from_local(own, line, [Replicate()]), "different values on ranks 0 and 1"),
        (DTensor.from_local(own, line, [Shard(0)], shape=(4,), stride=(1,)), "torch.chunk"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"'w'.*{message}"):
            checkpoint.save(folder / "refused", {"w": leaf})


def training(rank, size, folder, port):
    join(rank, size, port)

    def trainer():
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1)))
        return model, torch.optim.AdamW(model.parameters(), 0.1)

    def step(model, optimizer):
        model(torch.full((2, 4), rank + 1.0)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def state_of(model, optimizer):
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    old, new = trainer(), trainer()
    step(*old)
    with Checkpointer(folder / "fsdp") as checkpoints:
        checkpoints.save(1, state_of(*old) | {"data": PerHost(rank)})
        step(*old)  # its collectives run beside the save
        _, back = checkpoints.restore(state_of(*new) | {"data": PerHost()})
        assert back["data"].value == rank
        doubt = state_of(*new) | {"data": torch.zeros(5, 4)}
        with pytest.raises(InvalidArgumentError, match=r"\(5, 4\).*get_optimizer_state_dict"):
            checkpoints.restore(doubt, rename={"data": "model/0.weight"})
    new[0].load_state_dict(back["model"])
    new[1].load_state_dict(back["optimizer"])
    step(*new)
    assert_same(new[0].state_dict(), old[0].state_dict())

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    model(torch.full((3, 2), rank + 1.0)).sum().backward()
    with pytest.raises(InvalidArgumentError, match=r"running_mean.*broadcast\(buffer, 0\)"):
        checkpoint.save(folder / "ddp", model.state_dict())
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    checkpoint.save(folder / "ddp", model.state_dict())
    back = checkpoint.restore(folder / "ddp", model.state_dict())
    torch.testing.assert_close(back["module.running_mean"], torch.full((2,), 0.1))

    # Rank 1 saves only once rank 0's program has used the store, while its save was waiting.
    store = dist.distributed_c10d._get_default_store()
    with Checkpointer(folder / "store") as checkpoints:
        if rank == 0:
            saving = checkpoints.save(1, {"w": 1})
            time.sleep(0.2)
            store.set("used", "")
            store.wait(["saved"])  # nor does the program's wait hold the save up
            assert saving.result()
        else:
            store.wait(["used"])
            checkpoints.save(1, {"w": 1}).result()
            store.set("saved", "")
    del store

    # A save outlasts the process group, and the store's server in rank 0 with it.
    with Checkpointer(folder / "last") as checkpoints:
        time.sleep(0.3 * rank)
        checkpoints.save(1, {"w": 1})
        dist.destroy_process_group()
    assert (folder / "last/ckpt-1.index").exists()
    with pytest.raises(FailedPreconditionError, match="destroyed"):
        checkpoints.save(2, {"w": 2})


def restarts(rank, size, folder, port):
    """Groups follow each other in one store, as under torchrun, and the first ones leave keys."""
    server = dist.TCPStore("127.0.0.1", port, size, rank == 0)

    def attempt(number):
        # Gloo needs new keys, so only podslice's are shared.
        dist.distributed_c10d._world.group_count = 100 * number
        dist.init_process_group(
            "gloo", store=server, rank=rank, world_size=size, timeout=timedelta(seconds=60)
        )

    for number, caller in enumerate([0, 1]):
        attempt(number)
        checkpoint.save(folder / "c", {"w": number})
        if rank == caller:
            with pytest.raises(DeadlineExceededError, match=f"rank {1 - caller}"):
                checkpoint.save(folder / "lonely", {"w": 0}, timeout=0.2)
        dist.barrier()
        dist.destroy_process_group()
    for number, late in [(2, 0), (3, 1)]:
        attempt(number)
        time.sleep(0.2 * (rank == late))
        checkpoint.save(folder / "c", {"w": number})
        assert checkpoint.restore(folder / "c", {"w": 0}) == {"w": number}
        dist.barrier()
        dist.destroy_process_group()


def _loses(victim, how, error, message, rank, size, folder, port):
    join(rank, size, port)
    mesh = init_device_mesh("cpu", (size,))

    def state(value):
        return {"w": DTensor.from_local(torch.full((2,), value), mesh, [Shard(0)])}

    checkpoint.save(folder / "c", state(1.0))
    store = dist.distributed_c10d._get_default_store()
    store.set_timeout(timedelta(seconds=1))  # which is the default
    del store
    if rank == victim:
        if how is not None:
            os.kill(os.getpid(), how)
    else:
        with pytest.raises(error, match=message):
            checkpoint.save(folder / "c", state(2.0))
        (folder / f"told-{rank}").touch()
    deadline = time.monotonic() + 60
    while len(list(folder.glob("told-*"))) < size - 1 and time.monotonic() < deadline:
        time.sleep(0.05)


def a_rank_never_calls(*arguments):
    _loses(2, None, DeadlineExceededError, "waited 1 s for rank 2", *arguments)


def a_rank_dies(*arguments):
    _loses(1, signal.SIGKILL, DeadlineExceededError, "waited 1 s for rank 1", *arguments)


def the_store_dies(*arguments):
    _loses(0, signal.SIGKILL, UnavailableError, "store, in rank 0", *arguments)


def the_store_freezes(*arguments):
    from cluster.comm import torch_connection

    torch_connection._ANSWER_SECONDS = 2
    _loses(0, signal.SIGSTOP, UnavailableError, "store, in rank 0.*silent", *arguments)


def run(name, size, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    arguments = [(rank, size, folder, port) for rank in range(size)]
    ranks = [fork.Process(target=globals()[name], args=each) for each in arguments]
    for each in ranks:
        each.start()
    deadline = time.monotonic() + 100
    for each in reversed(ranks):
        if not (each is ranks[0] and name == "the_store_freezes"):
            each.join(max(deadline - time.monotonic(), 0))
        each.kill()
        each.join()
    return [each.exitcode for each in ranks]


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    for line in sys.stdin:
        name, size, folder = line.rstrip("\n").split(" ", 2)
        with Path(folder, "stderr").open("w") as errors:
            os.dup2(errors.fileno(), 2)
        print(run(name, int(size), Path(folder)), flush=True)
