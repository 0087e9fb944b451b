"""Compares two checkpoints bit for bit, whatever their formats and however they are cut."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from cluster.checkpoint.pieces.threads import run_all
from cluster.checkpoint.reader import Reader, TensorInfo
from cluster.checkpoint.tools import batching
from cluster.checkpoint.tools.batching import Chunks, Window
from cluster.checkpoint.tools.listing import FAULTS, Meter, Progress, list_tensors
from cluster.core import boxes
from cluster.core.dtypes import STRING, Array, Shape
from cluster.storage.files import is_url

T = TypeVar("T")
_BLOCK = 1 << 16  # elements at a time, since widening them takes many times their memory
# These take a byte each, and writers disagree on what fills the rest of it.
_USED_BITS = {"int2": 0x3, "uint2": 0x3, "int4": 0xF, "uint4": 0xF, "float4_e2m1fn": 0xF}


@dataclass(slots=True)
class Change:
    """How the values of a tensor differ."""

    elements: int = 0
    nans: int = 0  # of those, how many are NaN on either side
    largest: int | float | None = None  # absolute, among the others; None if they are no numbers
    largest_at: tuple[int, ...] | None = None


@dataclass(slots=True)
class Comparison:
    identical: int = 0
    only_in_first: list[str] = field(default_factory=list)
    only_in_second: list[str] = field(default_factory=list)
    mismatched: dict[str, tuple[TensorInfo, TensorInfo]] = field(default_factory=dict)
    changed: dict[str, Change] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)

    @property
    def same(self) -> bool:
        lone = self.only_in_first or self.only_in_second
        return not (lone or self.mismatched or self.changed or self.unreadable)


class _Both:
    """The two sides. On stores they are read at once, so that their latencies do not add up."""

    def __init__(self, *readers: Reader) -> None:
        self._readers, self._at_once = readers, all(is_url(each.path) for each in readers)

    def call(self, function: Callable[[Reader], T]) -> list[T]:
        return self._run([partial(function, reader) for reader in self._readers])

    def zip(self, *streams: Chunks) -> Iterator[tuple[Array, Array]]:
        steps = [partial(next, iter(stream), None) for stream in streams]
        while True:
            ours, theirs = self._run(steps)
            if ours is None or theirs is None:
                assert ours is theirs, "both are cut into the same chunks"
                return
            yield ours, theirs

    def _run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        return run_all(tasks) if self._at_once else [task() for task in tasks]


def compare(first: Reader, second: Reader, progress: Progress | None = None) -> Comparison:
    both = _Both(first, second)
    ours, theirs = both.call(list_tensors)
    our_names, their_names = set(first.keys()), set(second.keys())
    found = Comparison(0, sorted(our_names - their_names), sorted(their_names - our_names))
    alike: dict[str, TensorInfo] = {}
    for name in sorted(our_names & their_names):
        if unreadable := ours.unreadable.get(name) or theirs.unreadable.get(name):
            found.unreadable[name] = str(unreadable)
        elif _key(ours.tensors[name]) != _key(theirs.tensors[name]):
            found.mismatched[name] = ours.tensors[name], theirs.tensors[name]
        else:
            alike[name] = ours.tensors[name]
    meter = Meter(alike.values(), progress)
    sides = both.call(partial(_locate, names=alike))
    windows = []
    for name, one, other in zip(alike, *sides, strict=True):
        if isinstance(one, Window) and isinstance(other, Window):
            # Where only one is on a store, its order is the one that counts.
            place = other.place if is_url(second.path) and not is_url(first.path) else one.place
            windows.append(one._replace(place=place, size=max(one.size, other.size)))
        else:
            found.unreadable[name] = one if isinstance(one, str) else str(other)
    for batch in batching.batches(batching.as_stored(windows)):
        _compare_batch(both, batch, found, meter)
    found.changed = dict(sorted(found.changed.items()))
    found.unreadable = dict(sorted(found.unreadable.items()))
    return found


def _locate(reader: Reader, names: Iterable[str]) -> list[Window | str]:
    """Each tensor, or why it cannot be read."""
    located: list[Window | str] = []
    for name in names:
        try:
            located.append(batching.whole_tensor(reader, name))
        except FAULTS as error:
            located.append(str(error))
    return located


def _compare_batch(both: _Both, batch: list[Window], found: Comparison, meter: Meter) -> None:
    sides = both.call(partial(batching.read_batch, batch=batch))
    for window, ours, theirs in zip(batch, *sides, strict=True):
        pairs = both.zip(ours, theirs) if window.is_streamed else zip(ours, theirs, strict=True)
        try:
            change = _compare_values(pairs, boxes.shape_of(window.box), meter)
        except FAULTS as error:
            found.unreadable[window.name] = str(error)
            continue
        if change.elements:
            found.changed[window.name] = change
        else:
            found.identical += 1


def _key(info: TensorInfo) -> tuple[object, ...]:
    return info.shape, str(info.dtype)  # NumPy would try to make a dtype of an Opaque


def _compare_values(pairs: Iterable[tuple[Array, Array]], shape: Shape, meter: Meter) -> Change:
    change, done = Change(), 0
    for ours, theirs in pairs:
        ours, theirs = ours.reshape(-1), theirs.reshape(-1)
        if ours.dtype == STRING:
            change.elements += int(np.count_nonzero(ours != theirs))
            continue
        for start in range(0, ours.size, _BLOCK):
            left, right = ours[start : start + _BLOCK], theirs[start : start + _BLOCK]
            if not (places := _differing(left, right)).size:
                continue
            with np.errstate(invalid="ignore"):  # a signalling NaN
                numbers = ~(np.isnan(left[places]) | np.isnan(right[places]))
            change.elements += places.size
            change.nans += places.size - int(np.count_nonzero(numbers))
            if (places := places[numbers]).size:
                distances = _distances(left[places], right[places])
                worst = int(distances.argmax())
                if change.largest is None or distances[worst].item() > change.largest:
                    change.largest = distances[worst].item()
                    at = np.unravel_index(done + start + places[worst], shape)
                    change.largest_at = tuple(map(int, at))
        done += ours.size
        meter.advance(ours.nbytes)
    return change


def _differing(left: Array, right: Array) -> Array:
    """The positions at which the bits differ."""
    word = f"u{min(left.itemsize, 8)}"
    flipped = left.view(word) ^ right.view(word)
    if left.itemsize > 8:
        flipped = flipped[::2] | flipped[1::2]
    if used := _USED_BITS.get(left.dtype.name):
        flipped &= used
    return np.flatnonzero(flipped != 0)


def _distances(left: Array, right: Array) -> Array:
    """Exact for integers, even where a float64 could not tell them apart."""
    distances: Array
    if "int" in left.dtype.name or left.dtype == bool:
        wide = np.uint64 if left.dtype == np.uint64 else np.int64
        left, right = left.astype(wide), right.astype(wide)
        high, low = np.maximum(left, right), np.minimum(left, right)
        distances = high.view(np.uint64) - low.view(np.uint64)
        return distances
    floats = np.complex128 if left.dtype.kind == "c" else np.float64
    ours, theirs = left.astype(floats).view(np.float64), right.astype(floats).view(np.float64)
    with np.errstate(all="ignore"):
        # A complex number may differ in one part while the other is the same infinity.
        distances = np.abs(np.where(ours == theirs, 0.0, ours - theirs).view(floats))
    return distances
