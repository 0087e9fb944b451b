"""How a save to a store and a restore from it are timed, alike for every contender."""

import os
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec

from bench.gang import Gang
from bench.suite import Contender, seconds_each
from bench.suites.checkpoints.workload import Workload, joined
from bench.suites.distant import BUCKET_URL, DIRECT_PORT


def new_url() -> str:
    return f"{os.environ[BUCKET_URL]}/{uuid.uuid4().hex}"


def nearby() -> Any:
    """The store, without the slow link."""
    scheme = os.environ[BUCKET_URL].partition(":")[0]
    options = {"token": "anon"} if scheme == "gs" else {}
    endpoint = f"http://127.0.0.1:{os.environ[DIRECT_PORT]}"
    return fsspec.filesystem(scheme, endpoint_url=endpoint, use_listings_cache=False, **options)


class Pair(Contender):
    """Two processes that hold the workload by rows, and save it under `url`."""

    inputs: Workload

    def __init__(self, inputs: Workload, folder: Path) -> None:
        super().__init__(inputs, folder)
        self.url = new_url()
        self.gang = self.start()

    @abstractmethod
    def start(self) -> Gang: ...

    def time_save(self) -> float:
        store = nearby()
        for name in store.find(self.url):
            with suppress(FileNotFoundError):
                store.rm_file(name)
        time.sleep(1)  # GCS takes one write a second to a name
        return seconds_each(lambda: self.gang.call("save"), 1)

    def time_restore(self) -> float:
        self.gang.call("before_restore", "rows")
        seconds = seconds_each(lambda: self.gang.call("restore"), 1)
        self.check()
        return seconds

    def check(self) -> None:
        self.inputs.check(joined(self.gang.call("restored")), "rows")

    def close(self) -> None:
        self.gang.close()


class SlowPair(Pair):
    """It takes minutes, so it works once: its warm-up is also its only sample."""

    def __init__(self, inputs: Workload, folder: Path) -> None:
        super().__init__(inputs, folder)
        self._saves, self._restores = _once(super().time_save), _once(super().time_restore)

    def time_save(self) -> float | None:
        return next(self._saves, None)

    def time_restore(self) -> float | None:
        return next(self._restores, None)


def _once(trial: Callable[[], float]) -> Iterator[float]:
    yield from [trial()] * 2
