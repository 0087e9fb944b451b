"""A value on a device. It never changes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from cluster.core.dtypes import Array, DType, Opaque, Shape, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager.op_queue import Pending

if TYPE_CHECKING:
    from cluster.eager.context import Context
    from cluster.eager.custom_device import CustomDevice


class Tensor:
    """Made by a `Context`, or by a custom device's `wrap`."""

    __slots__ = ("__weakref__", "_owner", "_shape", "_value", "context", "device", "dtype")

    def __init__(
        self,
        context: Context,
        device: str,
        dtype: DType,
        value: Any,
        owner: CustomDevice | None = None,
        shape: Shape | None = None,
    ) -> None:
        self.context = context
        self.device = device
        self.dtype = dtype
        self._value = value
        self._owner = owner
        self._shape = shape

    @property
    def payload(self) -> Any:
        """What a custom device wrapped; on a CPU, the array or the resource's handle."""
        value = self._value
        if type(value) is Pending:
            value = self._value = value.wait()
        return value

    @property
    def shape(self) -> Shape:
        """Waits for an asynchronous op, like any other read."""
        if self._shape is not None:
            return self._shape
        payload = self.payload
        return () if isinstance(self.dtype, Opaque) else payload.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def layout(self) -> Any:
        """How a mesh tensor is sharded. None for any other."""
        return getattr(self._value, "layout", None)

    def numpy(self) -> Array:
        """The value as a read-only array."""
        if isinstance(self.dtype, Opaque):
            raise InvalidArgumentError(
                f"a {self.dtype} tensor is not an array: read it with an op, such as ReadVariableOp"
            )
        if self._owner is not None:
            return self.context.copy(self, self.context.host_cpu).numpy()
        array: Array = self.payload
        return array.view()  # so that setting its shape or flags cannot reach this tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __float__(self) -> float:
        return float(self._item("float"))

    def __int__(self) -> int:
        return int(self._item("int"))

    def __bool__(self) -> bool:
        return bool(self._item("bool"))

    def _item(self, kind: str) -> Any:
        if math.prod(self.shape) != 1:
            raise InvalidArgumentError(
                f"a tensor of shape {self.shape} is not one {kind}: reduce it, or use .numpy()"
            )
        return self.numpy().item()

    def __repr__(self) -> str:
        where = f"dtype={name_of(self.dtype)}, device={self.device!r}"
        value = self._value
        if type(value) is Pending:
            if not value.outcome.done.is_set():
                return f"Tensor(<pending>, {where})"
            if value.outcome.failure is not None:
                return f"Tensor(<failed>, {where})"
        if self._owner is not None or isinstance(self.dtype, Opaque):
            layout = "" if self.layout is None else f", layout={self.layout}"
            return f"Tensor(shape={self.shape}, {where}{layout})"
        text = np.array2string(self.payload, threshold=32, separator=", ", prefix="Tensor(")
        return f"Tensor({text}, shape={self.shape}, {where})"

    def __copy__(self) -> Tensor:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"a tensor on {self.device} cannot be pickled or leave its process: "
            "pass its .numpy() instead"
        )
