"""`Checkpointer`: a directory of numbered checkpoints, saved in the background."""

import logging
import math
import operator
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from cluster.checkpoint.calls import collectives, start_save
from cluster.checkpoint.directory.retention import Retention
from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.directory.steps import name_of
from cluster.checkpoint.distributed.renaming import Rename
from cluster.checkpoint.distributed.restoring import Missing, Options
from cluster.checkpoint.distributed.save_group import Standalone, as_save_group
from cluster.checkpoint.distributed.save_task import SaveRequest
from cluster.checkpoint.distributed.saver import SaveHandle
from cluster.checkpoint.resuming import Resume
from cluster.core.errors import InvalidArgumentError
from cluster.storage.paths import PathLike

log = logging.getLogger("podslice")
_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.05, 2.0
_UNCLOSED: "weakref.WeakSet[Standalone]" = weakref.WeakSet()


class Checkpointer:
    """Saves a state every so many steps, keeps some of them, and resumes from the latest.

    It keeps the last `keep`, the multiples of `keep_every`, and the best by `keep_best`, as in
    `{"metric": "loss", "count": 2}`. Without `keep`, it keeps all.

    `group` is the processes that save together: "jax", "torch" or a job's `worker`. By default it
    is the distributed runtime that this process has joined, or else this process alone. All of
    them call `save`, `restore` and `watch`, in one order. `timeout` is how many seconds they wait
    for one that is silent, and for storage that is away.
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
        if isinstance(ranks, Standalone):
            _UNCLOSED.add(ranks)

    @property
    def directory(self) -> str:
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
        step = _as_step(step)
        prefix = os.path.join(self.directory, name_of(step))
        request = SaveRequest(prefix, self._spec, step, self._as_metrics(metrics or {}))
        return start_save(self._ranks, request, state)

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

        That is `(0, like)` if nothing was ever saved here. To resume, `like` must take all that
        was saved; with a `step` or any other option it may take a part. The other options are
        those of `checkpoint.restore`.
        """
        step = step if step is None or step == "best" else _as_step(step)
        is_plain = step is None and rename is None and not cast and missing == "error"
        options = Options(rename, cast, missing, is_exact=is_plain)
        self._ranks.saver.wait()
        with collectives(self._ranks) as group:
            return Resume(self._ranks, group, self._spec, like, options).run(step)

    def steps(self) -> list[int]:
        """The steps that are there, rising, once this process's own save has ended."""
        self._ranks.saver.drain()
        return list(self._ranks.commit("ask", self._spec, "steps"))

    def watch(self, timeout: float | None = None) -> Iterator[int]:
        """Each step that is there or comes, until none has come for `timeout` seconds.

        A step that is removed before its turn is passed over.
        """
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

    def close(self) -> None:
        """Waits for the last save, raises its failure, and leaves the directory to others."""
        try:
            self._ranks.saver.wait()
        except Exception:
            self._ranks.release(self._spec)
            raise
        self._ranks.release(self._spec)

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


def _as_step(step: Any) -> int:
    try:
        if not isinstance(step, bool) and (number := operator.index(step)) >= 0:
            return number
    except TypeError:
        pass
    raise InvalidArgumentError(f"a checkpoint's step is a whole number, not {step!r}")


def _as_number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _in(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def _finish_saves() -> None:
    """A program that ends without `close` still gets its last checkpoint, or hears that not."""
    for ranks in list(_UNCLOSED):
        ranks.saver.settle(is_heard=True)


# `atexit` would be too late: by then Python starts no more threads, and a save needs some.
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_UNCLOSED.clear)
