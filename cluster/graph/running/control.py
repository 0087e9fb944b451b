"""The steps that choose what runs next. Those that call functions yield each call they need."""

from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import Any, Final, NoReturn, TypeAlias

import numpy as np

from cluster.core.errors import InvalidArgumentError
from cluster.eager.tensor import Tensor

DEAD: Final = object()
# Yields a function and its arguments, is sent the results, and returns its own.
Calling: TypeAlias = Generator[tuple[Any, list[Any]], list[Any], list[Any]]


def on_host(value: Any) -> Any:
    return value.numpy() if type(value) is Tensor else value


def _scalar(value: Any, what: str) -> Any:
    value = on_host(value)
    if value.ndim:
        raise InvalidArgumentError(f"its {what} must be a scalar, but has shape {value.shape}")
    return value


def _is_true(value: Any) -> bool:
    """TensorFlow's rule: a scalar that is not zero or empty, or any other tensor with elements."""
    value = on_host(value)
    return bool(value.size if value.ndim else value.item())


def _switch(inputs: Sequence[Any]) -> list[Any]:
    return [DEAD, inputs[0]] if _scalar(inputs[1], "predicate") else [inputs[0], DEAD]


@cache
def merge_index(index: int) -> Any:
    number = np.array(index, np.int32)
    number.setflags(write=False)
    return number


def _merge(inputs: Sequence[Any]) -> list[Any]:
    index = 0
    while inputs[index] is DEAD:
        index += 1
    return [inputs[index], merge_index(index)]


def _unfed(inputs: Sequence[Any]) -> NoReturn:
    raise InvalidArgumentError("the run needs it, but it was not fed")


def _endless(inputs: Sequence[Any]) -> NoReturn:
    raise InvalidArgumentError("its loop can never finish: no Switch stops this node")


def _call(functions: Sequence[Any], inputs: list[Any]) -> Calling:
    return (yield functions[0], inputs)


def _if(functions: Sequence[Any], inputs: list[Any]) -> Calling:
    return (yield functions[0 if _is_true(inputs.pop(0)) else 1], inputs)


def _case(functions: Sequence[Any], inputs: list[Any]) -> Calling:
    index = int(_scalar(inputs.pop(0), "branch index"))
    return (yield functions[index if 0 <= index < len(functions) else -1], inputs)


def _while(functions: Sequence[Any], inputs: list[Any]) -> Calling:
    while _is_true((yield functions[0], inputs.copy())[0]):
        inputs = yield functions[1], inputs
    return inputs


PLAIN: dict[str, Callable[[Sequence[Any]], list[Any]]] = {
    "forward": list,
    "nothing": list,
    "switch": _switch,
    "merge": _merge,
    "unfed": _unfed,
    "endless": _endless,
}
CALLING: dict[str, Callable[[Sequence[Any], list[Any]], Calling]] = {
    "call": _call,
    "if": _if,
    "case": _case,
    "while": _while,
}
