"""Fills each rank's boxes from a checkpoint: from storage, and from the ranks that read it.

Only rank 0 opens the checkpoint, so all restore the same one. It tells the others what tensors
there are, hears which boxes they want, and gives each a reader for its own share.
"""

import hashlib
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cluster.checkpoint.distributed import kinds
from cluster.checkpoint.distributed.disks import Disks
from cluster.checkpoint.distributed.passing import Inbox, Passing
from cluster.checkpoint.distributed.restore_plan import Duties, RestorePlan, Takers
from cluster.checkpoint.leaves.handler import Target
from cluster.checkpoint.pieces.arena import Arena
from cluster.checkpoint.pieces.threads import sharing_cores
from cluster.checkpoint.reader import Reader, TensorInfo
from cluster.comm.channel import Channel
from cluster.comm.failure import Failure
from cluster.comm.group import Group, without_failures
from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.callers import user_line
from cluster.core.dtypes import Array
from cluster.core.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)

# What a reader can meet when a later save removes or replaces the files that it is reading.
OVERTAKEN = (DataLossError, NotFoundError, FailedPreconditionError, UnavailableError)
MOST_RACES = 100
_PassedOn: TypeAlias = list[tuple[list[int], Takers]]


def outrun(directory: str) -> Error:
    return UnavailableError(
        f"{MOST_RACES} times in a row, the latest checkpoint in {directory} was removed before it "
        "could be read: raise `keep` in the job that saves there"
    )


class Contents(NamedTuple):
    """What a checkpoint holds. A tensor that cannot be described is an error once it is wanted."""

    path: str
    tensors: dict[str, TensorInfo | Error]

    def info(self, name: str) -> TensorInfo:
        if isinstance(info := self.tensors[name], Error):
            raise info
        return info


class Want(NamedTuple):
    stored: str  # the tensor's name in the checkpoint
    target: Target
    dtype: np.dtype[Any]  # of the arrays that are filled


Choose: TypeAlias = Callable[[Contents], Mapping[str, Want]]


class _Request(NamedTuple):
    digest: bytes
    partition: kinds.Partition
    boxes: list[tuple[Box, ...]]  # by kind
    machine: str


class _Share(NamedTuple):
    """What rank 0 tells one rank."""

    duties: Duties
    reader: Reader
    sharers: int  # the ranks on its machine
    is_any_passed_on: bool


