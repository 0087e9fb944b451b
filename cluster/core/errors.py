"""The errors that podslice raises. Each takes only a message, so it keeps its class across Ray."""


class Error(Exception):
    """The base of every error below."""


class InvalidArgumentError(Error):
    """The call is wrong, whatever state the system is in."""


class NotFoundError(Error):
    """A file, tensor, variable or op does not exist."""


class AlreadyExistsError(Error):
    """The name is taken."""


class DataLossError(Error):
    """Stored bytes are damaged or incomplete."""


class UnimplementedError(Error):
    """The call is valid, but podslice cannot do it."""


class FailedPreconditionError(Error):
    """The call would work in another state, such as after initialization."""


class UnavailableError(Error):
    """A host, a cluster or a storage service is gone or cannot be reached."""


class DeadlineExceededError(Error):
    """A wait ran out of time."""


class ResourceExhaustedError(Error):
    """Disk, memory or a stated limit ran out."""


class InternalError(Error):
    """The system contradicts itself."""


class Naming:
    """Says which tensor a refusal is about. A generator would cost more than most tensors do."""

    def __init__(self, verb: str, name: str) -> None:
        self._verb, self._name = verb, name

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InvalidArgumentError | UnimplementedError):
            raise type(error)(f"cannot {self._verb} {self._name!r}: {error}") from None
