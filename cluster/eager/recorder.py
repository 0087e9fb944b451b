"""How a context lets gradients see the ops that it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from cluster.core.device_name import DeviceName
from cluster.core.dtypes import Shape
from cluster.eager.tensor import Tensor

if TYPE_CHECKING:
    from cluster.eager.custom_device import CustomDevice


class OpRecorder(Protocol):
    """The hook through which a gradient tape sees ops. It runs each one itself, unrecorded."""

    def is_listening(self) -> bool: ...

    def follows(self, tensor: Tensor) -> bool:
        """Whether `tensor` depends on a parameter that is being differentiated by."""

    def execute(
        self,
        name: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None,
        device: str | DeviceName | None,
    ) -> list[Tensor]: ...

    def record(
        self,
        name: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None,
        outputs: list[Tensor],
    ) -> list[Tensor]:
        """Records an op that has already run. Use the tensors it returns in place of `outputs`."""

    def refuse(self, reason: str, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """Like `record`, for a step whose gradient is an error if the loss needs it."""

    def copy(self, tensor: Tensor, device: str | DeviceName) -> Tensor: ...

    def move(self, tensor: Tensor, compute: Callable[[], Tensor]) -> Tensor: ...


def move(tensor: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """Runs `compute`, a copy of `tensor` to another device or layout, so that gradients pass.

    Whatever makes one tensor from another without `execute` or `copy` must do so in here.
    """
    recorder = tensor.context.recorder
    if recorder is None or not recorder.is_listening():
        return compute()
    return recorder.move(tensor, compute)


def produce(
    device: CustomDevice | None, shape: Shape, layout: Any, compute: Callable[[], Tensor]
) -> Tensor:
    """What `compute` gives, in `layout` if there is a device."""
    return compute() if device is None else device._produce(shape, layout, compute)