class Loader:
    """One restore, on one rank."""

    def __init__(self, group: Group, disks: Disks, noun: str, path: str) -> None:
        self._group, self._disks, self._noun, self._path = group, disks, noun, path
        self._signature = f"restore({path!r})"

    def load(self, choose: Choose) -> dict[str, list[Array]]:
        """For each want, an array for each box, once every checksum has passed on every rank.

        Otherwise all ranks raise alike.
        """
        group, signature = self._group, self._signature
        for _ in range(MOST_RACES):
            with ExitStack() as self._cleanup:
                contents, self._route = group.on_first(signature, self._open)
                share = self._request_all(choose, contents)
                try:
                    return self._read(share)
                except OVERTAKEN:
                    if not group.on_first(signature, partial(self._has_moved_on, contents.path)):
                        raise
        raise outrun(self._path)

    def _open(self) -> tuple[Contents, object]:
        reader, route = self._cleanup.enter_context(self._disks.find(self._path))
        self._reader, tensors = reader, dict[str, TensorInfo | Error]()
        for name in reader.keys():  # noqa: SIM118
            try:
                tensors[name] = reader.info(name)
            except (DataLossError, NotFoundError, UnimplementedError) as error:
                tensors[name] = error.with_traceback(None)
        return Contents(reader.path, tensors), route

    def _has_moved_on(self, found: str) -> bool:
        """Whether the path is a directory whose latest checkpoint is no longer the one found."""
        with suppress(Error), self._disks.find(self._path) as (now, _):
            return now.path != found
        return False

    def _request_all(self, choose: Choose, contents: Contents) -> _Share:
        group, signature = self._group, self._signature
        requests = group.gather(signature, group.attempt(lambda: self._request(choose(contents))))
        self._passed_on: _PassedOn = []
        share = group.deal(signature, lambda: self._plan(requests))
        if share.is_any_passed_on:  # apart, since it is large and the same for all
            self._passed_on = group.broadcast(signature, self._passed_on)
        return share

    def _request(self, wants: Mapping[str, Want]) -> _Request:
        self._keys = sorted(wants)
        self._wants = [wants[key] for key in self._keys]
        partition, firsts = kinds.partition((w.dtype, w.target.holding) for w in self._wants)
        models = [self._wants[first] for first in firsts]
        labels = [f"{w.dtype} {w.target.holding.shape} {w.target.holding.sharding}" for w in models]
        told = (
            self._keys,
            [w.stored for w in self._wants],
            [labels[k] for k in kinds.kinds_in(partition)],
        )
        digest = hashlib.blake2b(ascii(told).encode(), digest_size=16).digest()
        held = [want.target.holding.boxes for want in models]
        return _Request(digest, partition, held, socket.gethostname())

    def _plan(self, outcomes: Sequence[_Request | Failure]) -> list[_Share]:
        answers = [each.message if isinstance(each, Failure) else each.digest for each in outcomes]
        if odd := next((rank for rank, each in enumerate(answers) if each != answers[0]), 0):
            faults = "".join(
                f". {each}" for each in (answers[0], answers[odd]) if type(each) is str
            )
            raise FailedPreconditionError(
                f"{self._noun}s 0 and {odd} asked for different names, types or shardings from "
                f"{self._path}, at {user_line()}: pass the same on every {self._noun}{faults}"
            )
        requests, names = without_failures(outcomes), [want.stored for want in self._wants]
        plan = RestorePlan(self._reader, names, len(requests), isinstance(self._group, Channel))
        numbers = [kinds.kinds_in(request.partition) for request in requests]
        for members in kinds.members(kinds.common(request.partition for request in requests)):
            takers: dict[Box, list[int]] = {}
            for rank, request in enumerate(requests):
                for box in request.boxes[numbers[rank][members[0]]]:
                    takers.setdefault(box, []).append(rank)
            plan.add(members, Takers(takers))
        ranks_on = Counter(request.machine for request in requests)
        self._passed_on = plan.passed_on
        return [
            _Share(
                replace(duties, needs={}),
                self._reader.subset(duties.needs) if rank else self._reader,
                ranks_on[requests[rank].machine],
                bool(plan.passed_on),
            )
            for rank, duties in enumerate(plan.duties)
        ]

    def _read(self, share: _Share) -> dict[str, list[Array]]:
        group, signature = self._group, self._signature
        duties, arrays = share.duties, list[list[Array]]()

        def read_own() -> Reader:
            reading = self._disks.read(share.reader, self._route, group.rank)
            with reading as reader, sharing_cores(share.sharers):
                reader.read_into(self._reads(reader, duties, arrays), cast=True)
            return reader

        reader = group.on_every(signature, partial(self._disks.here, self._path, read_own))
        if self._passed_on:
            assert isinstance(group, Channel)
            inboxes = {
                number: Inbox.of(self._wants[number].stored, takers, holding.boxes, arrays[number])
                for numbers, takers in self._passed_on
                for number in numbers
                for holding in [self._wants[number].target.holding]
            }
            Passing(reader, duties.for_others, inboxes, group).run(signature)
        return dict(zip(self._keys, arrays, strict=True))

    def _reads(
        self, reader: Reader, duties: Duties, arrays: list[list[Array]]
    ) -> Iterator[tuple[str, Box, Array]]:
        """Makes this rank's arrays, and says what it reads into each."""
        pieces = {
            number: duties.for_itself.get(place, [])
            for place, (numbers, _) in enumerate(self._passed_on)
            for number in numbers
        }
        arena, cuts = Arena(), dict[tuple[Any, int], Any]()
        for number, (name, target, dtype) in enumerate(self._wants):
            own = pieces.get(number)
            if (cut := cuts.get(key := (target.holding, id(own) if own else own is None))) is None:
                held = target.holding.boxes
                cut = cuts[key] = list(map(boxes.shape_of, held)), _parts(held, own)
            try:
                arrays.append([arena.empty(shape, dtype) for shape in cut[0]])
            except (MemoryError, ValueError):
                if self._group.rank == 0:  # only it knows every piece, and its error comes first
                    reader.check_sizes(name)  # a damaged index may claim any size
                raise ResourceExhaustedError(
                    f"{name!r}, of shape {target.holding.shape}, does not fit in memory when it is "
                    f"sharded {target.holding.sharding}: split it over more {self._noun}s"
                ) from None
            for at, box, within in cut[1]:
                yield name, box, arrays[-1][at] if within is None else arrays[-1][at][within]


def _parts(held: Sequence[Box], pieces: list[Box] | None) -> list[tuple[int, Box, Any]]:
    """What the boxes take from `pieces`, or else from anywhere, and where in a box it goes."""
    return [
        (at, part, None if part == box else boxes.index(part, box))
        for at, box in enumerate(held)
        for piece in ([box] if pieces is None else pieces)
        if (part := boxes.overlap(piece, box)) is not None
    ]
