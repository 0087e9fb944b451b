"""`Checkpointer`: a directory of numbered checkpoints, saved in the background."""

import math
import operator
import os
import reprlib
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from cluster.checkpoint.calls import collectives, leaves_of, preparing, start_save
from cluster.checkpoint.directory.preflight import Stage
from cluster.checkpoint.directory.retention import Retention
from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.directory.steps import name_of
from cluster.checkpoint.distributed.readiness import check_storage
from cluster.checkpoint.distributed.renaming import Rename
from cluster.checkpoint.distributed.restoring import Missing, Options
from cluster.checkpoint.distributed.save_group import Standalone, as_save_group
from cluster.checkpoint.distributed.save_task import SaveRequest
from cluster.checkpoint.distributed.saver import SaveHandle
from cluster.checkpoint.resuming import Resume
from cluster.checkpoint.snapshots import catalog
from cluster.checkpoint.snapshots.taking import SnapshotGroup
from cluster.checkpoint.unclosed import DirectoryUse
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.storage.paths import PathLike

_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.05, 2.0


class Checkpointer:
    """Saves a state every so many steps, keeps some of them, and resumes from the latest.

    It keeps the last `keep`, the multiples of `keep_every`, and the best by `keep_best`, as in
    `{"metric": "loss", "count": 2}`. Without `keep`, it keeps all. `may_change` names what may
    differ from the job that wrote the directory. Outside a job there is no program and no args, so
    to save in a job's directory, list "program" and each of its args.

    `group` is the processes that save together: "jax", "torch", "alone" or a job's `worker`. By
    default it is the distributed runtime that this process has joined, or else this process alone.
    All of them call `save`, `restore` and `watch`, in one order. `timeout` is how many seconds they
    wait for one that is silent, and for storage that is away or hangs.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: Mapping[str, Any] | None = None,
        may_change: Iterable[str] = (),
        group: Any = None,
        timeout: float | None = None,
    ) -> None:
        retention = Retention.of(keep, keep_every, keep_best)
        self._ranks = ranks = as_save_group(group, timeout)
        allowed = (may_change,) if isinstance(may_change, str) else tuple(may_change)
        path = ranks.path_to_save(directory)
        self._spec = DirectorySpec(path, replace(ranks.owner, may_change=allowed), retention)
        self._lock = threading.RLock()  # a signal handler may save or close
        self._use: DirectoryUse | None = None  # a job ends its saves and its lease by itself
        if isinstance(ranks, Standalone):
            self._use = DirectoryUse(self, ranks, self._spec, self._lock)

    @property
    def directory(self) -> str:
        """The absolute path or URL of the directory."""
        return self._spec.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:  # that error comes first
            self._ranks.saver.settle(is_heard=self._ranks.rank == 0)
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpointer of {self.directory}>"

    def save(
        self, step: int, state: Any = None, *, metrics: Mapping[str, Any] | None = None
    ) -> SaveHandle:
        """Starts saving `state` as `ckpt-STEP`, once the last save has ended.

        The program may change or donate `state` at once. `metrics` are numbers for `keep_best`.
        In a job, the state is by default the named variables.
        """
        with preparing(self._ranks):
            step, numbers = _as_step(step), {} if metrics is None else self._as_metrics(metrics)
        request = SaveRequest(
            os.path.join(self.directory, name_of(step)), self._spec, step, numbers
        )
        with self._lock:
            if self._use is not None:
                self._use.take_over()
            if isinstance(self._ranks, SnapshotGroup):
                self._ranks.outdate_snapshots(self.directory, step)
            return start_save(self._ranks, request, state)

    def snapshot(self, step: int, state: Any = None) -> bool:
        """Keeps `state` in the cluster's memory, where `restore` finds it after a restart.

        It is cheap enough for every step. If the last one is still in flight, it does nothing and
        returns False, on all hosts alike. The newest is saved when the job ends.
        """
        if not isinstance(ranks := self._ranks, SnapshotGroup):
            raise FailedPreconditionError(
                "a snapshot needs a podslice job, whose memory outlives this process: "
                "use worker.checkpoints there, and `save` here"
            )
        step = _as_step(step)
        return ranks.take_snapshot(self._spec, step, leaves_of(ranks, state, catalog.name_of(step)))

    def restore(
        self,
        like: Any = None,
        *,
        step: int | Literal["best"] | None = None,
        rename: Rename = None,
        cast: bool = False,
        missing: Missing = "error",
    ) -> tuple[int, Any]:
        """A step, and a new state of the form of `like`. By default it is the latest sound one.

        That may be a snapshot, and is `(0, like)` if nothing was ever saved here: test for that
        with `state is like`, since a step may be 0. A `step` that is named never falls back. To
        resume, `like` must take all that was saved; with a `step` or any other option it may take a
        part. The other options are those of `checkpoint.restore`.
        """
        with preparing(self._ranks):
            if not (step is None or (isinstance(step, str) and step == "best")):
                step = _as_step(step, ', or "best"')
            is_plain = step is None and rename is None and not cast and missing == "error"
            options = Options(rename, cast, missing, is_exact=is_plain)
            self._ranks.saver.wait()
        with self._ranks.saver.observer.restoring(), collectives(self._ranks) as group:
            restored = Resume(self._ranks, group, self._spec, like, options).run(step)
            if step is None:
                stage = Stage.RESUMED if is_plain else Stage.READ_PART
                check_storage(self._ranks, group, self._spec, stage)
            return restored

    def steps(self) -> list[int]:
        """The steps that are there, rising, once this process's own save has ended.

        It reads no tensor, so one may still prove damaged.
        """
        self._ranks.saver.drain()
        return list(self._ranks.commit("ask", self._spec, "steps"))

    def watch(self, timeout: float | None = None) -> Iterator[int]:
        """Each step that is there or comes, until none has come for `timeout` seconds.

        A step that is removed before its turn is passed over.
        """
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise InvalidArgumentError(f"`timeout` is a number of seconds or None, not {timeout!r}")
        self._ranks.saver.observer.watching(self.directory)
        return self._watch(timeout)

    def close(self) -> None:
        """Waits for the last save, raises its failure, and leaves the directory to others."""
        with self._lock:
            try:
                self._ranks.saver.wait()
            except Exception:
                self._ranks.release(self._spec)
                raise
            self._ranks.release(self._spec)

    def _check_at_start(self) -> None:
        """A job calls this before its first program."""
        with collectives(self._ranks) as group:
            check_storage(self._ranks, group, self._spec, Stage.START)

    def _watch(self, timeout: float | None) -> Iterator[int]:
        given: set[int] = set()
        deadline, pause = _in(timeout), _POLL_SECONDS

        def look() -> tuple[int | None, float]:
            step = next((step for step in self.steps() if step not in given), None)
            return step, deadline - time.monotonic()

        while True:
            with collectives(self._ranks) as group:
                step, left = Resume(self._ranks, group, self._spec).patiently(
                    partial(group.on_first, f"watch({self.directory!r})", look)
                )
            if step is not None:
                given.add(step)
                yield step
                deadline, pause = _in(timeout), _POLL_SECONDS
            elif left <= 0:
                return
            else:
                time.sleep(min(pause, left))
                pause = min(2 * pause, _LONGEST_POLL_SECONDS)

    def _as_metrics(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        try:
            numbers = {str(name): _as_number(value) for name, value in metrics.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise InvalidArgumentError(
                f"`metrics` maps names to single numbers, as in {{'loss': 0.31}}: {error}"
            ) from None
        ranking = self._spec.retention.ranking
        if numbers and ranking is not None and ranking.metric not in numbers:
            raise InvalidArgumentError(
                f"keep_best goes by {ranking.metric!r}, but `metrics` has only {list(numbers)}: "
                "add it, or leave `metrics` out of a save that is not to be ranked"
            )
        return numbers


def _as_step(step: Any, or_else: str = "") -> int:
    try:
        if not isinstance(step, bool) and (number := operator.index(step)) >= 0:
            return number
    except TypeError:
        pass
    raise InvalidArgumentError(
        f"a checkpoint's step is a whole number{or_else}, not {reprlib.repr(step)}"
    )


def _as_number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _in(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds
