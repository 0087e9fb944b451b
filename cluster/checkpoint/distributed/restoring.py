"""A restore into the form of `like`: which stored tensor each leaf takes, and as what."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from cluster.checkpoint.distributed.loading import Choose, Contents, Want
from cluster.checkpoint.distributed.renaming import (
    Rename,
    as_seen,
    likely_rename,
    stored_name,
    stored_names,
)
from cluster.checkpoint.leaves import plain_values
from cluster.checkpoint.leaves.handler import Target
from cluster.checkpoint.leaves.matching import Match
from cluster.checkpoint.leaves.registry import Handlers
from cluster.core import dtypes, nests, wording
from cluster.core.dtypes import STRING, Array
from cluster.core.errors import InvalidArgumentError, Naming, NotFoundError, UnimplementedError
from cluster.layout.choose import ShardingRules

log = logging.getLogger("podslice")
Missing: TypeAlias = Literal["error", "keep"]


class MismatchError(NotFoundError):
    """The checkpoint is sound, but lacks a name that the program asks for."""


@dataclass(frozen=True, slots=True)
class Options:
    rename: Rename = None
    cast: bool = False
    missing: Missing = "error"
    is_exact: bool = False  # whether the checkpoint may hold nothing that is not asked for
    sharding: ShardingRules = None  # of a job's named variables

    def __post_init__(self) -> None:
        if self.missing not in get_args(Missing):
            raise InvalidArgumentError(f'`missing` is "error" or "keep", not {self.missing!r}')


@dataclass(frozen=True, slots=True)
class Load:
    """A rank's way to one checkpoint. Both calls are collective."""

    path: str
    rank: int
    read: Callable[[Choose], dict[str, list[Array]]]
    on_every: Callable[[Callable[[], Any]], Any]


class Selection:
    """The stored tensors that one restore takes, and what it has to say of the rest."""

    def __init__(self, contents: Contents, options: Options) -> None:
        self.path, self._contents, self._options = contents.path, contents, options
        self.wants: dict[str, Want] = {}
        self._cast: list[str] = []
        self._kept: list[str] = []
        self._unread: list[str] = []

    def check_names(
        self, stored: Mapping[str, str], required: Collection[str], read: Collection[str]
    ) -> None:
        """`stored` has every leaf's name in the checkpoint, and `read` the names that are taken."""
        there = self._contents.tensors
        absent = sorted(name for name in stored if stored[name] not in there)
        lacks = [stored[name] for name in absent if name in required]
        others = sorted(there.keys() - {stored[name] for name in required})
        if lacks and self._options.missing == "error":
            rename = likely_rename(lacks, others) if self._options.rename is None else None
            cure = f"try rename={rename}" if rename else "restore under the names that were saved"
            raise MismatchError(
                f"{self.path} lacks {wording.some(lacks)}"
                + (f", but holds {wording.some(others or sorted(there))}" if there else "")
                + f': {cure}, or pass missing="keep" to leave what it lacks as it is'
            )
        if self._options.is_exact and required and others:
            raise InvalidArgumentError(
                f"{self.path} also holds {wording.some(others)}, which the program has not "
                "declared: declare it before restoring, or use another checkpoint directory. "
                "To read a part of a checkpoint, name its `step`"
            )
        self._kept, self._unread = absent, sorted(there.keys() - set(read))

    def add(self, name: str, stored: str, target_of: Callable[[Any, Any], Target]) -> None:
        """`target_of` takes the stored shape and dtype."""
        info = self._contents.info(stored)
        if not isinstance(dtype := info.dtype, np.dtype):
            raise UnimplementedError(
                f"{stored!r} in {self.path} is a {dtype}, which only TensorFlow can restore"
            )
        with Naming("restore", name):
            target = target_of(info.shape, dtype)
        shape, wanted = target.holding.shape, target.dtype
        is_castable = STRING not in (dtype, wanted) and shape == info.shape
        if (shape, wanted) == (info.shape, dtype):
            self.wants[name] = Want(stored, target, wanted)
        elif is_castable and self._options.cast:
            rounds = dtypes.is_float(wanted) and dtype.kind != "c"
            self.wants[name] = Want(stored, target, wanted if rounds else dtype)
            self._cast.append(name)
        elif is_castable and plain_values.may_be_python_number(info.shape, dtype):
            self.wants[name] = Want(stored, target, dtype)
        else:
            cure = "pass cast=True" if is_castable else "restore another checkpoint"
            raise InvalidArgumentError(
                f"{stored!r} is {dtypes.name_of(dtype)}{list(info.shape)} in {self.path}, but "
                f"{dtypes.name_of(wanted)}{list(shape)} here: declare it as it was saved, or {cure}"
            )

    def convert(self, load: Load, arrays: dict[str, list[Array]]) -> None:
        """The casts that must not change a value. One rank alone may hold a value that would."""

        def cast() -> None:
            for name in pending:
                dtype = self.wants[name].target.dtype
                with Naming("restore", name):
                    arrays[name] = [
                        _exactly(each, dtype, self._options.cast) for each in arrays[name]
                    ]

        if pending := [
            name for name, want in self.wants.items() if want.dtype != want.target.dtype
        ]:
            load.on_every(cast)

    def tell(self) -> None:
        if self._kept:
            log.warning(
                "%s lacks %s, so those keep their values", self.path, wording.some(self._kept)
            )
        if self._cast:
            log.info("cast %s from the dtypes in %s", wording.some(self._cast), self.path)
        if self._unread:
            log.info("%s also holds %s, left unread", self.path, wording.some(self._unread))


