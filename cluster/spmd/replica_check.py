"""Finds arrays that must be equal on all hosts, and are not. It adds no message to a collective.

Two things ride on the message that each host sends to the next one in every collective:

- A tally of the plain arrays that entered the mesh since the last, by the user's line. Only lines
  that both hosts ran in step are compared, since one host alone may compute with a replicated
  tensor, as it does to print a loss.
- The lineage of the tensor that the collective moves: a digest of every plain array that it was
  computed from. This finds what the tally lets pass, as soon as that can affect another host.
"""

import os
import pickle
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cluster.checkpoint.pieces.checksum import fingerprint
from cluster.comm.communicator import Communicator
from cluster.core import dtypes
from cluster.core.callers import user_line
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager import Tensor

CURE = (
    "Every host must pass the same values: give random numbers a seed, or use "
    "worker.distribute_local for data that each host has for itself"
)
_MAX_LINES = 1024  # beyond them, only the lineage tells
_REMEMBERED_FROM_BYTES = 1 << 16


class Tally(NamedTuple):
    """A count and a checksum of the plain arrays that one source line passed.

    The plain arrays of one line. Sums, since the order of a loop over a set is each host's.
    """

    arrays: int
    turns: int  # the sum of their places among the plain arrays of all lines
    digest: int
    first: str  # a dtype and a shape


Tallies: TypeAlias = dict[tuple[str, str], Tally]  # by what the arrays were, and by line


@dataclass(frozen=True, slots=True)
class Digests:
    """What one host tells another, for the two to be compared."""

    tallies: Tallies
    suspect: str | None = None  # an earlier line that differed, though the hosts were not in step

    def differing(self, other: "Digests", in_step: bool) -> str | None:
        """The first line at which the two hosts passed as many arrays, with other values."""
        for (what, line), ours in self.tallies.items():
            theirs = other.tallies.get((what, line))
            if theirs is None or theirs.arrays != ours.arrays or theirs.digest == ours.digest:
                continue
            if not in_step or theirs.turns == ours.turns:
                return f"{what} ({ours.first}) at {line}"
        return None

    def explain(self, other: "Digests") -> str:
        return f"{self.cause(other)}. {CURE}"

    def cause(self, other: "Digests") -> str:
        """The likeliest reason why two hosts' lineages differ."""
        if found := self.suspect or other.suspect or self.differing(other, in_step=False):
            return f"comes from values that differ, probably {found}"
        for ours, theirs in ((self.tallies, other.tallies), (other.tallies, self.tallies)):
            for what, line in reversed(ours):
                if (what, line) not in theirs:
                    return f"comes from values that only one host used, perhaps {what} at {line}"
        return "comes from values that differ, or that only one host used"


class _Rider(NamedTuple):
    """It travels as bytes at the end of a list of arrays, which a transport sends fastest."""

    tallies: Mapping[tuple[str, str], Sequence[Any]]
    lineage: int | None
    variables: Mapping[str, int]
    is_list: bool  # whether the rest of the list is the payload, or else holds it


class _Thread(threading.local):
    lineage: int | None = None  # of the op or the gather under way


