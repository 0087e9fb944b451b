"""Reads all of a checkpoint, and finds every fault in it."""

from collections import defaultdict
from dataclasses import dataclass, field

from cluster.checkpoint.pieces.data_in import file_at_fault
from cluster.checkpoint.reader import Reader, bytes_of
from cluster.checkpoint.tools.batching import Chunks, Window, read_each, stored_piece
from cluster.checkpoint.tools.listing import FAULTS, Meter, Progress, list_tensors
from cluster.core import errors


@dataclass(frozen=True, slots=True)
class Damage:
    tensor: str | None  # None if the checkpoint does not open
    file: str | None  # None for a gap, which is in no file
    problem: str


@dataclass(slots=True)
class Verdict:
    tensors: int = 0
    damaged: list[Damage] = field(default_factory=list)
    unchecked: list[Damage] = field(default_factory=list)  # of a dtype that podslice cannot read

    def add(self, tensor: str | None, error: errors.Error) -> None:
        faults = self.unchecked if isinstance(error, errors.UnimplementedError) else self.damaged
        faults.append(Damage(tensor, file_at_fault(error), str(error)))


def verify(reader: Reader, progress: Progress | None = None) -> Verdict:
    listing = list_tensors(reader)
    verdict = Verdict(len(listing.tensors) + len(listing.unreadable))
    meter = Meter(listing.tensors.values(), progress)
    for name, error in listing.unreadable.items():
        verdict.add(name, error)
    faults: dict[str, list[errors.Error]] = defaultdict(list)
    pieces = []
    for name in listing.tensors:
        try:
            reader.check_sizes(name)
        except FAULTS as error:
            faults[name].append(error.with_traceback(None))
        pieces += [stored_piece(reader, name, at) for at in range(len(reader.pieces(name)))]

    def check(piece: Window, chunks: Chunks) -> None:
        is_sized = bytes_of(listing.tensors[piece.name]) is not None
        try:
            for values in chunks:
                meter.advance(values.nbytes if is_sized else 0)
        except FAULTS as error:
            faults[piece.name].append(error.with_traceback(None))  # whose frames keep a chunk

    read_each(reader, pieces, check)
    for name in listing.tensors:
        # A missing file fails all of its pieces in the same words.
        for fault in {str(fault): fault for fault in faults.get(name, ())}.values():
            verdict.add(name, fault)
    return verdict
