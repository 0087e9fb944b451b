"""Takes the values that `report` is given, with no wait for a device."""

import numbers
import reprlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cluster.core import dtypes
from cluster.core.errors import InvalidArgumentError
from cluster.eager import Tensor
from cluster.eager.op_queue import Pending
from cluster.spmd.shards import Shards


class Later(NamedTuple):
    """A number that is still being computed. Another thread will read it."""

    is_ready: Callable[[], bool]
    read: Callable[[], float]


Scalar: TypeAlias = float | Later


class Scalars:
    """For the program's thread."""

    def __init__(self) -> None:
        self._takers: dict[type, Callable[[str, Any], Scalar]] = {}
        self._last: dict[str, tuple[Any, Later]] = {}  # a name's latest JAX array
        self._is_donated: dict[str, bool] = {}

    def take(self, name: str, value: Any) -> Scalar:
        if (taker := self._takers.get(type(value))) is None:
            taker = self._takers[type(value)] = self._taker_for(name, value)
        return taker(name, value)

    def _taker_for(self, name: str, value: Any) -> Callable[[str, Any], Scalar]:
        jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
        if isinstance(value, numbers.Real):
            return _python
        if isinstance(value, np.ndarray | np.generic):
            return _numpy
        if isinstance(value, Tensor):
            return self._tensor
        if jax is not None and isinstance(value, jax.core.Tracer):
            raise _refusal(
                name, "is being traced: return it from the jitted function, and report that"
            )
        if jax is not None and isinstance(value, jax.Array):
            return self._jax
        if torch is not None and isinstance(value, torch.Tensor):
            return _torch
        if isinstance(getattr(value, "value", None), Tensor):
            return lambda name, variable: self._tensor(name, variable.value)
        raise _refusal(name, f"is {reprlib.repr(value)}, and not a number")

    def _tensor(self, name: str, tensor: Tensor) -> Scalar:
        if type(pending := tensor._value) is Pending:
            return Later(pending.outcome.done.is_set, lambda: _read(name, tensor))
        if isinstance(pending, Shards) and pending.is_whole and hasattr(pending, "array"):
            return self._jax(name, pending.array)
        return _read(name, tensor)

    def _jax(self, name: str, array: Any) -> Scalar:
        _check(name, array)
        if array.is_deleted():
            raise _refusal(name, "has been donated or deleted: report it before that")
        local = array.addressable_data(0)
        if local.is_ready() and local.device.platform == "cpu":
            return float(np.asarray(local).item())
        last, later = self._last.get(name, (None, None))
        if later is not None and last is array:
            return later
        # The next step may donate it. A copy costs 50 us, so a name gets none once one has lasted.
        if last is not None:
            self._is_donated[name] = self._is_donated.get(name, False) or last.is_deleted()
        jax = sys.modules["jax"]
        if self._is_donated.get(name, True):
            local = jax.device_put(local, may_alias=False)

        def read() -> float:
            with jax.transfer_guard_device_to_host("allow"):
                return float(np.asarray(local).item())

        self._last[name] = array, (later := Later(local.is_ready, read))
        return later


def _python(name: str, value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        raise _refusal(name, "is too large for a float") from None


def _numpy(name: str, array: Any) -> float:
    _check(name, array)
    return float(array.item())


def _torch(name: str, tensor: Any) -> Scalar:
    if tensor.numel() != 1 or tensor.is_complex():
        raise _refusal(name, f"is {tensor.dtype}{list(tensor.shape)}: reduce it to a real number")
    if tensor.device.type == "cpu":
        return float(tensor.item())
    copy = tensor.detach().clone()
    return Later(lambda: True, lambda: float(copy.item()))


def _read(name: str, tensor: Tensor) -> float:
    """From this host's own block, since a gather would wait for the others."""
    if not isinstance(shards := tensor.payload, Shards):
        return _numpy(name, tensor.numpy())
    _check(name, tensor)
    if not shards.is_whole:
        raise _refusal(name, "is sharded: reduce it, as with ops.mean")
    [block] = shards.blocks.values()
    return float(block.item())


def _check(name: str, array: Any) -> None:
    dtype = array.dtype
    if array.size != 1 or not (getattr(dtype, "kind", "O") in "biuf" or _is_small_float(dtype)):
        what = dtypes.name_of(dtype) if isinstance(dtype, np.dtype) else dtype
        raise _refusal(name, f"is {what}{list(array.shape)}: reduce it to one real number")


def _is_small_float(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.type.__module__ == "ml_dtypes"


def _refusal(name: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"cannot report {name}: it {reason}")
