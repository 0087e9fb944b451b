"""How hosts are reached. `actors` implements this over Ray, and `in_process` with threads."""

from typing import TYPE_CHECKING, Any, Protocol

from cluster.comm.peers import Peers

if TYPE_CHECKING:
    from cluster.runtime.file_server import FileServerLink


class Transport(Peers, Protocol):
    """Every host of a job, and the driver's node, as one of the hosts sees them."""

    @property
    def file_server(self) -> "FileServerLink | None":
        """None if every host is on the driver's node."""
        ...

    @property
    def shares_memory(self) -> bool:
        """Whether a peer gets the very payload that was sent, and not a copy."""
        ...

    def commit(self, method: str, *arguments: Any) -> Any:
        """Call a method of the job's `Committer`."""
        ...

    def ask_snapshot_store(self, method: str, *arguments: Any) -> Any:
        """On host 0: call a method of the driver's `SnapshotStore`."""
        ...

    def initialize(self) -> bytes:
        """The topology, from the job's system."""
        ...
