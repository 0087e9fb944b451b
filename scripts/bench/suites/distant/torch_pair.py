"""PyTorch's distributed checkpoint on 2 ranks, through fsspec."""

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from bench.gang import Gang
from bench.suites.checkpoints.torch_ranks import Rank
from bench.suites.checkpoints.workload import HOSTS
from bench.suites.distant.bare import CONNECTIONS
from bench.suites.distant.trials import SlowPair


class _DcpRank(Rank):
    def save(self) -> None:
        writer = FsspecWriter(self.target, thread_count=CONNECTIONS, sync_files=False)
        dcp.save(self.state, storage_writer=writer)

    def restore(self) -> None:
        dcp.load(self.like, storage_reader=FsspecReader(self.target))


class Dcp(SlowPair):
    def start(self) -> Gang:
        return Gang(_DcpRank, HOSTS, self.inputs, self.folder, self.url)
