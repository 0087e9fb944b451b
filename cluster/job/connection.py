"""Which Ray a driver uses. All jobs of one process share one connection."""

import ipaddress
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from cluster.core import ray_internals
from cluster.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from cluster.job import local_ray, submit_files

_PROBE_SECONDS = 5.0
TOKEN_CURE = (
    "Put the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token; "
    "`ray get-auth-token` prints it on the head. "
    "If the cluster has none, set RAY_AUTH_MODE=disabled."
)


@dataclass(frozen=True, slots=True)
class Connection:
    address: str
    is_private: bool = False
    """podslice started this Ray, and ends it."""


@dataclass(frozen=True, slots=True)
class _Target:
    address: str
    origin: str
    cure: str

    def failed(self, cause: str, cure: str | None = None) -> UnavailableError:
        return UnavailableError(
            f"cannot join Ray at {self.address} ({self.origin}): {cause}. {cure or self.cure}"
        )


@dataclass(slots=True)
class _Shared:
    connection: Connection
    cleanup: ExitStack
    users: int = 0


_lock = threading.RLock()
_shared: _Shared | None = None


@contextmanager
def connect(address: str | None = None) -> Iterator[Connection]:
    """Use the initialized Ray; else join the one at `address`, RAY_ADDRESS or this machine's head;
    else start a private one. The address "local" always asks for a private one.
    """
    global _shared
    with _lock:
        if _shared is None:
            with ExitStack() as cleanup:
                connection = _open(address, cleanup)
                _shared = _Shared(connection, cleanup.pop_all())
        else:
            _check_same_ray(_shared, address)
        shared = _shared
        shared.users += 1
    try:
        yield shared.connection
    finally:
        with _lock:
            shared.users -= 1
            if shared.users == 0:
                _shared = None
                shared.cleanup.close()


def in_ray_job() -> bool:
    """Whether Ray's job server started this process."""
    return ray_internals.JOB_CONFIG_VARIABLE in os.environ


def _check_same_ray(shared: _Shared, address: str | None) -> None:
    current = shared.connection
    if address not in (None, "auto", "local" if current.is_private else None, current.address):
        raise FailedPreconditionError(
            f"cannot use Ray at {address}: this process is using the one at {current.address}, "
            "and can use only one at a time. Close its other jobs first."
        )


def _open(address: str | None, cleanup: ExitStack) -> Connection:
    import ray

    if ray.is_initialized():
        return Connection(address or ray.get_runtime_context().gcs_address)
    target = _choose(address)
    cleanup.enter_context(ray_internals.without_death_notices())
    if target is None:
        private = cleanup.enter_context(local_ray.LocalRay())
        cleanup.enter_context(ray_internals.using_token(private.token))
        cleanup.callback(ray.shutdown)
        ray_internals.join(private.address, on_loopback=True)
        return Connection(private.address, is_private=True)
    on_loopback = _probe(target)
    cleanup.enter_context(ray_internals.using_token())
    cleanup.callback(ray.shutdown)
    try:
        with tempfile.TemporaryDirectory(prefix="podslice-code-") as staging:
            # A worker needs podslice to start at all. It then gets the user's code from `Shipper`.
            code = (
                None if in_ray_job() else {"py_modules": submit_files.stage_podslice(Path(staging))}
            )
            ray_internals.join(target.address, on_loopback=on_loopback, runtime_env=code)
    except ray.exceptions.AuthenticationError:
        raise target.failed("its token is missing or wrong", TOKEN_CURE) from None
    except (ConnectionError, RuntimeError) as error:
        raise target.failed(str(error.__cause__ or error).strip().rstrip(".")) from None
    return Connection(target.address)


def _choose(address: str | None) -> _Target | None:
    """The Ray to join, or None for a private one."""
    check = "Check that its head is running, or"
    if address not in (None, "", "auto"):
        target = _Target(str(address), "the address given", f"{check} leave the address out.")
    elif (variable := os.environ.get("RAY_ADDRESS")) and variable != "auto":
        target = _Target(variable, "from RAY_ADDRESS", f"{check} unset RAY_ADDRESS.")
    elif (file := ray_internals.head_address_file()).is_file():
        cure = "If that head is gone, delete the file, or give the address `local`."
        target = _Target(file.read_text().strip(), f"from {file}", cure)
    elif "auto" in (address, variable):
        raise UnavailableError(
            "the address `auto` asks for this machine's Ray head, and none is running. "
            "Start one with `ray start --head`, or leave the address out for a private Ray."
        )
    else:
        return None
    return None if target.address == "local" else target


def _probe(target: _Target) -> bool:
    """Fail now where Ray would retry for minutes. Returns whether the address is on loopback."""
    try:
        url = urlsplit(target.address if "://" in target.address else f"//{target.address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if target.address.startswith(("http://", "https://")):
        raise InvalidArgumentError(
            f"{target.address} ({target.origin}) is a job server's address. Use it with "
            "`podslice submit`, or give the head's HOST:PORT, where the port is usually 6379."
        )
    if not host or not port:
        raise InvalidArgumentError(
            f"{target.address!r} ({target.origin}) is not a Ray address. "
            "Give the head's HOST:PORT, such as 10.0.0.2:6379."
        )
    try:
        with socket.create_connection((host, port), _PROBE_SECONDS) as peer:
            return ipaddress.ip_address(peer.getpeername()[0]).is_loopback
    except OSError as error:
        raise target.failed(str(error.strerror or error).lower()) from None
