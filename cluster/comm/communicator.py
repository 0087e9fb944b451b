"""What the mesh device needs from the network."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol


class Communicator(Protocol):
    def exchange(
        self, signature: str, sends: Mapping[int, Any], sources: Collection[int]
    ) -> dict[int, Any]:
        """Send to some hosts and receive from some. Every host calls it, with one signature."""
        ...
