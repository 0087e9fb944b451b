"""Whoever is told of a rank's saves and restores. By default nobody is."""

from contextlib import AbstractContextManager, nullcontext

from cluster.checkpoint.distributed.report import SaveReport


class Observer:
    def saving(self) -> AbstractContextManager[None]:
        """Around whatever blocks the caller for a save. These may nest."""
        return nullcontext()

    def restoring(self) -> AbstractContextManager[None]:
        return nullcontext()

    def save_started(self, prefix: str, step: int | None) -> None:
        return

    def shards_written(self) -> None:
        """On the save thread. The commit waits for it."""

    def saved(self, report: SaveReport, step: int | None) -> None:
        return

    def restored(self, prefix: str | None, step: int | None) -> None:
        """With no prefix, the directory had no checkpoint."""

    def watching(self, directory: str) -> None:
        return
