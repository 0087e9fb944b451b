"""State that outlives an op, such as variables, kept by container and name."""

import threading
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cluster.core.errors import AlreadyExistsError, NotFoundError
from cluster.eager.tpu import TpuAccess

_NO_JOB = TpuAccess()


@dataclass(frozen=True)
class Handle:
    """The value of a resource tensor. The resource that it names need not exist yet."""

    container: str
    name: str


class ResourceManager:
    """A thread-safe store of resources, by container and name. The default container is ""."""

    def __init__(self, tpu: TpuAccess | None = None) -> None:
        self.tpu = tpu or _NO_JOB
        self._resources: dict[tuple[str, str], Any] = {}
        self._lock = threading.RLock()

    def create(self, container: str, name: str, resource: Any) -> None:
        with self._lock:
            if (container, name) in self._resources:
                raise AlreadyExistsError(
                    f"container {container!r} already has a resource {name!r}: "
                    "delete it first, or choose another name"
                )
            self._resources[container, name] = resource

    def lookup(self, container: str, name: str) -> Any:
        try:
            return self._resources[container, name]
        except KeyError:
            raise _missing(container, name) from None

    def lookup_or_create(self, container: str, name: str, make: Callable[[], Any]) -> Any:
        """`make` runs at most once, however many threads ask."""
        with self._lock:
            try:
                return self._resources[container, name]
            except KeyError:
                pass
            resource = self._resources[container, name] = make()
            return resource

    def delete(self, container: str, name: str) -> None:
        with self._lock:
            try:
                del self._resources[container, name]
            except KeyError:
                raise _missing(container, name) from None

    def clear(self, container: str | None = None) -> None:
        """Delete all that a container holds, or with None, all resources."""
        with self._lock:
            for key in self._resources.copy():
                if container in (None, key[0]):
                    self._resources.pop(key, None)

    def anonymous_handle(self, container: str = "") -> Handle:
        """A handle with a name of its own. Its resource is deleted when the handle is dropped."""
        handle = Handle(container, f"anonymous-{uuid.uuid4().hex}")
        weakref.finalize(handle, _forget, weakref.ref(self), (container, handle.name))
        return handle


def _forget(reference: "weakref.ref[ResourceManager]", key: tuple[str, str]) -> None:
    # The garbage collector may call this anywhere, so it must not wait for the lock.
    if (manager := reference()) is not None:
        manager._resources.pop(key, None)


def _missing(container: str, name: str) -> NotFoundError:
    return NotFoundError(
        f"container {container!r} has no resource {name!r}: it was never created, or was deleted"
    )