class ReplicaCheck:
    """A communicator that compares neighbours. If any two hosts differ, two neighbours do."""

    def __init__(self, link: Communicator, host: int, count: int) -> None:
        self._link, self._host = link, host
        self._next, self._previous = (host + 1) % count, (host - 1) % count
        self.is_needed = count > 1
        self.thread = _Thread()
        self._digests: dict[int, int] = {}  # of large tensors that are alive, by id
        self.reset()

    def reset(self) -> None:
        """Forget what was noted: it has been reported, or belongs to a run that is over."""
        self._lines: dict[tuple[str, str], list[Any]] = {}
        self._turn = 0
        self._suspect: str | None = None
        self.assigned: set[str] = set()  # the names of variables

    def note(self, what: str, digest: int, dtype: Any, shape: Shape) -> int:
        """Count values that every host must have alike. Returns their lineage."""
        digest = hash((digest, dtype.itemsize, ord(dtype.kind), shape))
        self._turn += 1
        if (tally := self._lines.get(key := (what, _without_folder(user_line())))) is None:
            if len(self._lines) < _MAX_LINES:
                self._lines[key] = [1, self._turn, digest, _type_name(dtype, shape)]
        else:
            tally[:3] = tally[0] + 1, tally[1] + self._turn, tally[2] + digest
        return digest

    def note_tensor(self, what: str, tensor: Tensor) -> int:
        """`note`, for a tensor off the mesh. It never changes, so a large one is read once."""
        array: Array = tensor.payload if tensor._owner is None else tensor.numpy()
        if array.nbytes < _REMEMBERED_FROM_BYTES:
            digest = fingerprint(array)
        elif (key := id(tensor)) in self._digests:
            digest = self._digests[key]
        else:
            digest = self._digests[key] = fingerprint(array)
            weakref.finalize(tensor, self._digests.pop, key, None)
        return self.note(what, digest, array.dtype, array.shape)

    def report(self) -> Digests:
        return _report(self._lines, self._suspect)

    def exchange(
        self,
        signature: str,
        sends: Mapping[int, Any],
        sources: Collection[int],
        variables: Mapping[str, int] | None = None,
    ) -> dict[int, Any]:
        """With `variables`, their lineages by name, those that were assigned are compared too."""
        if not self.is_needed:
            return self._link.exchange(signature, sends, sources)
        lines, self._lines, self._turn = self._lines, {}, 0
        assigned = {name: variables[name] for name in sorted(self.assigned)} if variables else {}
        payload, previous = sends.get(self._next), self._previous
        is_list = type(payload) is list
        own = pickle.dumps((lines, self.thread.lineage, assigned, is_list))
        items: Any = payload if is_list else [] if payload is None else [payload]
        sends = {**sends, self._next: [*items, np.frombuffer(own, np.uint8)]}
        heard = self._link.exchange(
            signature, sends, sources if previous in sources else [*sources, previous]
        )
        *items, last = heard[previous]
        if (theirs := last.tobytes()) != own:
            rider = _Rider(*pickle.loads(theirs))
            self._compare(signature, _report(lines, self._suspect), rider, variables or {})
            is_list = rider.is_list
        if previous in sources:
            heard[previous] = items if is_list else next(iter(items), None)
        else:
            del heard[previous]
        return heard

    def _compare(
        self, signature: str, ours: Digests, rider: _Rider, variables: Mapping[str, int]
    ) -> None:
        theirs, lineage = _report(rider.tallies, None), self.thread.lineage
        odd = [name for name, each in rider.variables.items() if variables.get(name, each) != each]
        if found := ours.differing(theirs, in_step=True):
            problem = f"they passed different values as {found}"
        elif None not in (lineage, rider.lineage) and lineage != rider.lineage:
            problem = f"the tensor in {signature}, at {user_line()}, {ours.cause(theirs)}"
        elif odd:
            problem = f"the variable {min(odd)!r} {ours.cause(theirs)}"
        else:
            self._suspect = self._suspect or ours.differing(theirs, in_step=False)
            return
        self.reset()
        low, high = sorted((self._previous, self._host))
        raise InvalidArgumentError(f"hosts {low} and {high} disagree: {problem}. {CURE}")


def _report(lines: Mapping[tuple[str, str], Sequence[Any]], suspect: str | None) -> Digests:
    return Digests({key: Tally(*tally) for key, tally in lines.items()}, suspect)


# Each node unpacks the user's code into a folder of its own.
_without_folder = lru_cache(maxsize=_MAX_LINES)(os.path.basename)


@lru_cache(maxsize=_MAX_LINES)
def _type_name(dtype: Any, shape: Shape) -> str:
    return f"{dtypes.name_of(dtype)}{list(shape)}"
