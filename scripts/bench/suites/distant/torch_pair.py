"""PyTorch's distributed checkpoint on 2 ranks, through fsspec."""

from collections.abc import Callable, Iterator

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from bench.gang import Gang
from bench.suites.checkpoints.torch_ranks import Rank
from bench.suites.checkpoints.workload import HOSTS
from bench.suites.distant.bare import CONNECTIONS
from bench.suites.distant.trials import Pair


class _DcpRank(Rank):
    def save(self) -> None:
        writer = FsspecWriter(self.target, thread_count=CONNECTIONS, sync_files=False)
        dcp.save(self.state, storage_writer=writer)

    def restore(self) -> None:
        dcp.load(self.like, storage_reader=FsspecReader(self.target))


class Dcp(Pair):
    """It takes minutes, so it works once: its warm-up is also its only sample."""

    def start(self) -> Gang:
        self._saves, self._restores = _once(super().time_save), _once(super().time_restore)
        return Gang(_DcpRank, HOSTS, self.inputs, self.folder, self.url)

    def time_save(self) -> float | None:
        return next(self._saves, None)

    def time_restore(self) -> float | None:
        return next(self._restores, None)


def _once(trial: Callable[[], float]) -> Iterator[float]:
    yield from [trial()] * 2
