"""A named tensor on the mesh that can be given a new value."""

from typing import TYPE_CHECKING, Any

from cluster.core import dtypes
from cluster.core.dtypes import DType, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager import Tensor
from cluster.layout import Layout

if TYPE_CHECKING:
    from cluster.spmd.device import MeshDevice


class Variable:
    """A named mesh tensor of fixed shape, dtype and layout. `assign` swaps the tensor."""

    def __init__(self, device: "MeshDevice", name: str, value: Tensor) -> None:
        self._device = device
        self._value = value
        self.name = name

    @property
    def value(self) -> Tensor:
        return self._value

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def layout(self) -> Layout:
        return self._device.shards_of(self._value).layout

    def assign(self, value: Any) -> None:
        """Take a tensor, or a whole array, in this variable's layout."""
        if type(value) in (bool, int, float, complex):
            value = self._device.context.tensor(value, self.dtype)
        elif not isinstance(value, Tensor):
            value = dtypes.as_array(value)
        if value.shape != self.shape or value.dtype != self.dtype:
            raise InvalidArgumentError(
                f"cannot assign {dtypes.name_of(value.dtype)}{list(value.shape)} to the variable "
                f"{self.name!r}, which is {dtypes.name_of(self.dtype)}{list(self.shape)}: "
                "cast or reshape the value first"
            )
        what = f"the value assigned to {self.name!r}"
        self._value = self._device.distribute(value, self.layout.sharding, what)
        self._device.replicas.assigned.add(self.name)

    def __repr__(self) -> str:
        return f"Variable({self.name!r}, {self._value.payload})"
