"""The state of one host during one call of `job.run`."""

from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from cluster.checkpoint.distributed.saver import Saver
from cluster.comm.channel import Channel
from cluster.core.errors import FailedPreconditionError

MAIN, SAVES, SNAPSHOTS = "main", "saves", "snapshots"


@dataclass(slots=True)
class Run:
    """One call of the user's function on one host, with its channels and save threads."""

    number: int
    channels: dict[str, Channel]
    saver: Saver
    snapshotter: Saver
    thread: int | None  # the thread that runs the user's function, while it does
    declared: set[str] = field(default_factory=set)  # variables that this run made or restored
    listens: bool = False  # whether it has called should_stop
    has_stopped: bool = False  # whether that has been true

    def end_saves(self) -> list[Future[None]]:
        """Take no more. A host that still starts one then gets an error, not a hang."""
        savers = {SAVES: self.saver, SNAPSHOTS: self.snapshotter}
        return [saver.end(self.channels[name].end) for name, saver in savers.items()]


class CurrentRun:
    """What outlives a run, such as the mesh device, reaches the present one through this."""

    def __init__(self, shares_memory: bool) -> None:
        self.shares_memory = shares_memory  # with the other hosts
        self.run: Run | None = None
        self.asked_to_stop = False

    def get(self) -> Run:
        if self.run is None:
            raise FailedPreconditionError("this needs every host, so call it inside job.run")
        return self.run

    def exchange(
        self, signature: str, sends: Mapping[int, Any], sources: Collection[int]
    ) -> dict[int, Any]:
        return self.get().channels[MAIN].exchange(signature, sends, sources)
