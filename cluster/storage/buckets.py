"""What an object store must do, and the retries that every kind of store shares."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from cluster.core import errors
from cluster.storage.parts import Part

T = TypeVar("T")

ABSENT = ""  # the version of an object that does not exist
ATTEMPTS = 9
FIRST_PAUSE_SECONDS = 0.1  # it doubles, to about 25 s in all
REQUEST_SECONDS = 300  # a request that takes longer is dropped; no retry starts later than this


class ReplacedError(errors.FailedPreconditionError):
    """An object changed while it was being read."""


class UnsureError(errors.UnavailableError):
    """A write was repeated, and met an object that may have come before or after it."""


def replaced(url: str) -> ReplacedError:
    return ReplacedError(f"{url} changed after it was opened: reopen it")


class Stat(NamedTuple):
    size: int
    version: str


class Transfer(Protocol):
    """An object on its way up. Nothing of it is visible before `complete`."""

    @property
    def parallel(self) -> bool:
        """Whether parts may be sent at once, and so out of order."""

    def send(self, number: int, part: Part) -> None: ...

    def complete(self) -> None: ...

    def abort(self) -> None: ...


class Buckets(Protocol):
    """Objects by URL.

    A write with `expected` happens only if the object has that version, and else raises
    AlreadyExistsError. After any other error it may have happened or not.
    """

    def stat(self, url: str) -> Stat | None: ...

    def get(self, url: str, start: int, stop: int, version: str) -> bytes:
        """Raises ReplacedError if the object has another version by now."""

    def put(self, url: str, content: "bytes | Part", expected: str | None) -> str:
        """Writes atomically, and gives the new version."""

    def start(self, url: str, expected: str | None) -> Transfer: ...

    def names(self, directory: str, first_only: bool = False) -> list[str]:
        """The objects and folders right under `directory`."""

    def delete(self, url: str) -> None:
        """Also drops what dead writers had sent of it. A missing object is no error."""


@dataclass(frozen=True, slots=True)
class Failure:
    """What a client's exception means."""

    kind: type[errors.Error]
    cure: str
    transient: bool = False


UNREACHABLE = Failure(errors.UnavailableError, "check the endpoint and the network", True)
TOO_SLOW = Failure(errors.DeadlineExceededError, "check the endpoint and the network", True)
MISSING = Failure(errors.NotFoundError, "check the path, and that every file was copied")
CONFLICT = Failure(errors.AlreadyExistsError, "another writer has it, so use another name")
NO_RIGHT = Failure(errors.FailedPreconditionError, "check the credentials and their permissions")
NO_SPACE = Failure(errors.ResourceExhaustedError, "free some space, or save elsewhere")
NO_BUCKET = Failure(errors.FailedPreconditionError, "check the bucket's name, or create it")
REFUSED = Failure(errors.FailedPreconditionError, "check the URL and the store's settings")


def retried(
    action: str,
    url: str,
    request: Callable[[], T],
    diagnose: Callable[[Exception], Failure],
    attempts: int | None = None,
) -> T:
    """Makes a request until it succeeds, fails for good, or has had its attempts or its time."""
    deadline, attempt = time.monotonic() + REQUEST_SECONDS, 0
    while True:
        try:
            return request()
        except errors.Error:
            raise
        except Exception as error:
            failure, attempt = diagnose(error), attempt + 1
            spent = attempt >= (attempts or ATTEMPTS) or time.monotonic() > deadline
            if spent or not failure.transient:
                tries = f", tried {attempt} times" if attempt > 1 else ""
                reason = str(error)[:300] or type(error).__name__
                # Not chained: a client's exceptions may not survive the trip between hosts.
                raise failure.kind(
                    f"cannot {action} {url} ({reason}{tries}): {failure.cure}"
                ) from None
        time.sleep(FIRST_PAUSE_SECONDS * 2 ** (attempt - 1) * _JITTER.uniform(0.75, 1.25))


_JITTER = random.SystemRandom()  # leaves the program's seeded generator alone
