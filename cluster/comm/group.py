"""A group of processes, and the few collectives on small objects that a checkpoint needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from cluster.comm.failure import Failure, ReleasedError

T = TypeVar("T")


class Group(ABC):
    """One sequence of collectives, for one thread at a time.

    Every rank makes the same calls with the same signatures. Ranks that do not get an error that
    names both sides, and no wait is endless.
    """

    rank: int
    size: int
    line: str | None = None  # the user's, where calls are made away from the user's thread

    @abstractmethod
    def gather(self, signature: str, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""

    @abstractmethod
    def scatter(self, signature: str, values: Sequence[T]) -> T:
        """This rank's entry of rank 0's `values`."""

    def broadcast(self, signature: str, value: T) -> T:
        """Rank 0's value."""
        return self.scatter(signature, [value] * self.size)

    def barrier(self, signature: str = "barrier()") -> None:
        self.gather(signature, None)
        self.broadcast(signature, None)

    def leave(self, error: BaseException) -> None:  # noqa: B027
        """This rank makes no more calls, because of `error`. Never raises or waits."""

    def finish(self) -> None:  # noqa: B027
        """Follows the last collective. Never raises."""

    def on_first(self, signature: str, work: Callable[[], T]) -> T:
        """Rank 0 does `work`; every rank gets its result or its error."""
        return _unwrap(self.broadcast(signature, self.attempt(work) if self.rank == 0 else None))

    def deal(self, signature: str, work: Callable[[], Sequence[T]]) -> T:
        """Rank 0 does `work`; each rank gets its own entry of the result, or the error."""
        outcome = self.attempt(work) if self.rank == 0 else []
        entries: Sequence[T | Failure]
        entries = [outcome] * self.size if isinstance(outcome, Failure) else outcome
        return _unwrap(self.scatter(signature, entries))  # type: ignore[return-value]

    def on_every(self, signature: str, work: Callable[[], T]) -> T:
        """Each rank does `work`. If any fails, all raise the error of the lowest that did."""
        outcome = self.attempt(work)
        failures = self.gather(signature, outcome if isinstance(outcome, Failure) else None)
        if (first := self.broadcast(signature, next(filter(None, failures), None))) is not None:
            raise first.original()
        return outcome  # type: ignore[return-value]

    def attempt(self, work: Callable[[], T]) -> T | Failure:
        """The result of `work`, or its error in a form that can be sent."""
        try:
            return work()
        except ReleasedError:
            raise
        except Exception as error:
            return Failure.of(error, self.rank)


class Solo(Group):
    """This process alone."""

    rank, size = 0, 1

    def gather(self, signature: str, value: T) -> list[T]:
        return [value]

    def scatter(self, signature: str, values: Sequence[T]) -> T:
        return values[0]


def without_failures(outcomes: Sequence[T | Failure]) -> list[T]:
    """The outcomes of `attempt`, or else the first error among them."""
    return [_unwrap(each) for each in outcomes]


def _unwrap(outcome: T | Failure | None) -> T:
    if isinstance(outcome, Failure):
        raise outcome.original()
    return outcome  # type: ignore[return-value]
