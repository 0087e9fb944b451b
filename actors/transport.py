"""How a worker reaches its peers, the file server and the committer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from actors import committer
from actors.hosts import HostCalls, death
from actors.packing import Sealed, pack
from actors.snapshots import Requests
from actors.streams import Streams
from cluster.comm.failure import LostError
from cluster.comm.mailbox import Message
from cluster.runtime.file_server import FileServerLink

NAMESPACE = "podslice-hosts"


@dataclass(frozen=True, slots=True)
class Addresses:
    """A handle in every host for every other would have the driver count references to each."""

    stem: str
    numbers: Sequence[int]  # by host

    @staticmethod
    def name(stem: str, number: int) -> str:
        return f"{stem}-host-{number}"


@dataclass(frozen=True, slots=True)
class DriversNode:
    """Where saves are committed."""

    system: Any
    fence: str  # the attempt's
    file_server: FileServerLink | None


class RayTransport(HostCalls):
    """It looks a peer up when it first needs it."""

    shares_memory = False

    def __init__(self, host: int, peers: Addresses, driver: DriversNode, timeout: float) -> None:
        self.count, self.file_server = len(peers.numbers), driver.file_server
        self._peers, self._driver, self._timeout = peers, driver, timeout
        self.requests = Requests(timeout)
        self._known: dict[int, Any] = {}
        self.streams = Streams(
            host, self.count, lambda peer: self._known[peer].listen.remote(host), timeout
        )

    def worker(self, host: int) -> Any:
        if host not in self._known:
            name = Addresses.name(self._peers.stem, self._peers.numbers[host])
            try:
                self._known[host] = ray.get_actor(name, NAMESPACE)
            except ValueError:
                raise death(host, RayActorError()) from None
        return self._known[host]

    def send(self, host: int, message: Message) -> None:
        try:
            peer = self.worker(host)
        except LostError:
            return  # the system actor reports the death, and releases whoever waits
        packed = pack(message)
        # Between nodes, an item that goes through the object store can take Ray a second to find.
        is_quick = len(packed) == 1 and (isinstance(packed[0], bytes) or self.file_server is None)
        if not (is_quick and self.streams.write(host, packed[0])):
            peer.deliver.remote(*packed)

    def open(self, payload: Any) -> Any:
        return payload.open() if type(payload) is Sealed else payload

    def commit(self, method: str, *arguments: Any) -> Any:
        driver = self._driver
        return committer.call(driver.system, driver.fence, self._timeout, method, *arguments)

    def ask_snapshot_store(self, method: str, *arguments: Any) -> Any:
        return self.requests.call(method, *arguments)

    def initialize(self) -> bytes:
        try:
            return bytes(ray.get(self._driver.system.initialize.remote(), timeout=self._timeout))
        except RayTaskError as error:
            raise error.cause from None
        except RayError:
            raise LostError("the system actor does not answer") from None
