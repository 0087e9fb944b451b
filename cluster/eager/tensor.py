"""A value on a device. It never changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from cluster.core.dtypes import Array, DType, Opaque, Shape, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager.op_queue import Pending

if TYPE_CHECKING:
    from cluster.eager.context import Context
    from cluster.eager.custom_device import CustomDevice

_COMPARABLE = (int, float, complex, bytes, str, list, tuple, np.ndarray, np.generic)


def refuse_variable(value: Any) -> None:
    if type(getattr(value, "value", None)) is Tensor:
        raise InvalidArgumentError(f"{value!r} is a variable, not a tensor: pass its .value")


@cache
def _function(family: str, name: str) -> Callable[..., Tensor]:
    """Looked up on first use, since the functions import this module."""
    function: Callable[..., Tensor] = getattr(
        import_module(f"cluster.eager.functions.{family}"), name
    )
    return function


def _op(name: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    """An operator that is exactly one op."""

    def operator(self: Tensor, other: Any) -> Tensor:
        if type(other) is not Tensor and type(other) is not float:
            refuse_variable(other)
        return self.context.execute(name, [other, self] if reflected else [self, other])[0]

    return operator


def _call(family: str, name: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    """An operator that is a function of `ops`."""

    def operator(self: Tensor, other: Any) -> Tensor:
        function = _function(family, name)
        return function(other, self) if reflected else function(self, other)

    return operator


def _reduction(name: str) -> Callable[..., Tensor]:
    def method(
        self: Tensor, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> Tensor:
        """np.sum(tensor) and its kin call this with `dtype` and `out`."""
        if out is not None:
            raise InvalidArgumentError(f"{name} cannot write to `out`: use what it returns")
        x = self if dtype is None else self.astype(dtype)
        return _function("reductions", name)(x, axis, keepdims=keepdims)

    return method


class Tensor:
    """An immutable value on a device, made by a `Context` or by a custom device's `wrap`."""

    __slots__ = ("__weakref__", "_owner", "_shape", "_value", "context", "device", "dtype")
    __array_priority__ = 100  # an array on the left of an operator leaves the work to us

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
        if self._shape is None:
            payload = self.payload
            self._shape = () if type(self.dtype) is Opaque else payload.shape
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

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

    def alias(self) -> Tensor:
        """Internal: the same value as a new object. A tape tells tensors apart by identity."""
        return Tensor(self.context, self.device, self.dtype, self._value, self._owner, self._shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        recorder = self.context.recorder
        if recorder is not None and recorder.follows(self):
            raise InvalidArgumentError(
                "turning this tensor into an array would lose its gradient: "
                "use cluster.ops, or call .numpy() to take it as a constant"
            )
        return np.array(self.numpy(), dtype, copy=copy)

    def __float__(self) -> float:
        return float(self._item("float"))

    def __int__(self) -> int:
        return int(self._item("int"))

    def __bool__(self) -> bool:
        return bool(self._item("bool"))

    def _item(self, kind: str) -> Any:
        if self.size != 1:
            raise InvalidArgumentError(
                f"a tensor of shape {self.shape} is not one {kind}: reduce it, or use .numpy()"
            )
        return self.numpy().item()

    __add__ = _op("AddV2")
    __radd__ = _op("AddV2", reflected=True)
    __sub__ = _op("Sub")
    __rsub__ = _op("Sub", reflected=True)
    __mul__ = _op("Mul")
    __rmul__ = _op("Mul", reflected=True)
    __mod__ = _op("FloorMod")
    __rmod__ = _op("FloorMod", reflected=True)
    __and__ = _op("LogicalAnd")
    __rand__ = _op("LogicalAnd", reflected=True)
    __or__ = _op("LogicalOr")
    __ror__ = _op("LogicalOr", reflected=True)
    __lt__ = _op("Less")
    __le__ = _op("LessEqual")
    __gt__ = _op("Greater")
    __ge__ = _op("GreaterEqual")
    __truediv__ = _call("elementwise", "divide")
    __rtruediv__ = _call("elementwise", "divide", reflected=True)
    __floordiv__ = _call("elementwise", "floor_divide")
    __rfloordiv__ = _call("elementwise", "floor_divide", reflected=True)
    __pow__ = _call("elementwise", "power")
    __rpow__ = _call("elementwise", "power", reflected=True)
    __xor__ = _call("elementwise", "logical_xor")
    __rxor__ = _call("elementwise", "logical_xor", reflected=True)
    __matmul__ = _call("products", "matmul")
    __rmatmul__ = _call("products", "matmul", reflected=True)
    __getitem__ = _call("indexing", "index")
    __hash__ = object.__hash__
    sum = _reduction("sum")
    mean = _reduction("mean")
    max = _reduction("max")

    def __eq__(self, other: Any) -> Any:
        return self._compare("Equal", other)

    def __ne__(self, other: Any) -> Any:
        return self._compare("NotEqual", other)

    def _compare(self, name: str, other: Any) -> Any:
        if type(other) is Tensor or isinstance(other, _COMPARABLE):
            return self.context.execute(name, [self, other])[0]
        refuse_variable(other)
        return NotImplemented

    def __neg__(self) -> Tensor:
        return self.context.execute("Neg", [self])[0]

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return self.context.execute("Abs", [self])[0]

    def __invert__(self) -> Tensor:
        return self.context.execute("LogicalNot", [self])[0]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length")  # the class that Python looks for
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def astype(self, dtype: Any) -> Tensor:
        return _function("elementwise", "astype")(self, dtype)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return _function("shapes", "reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: int | Sequence[int] | None) -> Tensor:
        return _function("shapes", "transpose")(self, axes[0] if len(axes) == 1 else axes or None)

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
