"""Ops that make values or pass them on."""

from typing import Any

from cluster.core.dtypes import Array, DType, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager.table import Namespace, kernel


@kernel("Identity", "IdentityN")
def identity(xp: Namespace, value: Any) -> Any:
    return value


@kernel("Const")
def const(xp: Namespace, *, value: Array, dtype: DType) -> Any:
    if value.dtype != dtype:
        raise InvalidArgumentError(
            f"the value is {name_of(value.dtype)}, but attribute 'dtype' says {name_of(dtype)}"
        )
    return xp.asarray(value)
