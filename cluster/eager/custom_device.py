"""Devices written in Python, which hold tensors and run ops in their own way."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cluster.core.dtypes import Shape, as_dtype
from cluster.core.errors import FailedPreconditionError, InternalError, UnimplementedError
from cluster.eager.call import Call
from cluster.eager.tensor import Tensor

if TYPE_CHECKING:
    from cluster.eager.context import Context


@dataclass(slots=True)
class Op:
    """One call, as a custom device sees it: flat inputs, and every attribute in normal form.

    `call` is podslice's own: with it the mesh device runs the op's kernel on each block.
    """

    name: str
    inputs: list[Tensor]
    attrs: Mapping[str, Any]
    device: str
    call: Call = field(repr=False)


class CustomDevice:
    """The base class of devices written in Python.

    Override the three methods. Each runs on the caller's thread, and may use `self.context`.

    `name` and `context` are set by `Context.register_custom_device`.
    """

    name: str
    context: Context

    def wrap(self, payload: Any, *, shape: Iterable[int], dtype: Any) -> Tensor:
        """A tensor on this device that holds `payload`."""
        try:
            context, name = self.context, self.name
        except AttributeError:
            raise FailedPreconditionError(
                f"this {type(self).__name__} has no context: pass it to register_custom_device"
            ) from None
        return Tensor(context, name, as_dtype(dtype), payload, self, tuple(shape))

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """Take in a tensor from any device, this one included."""
        raise self._lacks("copy_to_device")

    def copy_from_device(self, tensor: Tensor, target_name: str) -> Tensor:
        """Give one of this device's tensors as a tensor on the named CPU."""
        raise self._lacks("copy_from_device")

    def execute(self, op: Op) -> Sequence[Tensor]:
        """Run an op, and give its flat outputs. The inputs come uncopied, wherever they lie."""
        raise self._lacks("execute")

    def _attach(self) -> None:
        """The context has registered this device."""

    def _detach(self) -> None:
        """The context closes, or forgets this device."""

    def _lacks(self, method: str) -> UnimplementedError:
        return UnimplementedError(f"custom device {type(self).__name__} must define {method}")

    def _produce(self, shape: Shape, layout: Any, compute: Callable[[], Tensor]) -> Tensor:
        """What `compute` gives, in `layout`. The mesh device steers the ops inside towards it."""
        return compute()


def execute_on(device: CustomDevice, call: Call, inputs: list[Tensor]) -> list[Tensor]:
    outputs = device.execute(Op(call.name, inputs, call.attrs, device.name, call))
    if not isinstance(outputs, (list, tuple)) or len(outputs) != len(call.output_dtypes):
        raise InternalError(
            f"{type(device).__name__}.execute must give a list of {len(call.output_dtypes)} "
            f"tensors for {call.name}, not {reprlib.repr(outputs)}"
        )
    for output in outputs:
        returned(device, "execute", output)
    return list(outputs)


def returned(device: CustomDevice, method: str, tensor: Any) -> Tensor:
    """Checks that a custom device's method returned tensors, and gives them."""
    if type(tensor) is not Tensor or tensor.context is not device.context:
        raise InternalError(
            f"{type(device).__name__}.{method} gave {reprlib.repr(tensor)}: it must give "
            "tensors of its own context, made by self.wrap or self.context"
        )
    return tensor
