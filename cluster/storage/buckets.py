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
CLEANUP_ATTEMPTS = 3
CONNECTIONS = 32  # that one process has to a store
REQUEST_SECONDS = 300  # a request that takes longer is dropped; no retry starts later than this


class ReplacedError(errors.FailedPreconditionError):
    """An object changed while it was being read."""


class UnsureError(errors.UnavailableError):
    """A write was repeated, and met an object that may have come before or after it."""


def replaced(url: str) -> ReplacedError:
    return ReplacedError(f"{url} changed after it was opened: reopen it")


def check_limit(url: str, size: int, limit: int) -> None:
    if size > limit:
        raise errors.ResourceExhaustedError(
            f"{url} has {size:,} bytes, and the limit for its kind is {limit:,}: "
            "check that it is the right file"
        )


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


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

    def read(self, url: str, limit: int) -> bytes:
        """All of one version, in one request. An object of over `limit` bytes is refused."""

    def put(self, url: str, content: "bytes | Part", expected: str | None) -> str:
        """Writes atomically, and gives the new version."""

    def start(self, url: str, expected: str | None) -> Transfer: ...

    def names(self, directory: str, first_only: bool = False) -> list[str]:
        """The objects and folders right under `directory`."""

    def starting_with(self, start: str) -> dict[str, Stat]:
        """The objects whose URLs start so, with every write that has ended."""

    def delete(self, url: str) -> None:
        """A missing object is no error."""

    def drop_uploads(self, url: str) -> None:
        """Removes what writers have sent of the object and not completed."""


@dataclass(frozen=True, slots=True)
class StoreFailure:
    """What a client's exception means."""

    kind: type[errors.Error]
    cure: str
    transient: bool = False


UNREACHABLE = StoreFailure(errors.UnavailableError, "check the endpoint and the network", True)
THROTTLED = StoreFailure(
    errors.UnavailableError, "the store limits the rate, so try again later", True
)
TOO_SLOW = StoreFailure(errors.DeadlineExceededError, "check the endpoint and the network", True)
MISSING = StoreFailure(errors.NotFoundError, "check the path, and that every file was copied")
CONFLICT = StoreFailure(errors.AlreadyExistsError, "another writer has it, so use another name")
NO_RIGHT = StoreFailure(
    errors.FailedPreconditionError, "check the credentials and their permissions"
)
NO_SPACE = StoreFailure(errors.ResourceExhaustedError, "free some space, or save elsewhere")
NO_BUCKET = StoreFailure(errors.FailedPreconditionError, "check the bucket's name, or create it")
REFUSED = StoreFailure(errors.FailedPreconditionError, "check the URL and the store's settings")
PAST_THE_END = StoreFailure(errors.DataLossError, "it is truncated, so use another copy")
BY_STATUS = {
    401: NO_RIGHT,
    403: NO_RIGHT,
    404: MISSING,
    412: CONFLICT,
    416: PAST_THE_END,
    429: THROTTLED,
    501: StoreFailure(errors.UnimplementedError, "use a store that has conditional writes"),
    507: NO_SPACE,
    **dict.fromkeys([408, 500, 502, 503, 504], UNREACHABLE),
}


def retried(
    action: str,
    url: str,
    request: Callable[[], T],
    diagnose: Callable[[Exception], StoreFailure],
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


def published(
    url: str,
    request: Callable[[], str],
    diagnose: Callable[[Exception], StoreFailure],
    own_version: Callable[[], str | None],
) -> str:
    """Makes the request that lets an object appear. A lost answer is not taken for a rival.

    `own_version` is that of the stored object, if this very write made it.
    """
    failures: list[StoreFailure] = []

    def note(error: Exception) -> StoreFailure:
        failures.append(diagnose(error))
        return failures[-1]

    try:
        return retried("write", url, request, note)
    except (errors.AlreadyExistsError, errors.NotFoundError) as error:
        if not any(each.transient and each is not THROTTLED for each in failures):
            raise errors.AlreadyExistsError(str(error)) from None
    if (version := own_version()) is None:
        raise UnsureError(
            f"cannot tell whether {url} was written, since an answer was lost while another "
            "writer changed it: save again"
        )
    return version


_JITTER = random.SystemRandom()  # leaves the program's seeded generator alone