def restore_like(load: Load, like: Any, handlers: Handlers, options: Options) -> Any:
    """A new nest. Nothing in `like` changes unless all of it can be restored."""
    declared = nests.named_leaves(like, handlers.open_node)
    made: list[tuple[Match, Selection]] = []

    def choose(contents: Contents) -> Mapping[str, Want]:
        whole = handlers.complete(
            like, list(contents.tensors), partial(stored_name, rename=options.rename)
        )
        leaves = declared if whole is like else nests.named_leaves(whole, handlers.open_node)
        stored = stored_names(leaves, options.rename)
        seen = as_seen(contents.tensors, stored)
        match = Match(whole, leaves, seen, handlers.open_node, options.missing == "error")
        stored = {name: seen.get(name) or stored[name] for name in match.leaves}
        selection = Selection(contents, options)
        selection.check_names(stored, stored, stored.values())
        for name, leaf in match.leaves.items():
            if name in seen:
                selection.add(name, seen[name], partial(handlers.of(leaf).target, leaf))
        made[:] = [(match, selection)]
        return selection.wants

    arrays = load.read(choose)
    [(match, selection)] = made
    selection.convert(load, arrays)
    values, fills = dict(match.leaves), []
    for name, want in selection.wants.items():
        handler = handlers.of(leaf := values[name])
        with Naming("restore", name):
            built = handler.build(leaf, want.target, arrays.pop(name))
        if (fill := handler.filler(leaf)) is None:
            values[name] = built
        else:
            fills.append(partial(fill, built))
    result = match.build(values)
    for each in fills:  # last, so that a refusal changes no variable
        each()
    if load.rank == 0:
        selection.tell()
    return result


def _exactly(array: Array, dtype: np.dtype[Any], may_cast: bool) -> Array:
    if may_cast:
        with np.errstate(all="ignore"):
            cast = (array if dtype.kind == "c" else array.real).astype(dtype)
        if np.array_equal(cast, array):
            return cast
        raise InvalidArgumentError(
            f"it holds {array.dtype} values that {dtype} cannot: restore it as {array.dtype}"
        )
    if (scalar := plain_values.cast_exactly(array, dtype)) is None:
        raise InvalidArgumentError(
            f"it was saved as the {array.dtype} {array}, which {dtype} cannot stand for: "
            f"put a Python number in `like`, or a {array.dtype}"
        )
    return scalar
