"""A group's saves and restores by path: `checkpoint.save`, `.restore` and `.export`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from cluster.checkpoint.distributed.disks import Disks
from cluster.checkpoint.distributed.loading import Loader
from cluster.checkpoint.distributed.renaming import Rename, stored_names
from cluster.checkpoint.distributed.report import SaveReport
from cluster.checkpoint.distributed.restoring import Load, Missing, Options, restore_like
from cluster.checkpoint.distributed.save_group import SaveGroup, as_save_group
from cluster.checkpoint.distributed.save_task import SaveRequest
from cluster.checkpoint.distributed.saver import SaveHandle
from cluster.checkpoint.distributed.snapshot import Snapshot
from cluster.checkpoint.reader import TensorInfo
from cluster.checkpoint.tools import exporting
from cluster.comm.group import Group
from cluster.core import nests
from cluster.core.collector import no_full_collections
from cluster.core.errors import InvalidArgumentError
from cluster.storage.paths import PathLike


def save(
    prefix: PathLike, state: Any = None, *, group: Any = None, timeout: float | None = None
) -> SaveReport:
    """Saves `state` as one bundle, and returns once that is durable. Every rank calls it."""
    ranks = as_save_group(group, timeout)
    with preparing(ranks):
        path = ranks.path_to_save(prefix)
    return _save_and_wait(ranks, SaveRequest(path, ranks.directory_of(path)), state)


def restore(
    path: PathLike,
    like: Any = None,
    *,
    rename: Rename = None,
    cast: bool = False,
    missing: Missing = "error",
    group: Any = None,
    timeout: float | None = None,
) -> Any:
    """A new state of the form of `like`, from any checkpoint at `path`. Every rank calls it.

    `rename` maps a leaf's name to its stored name. With `cast`, a leaf takes its dtype in `like`.
    With `missing="keep"`, a leaf that is not stored keeps its value in `like`.
    """
    ranks = as_save_group(group, timeout)
    with preparing(ranks):
        options = Options(rename, cast, missing)
    return restore_path(ranks, path, like, options)


def export(
    folder: PathLike,
    state: Any = None,
    *,
    rename: Rename = None,
    dtype: Any = None,
    max_shard_size: int = exporting.MAX_SHARD_BYTES,
    group: Any = None,
    timeout: float | None = None,
) -> None:
    """Writes `state` into `folder` as safetensors, as Hugging Face lays them out.

    `rename` maps a leaf's name to its stored name, and floats are stored as `dtype`. Every rank
    calls it.
    """
    ranks = as_save_group(group, timeout)
    with preparing(ranks):
        job = exporting.Export.of(ranks.path_to_save(folder), dtype, max_shard_size)
    request = SaveRequest(os.path.join(job.folder, exporting.SCRATCH), is_scratch=True)
    _save_and_wait(ranks, request, state, rename, job)
    with ranks.saver.observer.saving(), collectives(ranks) as collective:
        convert = partial(ranks.disks.at_home, job.folder, job.run)
        collective.on_first(f"export({job.folder!r})", convert)


@contextmanager
def preparing(ranks: SaveGroup) -> Iterator[None]:
    """For what precedes a call's collectives. If it raises, the call still counts as made."""
    try:
        yield
    except BaseException as error:
        ranks.skip_call(error)
        raise


@contextmanager
def collectives(ranks: SaveGroup) -> Iterator[Group]:
    """For one call on the program's thread."""
    group = ranks.for_call()
    try:
        yield group
    except BaseException as error:
        group.leave(error)
        raise
    finally:
        group.finish()


def start_save(ranks: SaveGroup, request: SaveRequest, state: Any) -> SaveHandle:
    """In the background, from a snapshot that the program cannot change."""
    return _start(ranks, request, partial(_snapshot, ranks, request, state, copies=True))


def restore_path(ranks: SaveGroup, path: PathLike, like: Any, options: Options) -> Any:
    with preparing(ranks):
        ranks.saver.wait()
        source = ranks.path_to_restore(path)
    with ranks.saver.observer.restoring(), collectives(ranks) as group:
        state = restore_from(ranks, group, source, like, options)
    ranks.saver.observer.restored(source, None)
    return state


@no_full_collections()
def restore_from(
    ranks: SaveGroup,
    group: Group,
    path: str,
    like: Any,
    options: Options,
    disks: Disks | None = None,
) -> Any:
    loader = Loader(group, disks or ranks.disks, ranks.noun, path)
    load = Load(path, ranks.rank, loader.load, partial(group.on_every, f"restore({path!r})"))
    if like is None:
        return ranks.restore_default(load, options)
    return restore_like(load, like, ranks.handlers(), options)


@no_full_collections()
def _save_and_wait(
    ranks: SaveGroup,
    request: SaveRequest,
    state: Any,
    rename: Rename = None,
    job: exporting.Export | None = None,
) -> SaveReport:
    taken: list[Snapshot] = []

    def take() -> Snapshot:
        taken.append(snapshot := _snapshot(ranks, request, state, copies=False, rename=rename))
        for name, each in snapshot.tensors.items() if job else ():
            exporting.check(name, TensorInfo(each.holding.shape, each.dtype))
        return snapshot

    try:
        return _start(ranks, request, take).result()
    except KeyboardInterrupt:
        for snapshot in taken:
            snapshot.is_void = True
        raise
    except Exception:
        ranks.saver.drain()  # the error may be an earlier save's, and this one copied nothing
        raise


def _start(ranks: SaveGroup, request: SaveRequest, take: Callable[[], Snapshot]) -> SaveHandle:
    if not request.is_scratch:
        ranks.saver.observer.save_started(request.prefix, request.step)
    with ranks.saver.observer.saving():
        with preparing(ranks):
            ranks.saver.make_way(request)  # first, so that two snapshots never exist at once
        group = ranks.for_save()
        try:
            snapshot = take()
            ranks.join_save(group, request.signature, snapshot)
        except BaseException as error:
            group.leave(error)
            raise
        return ranks.saver.start(group, ranks, snapshot, request)


def leaves_of(ranks: SaveGroup, state: Any, name: str) -> Mapping[str, Any]:
    """Of a state that is to be saved as `name`."""
    open_node = ranks.handlers().open_node
    leaves = ranks.default_state() if state is None else nests.named_leaves(state, open_node)
    if not leaves:
        raise InvalidArgumentError(
            f"there is nothing to save as {name}: pass a `state` that holds at least "
            "one array or number"
        )
    return leaves


def _snapshot(
    ranks: SaveGroup, request: SaveRequest, state: Any, copies: bool, rename: Rename = None
) -> Snapshot:
    leaves = leaves_of(ranks, state, request.prefix)
    renamed = leaves if rename is None else _renamed(leaves, rename)
    return Snapshot(renamed, ranks.handlers(), ranks.saver.pool if copies else None)


def _renamed(leaves: Mapping[str, Any], rename: Rename) -> dict[str, Any]:
    sources: dict[str, str] = {}
    for name, stored in stored_names(leaves, rename).items():
        if (first := sources.setdefault(stored, name)) != name:
            raise InvalidArgumentError(
                f"`rename` gives {stored!r} for both {first!r} and {name!r}: leave one of them out"
            )
    return {stored: leaves[name] for stored, name in sources.items()}
