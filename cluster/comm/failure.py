"""An exception in a form that any process can carry, whether or not it knows the class."""

import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

from cluster.core.callers import is_in, is_own
from cluster.core.errors import Error, UnavailableError

_OS_ERROR_FIELDS = ("errno", "strerror", "filename")
_HOST = "_podslice_host"


class LostError(UnavailableError):
    """A worker, its node or the system actor has died."""


class TerminatedError(LostError):
    """A worker was sent SIGTERM."""


class ReleasedError(UnavailableError):
    """This host stopped waiting because another one failed. It is never the first cause."""


def host_of(error: BaseException) -> int | None:
    """The host whose program raised it, if one did. `error.host` may be the error's own."""
    host: int | None = vars(error).get(_HOST)
    return host


def locate(error: BaseException, host: int) -> None:
    vars(error)[_HOST] = host
    if "host" not in vars(error) and not hasattr(type(error), "host"):
        vars(error)["host"] = host


@dataclass(frozen=True, slots=True)
class Failure:
    """An exception as data, which can travel between hosts and be raised there."""

    host: int
    kind: str
    message: str
    trace: str
    classes: tuple[bytes, ...]  # the class and its bases, pickled one by one
    fields: dict[str, bytes]

    @classmethod
    def of(cls, error: BaseException, host: int, dumps: Any = pickle.dumps) -> Self:
        fields = {"args": error.args, **vars(error)}
        if isinstance(error, OSError):
            fields |= {name: getattr(error, name) for name in _OS_ERROR_FIELDS}
        bases = {
            i: base for i, base in enumerate(type(error).__mro__) if issubclass(base, Exception)
        }
        return cls(
            host,
            type(error).__name__,
            str(error),
            _users_trace(error),
            tuple(_pickle_each(bases, dumps).values()),
            _pickle_each(fields, dumps),
        )

    def original(self) -> Exception:
        """An exception that says what the first one said."""
        return _rebuild(self, self.message, located=False)

    def located(self) -> Exception:
        """An exception of the same class that also gives the host and the user's traceback."""
        where = f"On host {self.host}:\n{self.trace}" if self.trace else f"On host {self.host}."
        return _rebuild(self, f"{self.message or self.kind}\n\n{where}", located=True)

    def summary(self) -> str:
        return f"host {self.host} raised {self.kind}: {self.message.partition(chr(10))[0]}"


def _pickle_each(values: dict[Any, Any], dumps: Any) -> dict[Any, bytes]:
    pickled = {}
    for key, value in values.items():
        with suppress(Exception):
            pickled[key] = dumps(value)
    return pickled


def _rebuild(failure: Failure, text: str, located: bool) -> Exception:
    """The nearest class that this process can load, made without calling the user's __init__."""
    error: Exception = Error(text)
    for pickled in failure.classes:
        with suppress(Exception):
            base = pickle.loads(pickled)
            if issubclass(base, LostError):  # whether a host is lost is for the system actor to say
                continue
            if issubclass(base, Error) and base.__module__ == Error.__module__:
                error = base(text)
                break
            members = {
                "__module__": base.__module__,
                "__str__": lambda _: text,
                "__reduce__": lambda _: (_rebuild, (failure, text, located)),
            }
            needed = (text, [Error(text)]) if issubclass(base, BaseExceptionGroup) else ()
            error = base.__new__(type(failure.kind, (base,), members), *needed)
            for name, value in failure.fields.items():
                with suppress(Exception):
                    setattr(error, name, pickle.loads(value))
            break
    if located:
        locate(error, failure.host)
    return error


def _users_trace(error: BaseException) -> str:
    """The traceback without the frames that led to the user's code.

    podslice's own errors explain themselves, so they show only the user's frames.
    """
    report = traceback.TracebackException.from_exception(error)
    frames = list(report.stack)
    live = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][: len(frames)]
    users = [i for i, frame in enumerate(live) if not _is_plumbing(frame)]
    if isinstance(error, Error):
        lines = traceback.format_list([frames[i] for i in users])
        return "".join(lines).rstrip()
    report.stack = traceback.StackSummary.from_list(frames[users[0] :] if users else frames)
    return "".join(report.format()).rstrip()


def _is_plumbing(frame: FrameType) -> bool:
    return is_own(frame) or is_in(frame, "importlib", "concurrent.futures")
