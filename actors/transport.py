"""How a worker reaches its peers, the keeper and the save task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayActorError

from actors import save_task
from actors.hosts import HostCalls, death
from actors.packing import Sealed, pack
from actors.streams import Streams
from cluster.comm.failure import LostError
from cluster.runtime.file_server import FileServerLink
from cluster.runtime.save_task import SaveReport, SaveRequest
from cluster.runtime.transport import Message

NAMESPACE = "podslice-hosts"


@dataclass(frozen=True, slots=True)
class Addresses:
    """A handle in every host for every other would have the driver count references to each."""

    stem: str
    bundles: Sequence[int]  # by host

    @staticmethod
    def name(stem: str, bundle: int) -> str:
        return f"{stem}-host-{bundle}"


@dataclass(frozen=True, slots=True)
class DriversNode:
    """Where saves are committed."""

    system: Any
    keeper: FileServerLink | None


class RayTransport(HostCalls):
    """It looks a peer up when it first needs it."""

    shares_memory = False

    def __init__(self, host: int, peers: Addresses, driver: DriversNode, timeout: float) -> None:
        self.count, self.keeper = len(peers.bundles), driver.keeper
        self._peers, self._driver, self._timeout = peers, driver, timeout
        self._known: dict[int, Any] = {}
        self.streams = Streams(
            host, self.count, lambda peer: self._known[peer].listen.remote(host), timeout
        )

    def worker(self, host: int) -> Any:
        if host not in self._known:
            name = Addresses.name(self._peers.stem, self._peers.bundles[host])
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
        is_quick = len(packed) == 1 and (isinstance(packed[0], bytes) or self.keeper is None)
        if not (is_quick and self.streams.write(host, packed[0])):
            peer.deliver.remote(*packed)

    def open(self, payload: Any) -> Any:
        return payload.open() if type(payload) is Sealed else payload

    def run_save_task(self, request: SaveRequest) -> SaveReport:
        report: SaveReport = save_task.call(self._driver.system, self._timeout, "run", request)
        return report

    def ask_directory(self, method: str, *arguments: Any) -> Any:
        system = self._driver.system
        return save_task.call(system, self._timeout, "ask_directory", method, *arguments)
