"""Reads all of a checkpoint, and finds every fault in it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from cluster.checkpoint.pieces.data_in import file_at_fault
from cluster.checkpoint.reader import STREAM_BYTES, Reader, bytes_of
from cluster.checkpoint.tools.listing import FAULTS, Meter, Progress, list_tensors
from cluster.core import errors


@dataclass(frozen=True, slots=True)
class Fault:
    tensor: str | None  # None if the checkpoint does not open
    file: str | None  # None for a gap, which is in no file
    problem: str


@dataclass(slots=True)
class Verdict:
    tensors: int = 0
    damaged: list[Fault] = field(default_factory=list)
    unchecked: list[Fault] = field(default_factory=list)  # of a dtype that podslice cannot read

    def add(self, tensor: str | None, error: errors.Error) -> None:
        faults = self.unchecked if isinstance(error, errors.UnimplementedError) else self.damaged
        faults.append(Fault(tensor, file_at_fault(error), str(error)))


def verify(reader: Reader, progress: Progress | None = None) -> Verdict:
    listing = list_tensors(reader)
    verdict = Verdict(len(listing.tensors) + len(listing.unreadable))
    meter = Meter(listing.tensors.values(), progress)
    for name, error in listing.unreadable.items():
        verdict.add(name, error)
    for name in listing.tensors:
        # A missing file fails all of its pieces in the same words.
        for error in {str(error): error for error in _faults(reader, name, meter)}.values():
            verdict.add(name, error)
    return verdict


def _faults(reader: Reader, name: str, meter: Meter) -> Iterator[errors.Error]:
    try:
        reader.check_sizes(name)
    except FAULTS as error:
        yield error
    is_sized = bytes_of(reader.info(name)) is not None
    for piece in reader.pieces(name):
        try:
            for _, values in reader.stream(name, piece, STREAM_BYTES):
                meter.advance(values.nbytes if is_sized else 0)
        except FAULTS as error:
            yield error.with_traceback(None)  # whose frames would keep a chunk alive
