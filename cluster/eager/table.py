"""The op table: a row for each op, with its signature, kernel and gradient.

A kernel is `kernel(xp, *inputs, **attrs)`. docs/reference/eager.md has the whole contract.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

from cluster.core.errors import AlreadyExistsError
from cluster.eager.signature import Signature, signature_of

Namespace: TypeAlias = Any  # numpy or jax.numpy
Kernel: TypeAlias = Callable[..., Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_FAMILIES = "cluster.eager.kernels"


@dataclass(slots=True)
class OpRow:
    """One op's entry in the op table.

    `host_only` marks a kernel that needs NumPy and real values, and so cannot be traced.
    """

    name: str
    kernel: Kernel | None = None
    gradient: Callable[..., Any] | None = None
    host_only: bool = False

    @property
    def signature(self) -> Signature:
        return signature_of(self.name)


class Ufunc:
    """The kernel that is this binary function of the namespace, and no more."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.__module__ = sys._getframe(1).f_globals["__name__"]  # where it is made, as a lambda's

    def __call__(self, xp: Namespace, x: Any, y: Any) -> Any:
        return getattr(xp, self.name)(x, y)


_ROWS: dict[str, OpRow] = {}


def row_of(name: str) -> OpRow:
    """The row of any of TensorFlow's ops, with a kernel or not."""
    signature_of(name)
    _load_families()
    return _ROWS.setdefault(name, OpRow(name))


def rows_with_kernels() -> list[OpRow]:
    _load_families()
    return [row for row in _ROWS.values() if row.kernel is not None]


def kernel(*names: str, host_only: bool = False) -> Callable[[Function], Function]:
    """Make the decorated function the kernel of these ops."""

    def register(function: Function) -> Function:
        add_kernels(dict.fromkeys(names, function), host_only=host_only)
        return function

    return register


def add_kernels(kernels: Mapping[str, Kernel], *, host_only: bool = False) -> None:
    for name, function in kernels.items():
        row = _ROWS.setdefault(name, OpRow(name))
        if row.kernel is not None:
            raise AlreadyExistsError(f"{name} already has a kernel, in {row.kernel.__module__}")
        row.kernel, row.host_only = function, host_only


@cache
def keywords_of(function: Kernel) -> tuple[str, ...]:
    """The attributes that a kernel asks for, and `resource_manager` if it is stateful."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)


@cache
def _load_families() -> None:
    for family in pkgutil.iter_modules(import_module(_FAMILIES).__path__):
        import_module(f"{_FAMILIES}.{family.name}")
