"""What the driver prepares while an attempt runs: standbys, and room for more hosts."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from cluster.job.reservation import Reservation
from cluster.job.worker_pool import WorkerPool
from cluster.runtime.snapshot_store import SnapshotStore

log = logging.getLogger("podslice")
_START_SECONDS = 2.0  # in which the program's own start has the processors to itself
_POLL_SECONDS = 0.2
_WARMING_SECONDS = 15.0  # the most that growth waits for standbys


class Preparations:
    """`grows_to` is set once the job can go on with that many hosts."""

    def __init__(
        self,
        reservation: Reservation,
        pool: WorkerPool,
        snapshots: SnapshotStore,
        workers: Sequence[Any],
        needs_standbys: bool,
    ) -> None:
        self.grows_to: int | None = None
        self._reservation, self._pool, self._snapshots = reservation, pool, snapshots
        self._workers, self._needs_standbys = workers, needs_standbys
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._prepare, name="podslice-standby", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_WARMING_SECONDS)

    def _prepare(self) -> None:
        reservation = self._reservation
        with suppress(RayError):  # the next attempt meets the same fault, and reports it
            if self._is_open(_START_SECONDS) and self._needs_standbys:
                self._pool.stand_by(reservation.bundles, self._workers)
            # Only a program that takes snapshots can be moved, so only then is more held for it.
            while reservation.may_grow and self._is_open(_POLL_SECONDS):
                if self._snapshots.last is not None and reservation.grow(self._is_open):
                    self._await(self._pool.stand_by(reservation.bundles, self._workers))
                    self.grows_to = len(reservation.bundles)
                    return

    def _await(self, calls: list[Any]) -> None:
        deadline = time.monotonic() + _WARMING_SECONDS
        while calls and time.monotonic() < deadline and self._is_open(_POLL_SECONDS):
            calls = ray.wait(calls, num_returns=len(calls), timeout=0)[1]

    def _is_open(self, pause: float) -> bool:
        return not self._closing.wait(pause) and ray.is_initialized()
