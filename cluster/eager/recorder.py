"""How a context lets gradients see the ops that it runs."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from cluster.core.device_name import DeviceName
from cluster.eager.tensor import Tensor


class Recorder(Protocol):
    """Takes over a call, and makes it again on the context while it is not listening."""

    def is_listening(self) -> bool: ...

    def execute(
        self,
        name: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None,
        device: str | DeviceName | None,
    ) -> list[Tensor]: ...

    def copy(self, tensor: Tensor, device: str | DeviceName) -> Tensor: ...
