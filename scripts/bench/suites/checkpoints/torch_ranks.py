"""Two gloo ranks that hold DTensors, and save them with podslice or with PyTorch's own DCP."""

import os
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from bench.gang import Gang
from bench.peers import join_gloo
from bench.suites.checkpoints.trials import Checkpointer
from bench.suites.checkpoints.workload import (
    DEVICES_PER_HOST,
    HOSTS,
    Cut,
    Digests,
    Workload,
    cut_dimension,
    digest,
    joined,
)
from cluster import checkpoint


class Rank(ABC):
    def __init__(self, rank: int, workload: Workload, folder: Path, target: str) -> None:
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // HOSTS))
        join_gloo(Path(f"{folder}.store"), rank, HOSTS)
        self._rank, self._workload, self.target = rank, workload, target
        self._mesh = init_device_mesh("cpu", (HOSTS,))
        self.state = {name: self._own(array, "rows") for name, array in workload.arrays().items()}
        self._zeros_for = cache(self._zeros)
        self.like: dict[str, Any] = {}

    @abstractmethod
    def save(self) -> None: ...

    @abstractmethod
    def restore(self) -> None: ...

    def before_restore(self, cut: Cut) -> None:
        self.like = self._zeros_for(cut)
        for tensor in self.like.values():
            tensor.to_local().zero_()

    def restored(self) -> Digests:
        """The workload's are of blocks for each device, and a rank stands for a host."""

        def blocks(tensor: Any) -> list[Any]:
            return np.split(tensor.to_local().numpy(), DEVICES_PER_HOST, tensor.placements[0].dim)

        return {name: list(map(digest, blocks(each))) for name, each in self.like.items()}

    def _zeros(self, cut: Cut) -> dict[str, Any]:
        shapes = self._workload.shapes.items()
        return {name: self._own(np.zeros(shape, np.float32), cut) for name, shape in shapes}

    def _own(self, array: Any, cut: Cut) -> Any:
        dim = cut_dimension(array.ndim, cut)
        block = torch.from_numpy(np.split(array, HOSTS, dim)[self._rank].copy())
        return DTensor.from_local(block, self._mesh, [Shard(dim)])


class _PodsliceRank(Rank):
    def save(self) -> None:
        checkpoint.save(f"{self.target}/model", self.state)

    def restore(self) -> None:
        self.like = checkpoint.restore(f"{self.target}/model", self.like)


class _DcpRank(Rank):
    _planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def save(self) -> None:
        writer = dcp.FileSystemWriter(self.target)
        dcp.save(self.state, storage_writer=writer, planner=self._planner)

    def restore(self) -> None:
        dcp.load(self.like, checkpoint_id=self.target)


class _Ranks(Checkpointer):
    member: type[Rank]

    def __init__(self, inputs: Workload, folder: Path) -> None:
        super().__init__(inputs, folder)
        self._ranks = Gang(self.member, HOSTS, inputs, folder, str(folder))

    def save(self) -> None:
        self._ranks.call("save")

    def before_restore(self, cut: Cut) -> None:
        self._ranks.call("before_restore", cut)

    def restore(self, cut: Cut) -> None:
        self._ranks.call("restore")

    def restored(self) -> Digests:
        return joined(self._ranks.call("restored"))

    def close(self) -> None:
        self._ranks.close()


class Podslice(_Ranks):
    member = _PodsliceRank


class Dcp(_Ranks):
    member = _DcpRank
