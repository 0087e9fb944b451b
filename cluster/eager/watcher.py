"""Custom devices that look at ops and change nothing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, Opaque, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager.custom_device import CustomDevice, Op
from cluster.eager.op_queue import Pending
from cluster.eager.tensor import Tensor

Run = Callable[[], list[Tensor]]


class Watcher(CustomDevice):
    """A custom device that observes ops: those placed on it, or with `all_ops` every one."""

    def __init__(self, all_ops: bool) -> None:
        self._all_ops = switch("all_ops", all_ops)

    def _watch(self, name: str, inputs: Sequence[Any], run: Run) -> list[Tensor]:
        """Give what `run` gives. `inputs` are as the caller wrote them."""
        raise NotImplementedError

    def _attach(self) -> None:
        if self._all_ops:
            self.context._watching = Watchers(self, self.context._watching)

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        if tensor._owner is self:
            return tensor
        return self.wrap(tensor, shape=tensor.shape, dtype=tensor.dtype)

    def copy_from_device(self, tensor: Tensor, target_name: str) -> Tensor:
        return self.context.copy(tensor.payload, target_name)

    def execute(self, op: Op) -> list[Tensor]:
        inputs = [each.payload if each._owner is self else each for each in op.inputs]
        run = partial(self.context.execute, op.name, inputs, op.attrs)
        outputs = run() if self._all_ops else self._watch(op.name, inputs, run)
        return [self.copy_to_device(each) for each in outputs]


class Watchers:
    """A context's watchers. They see an op once, not the ops that a device runs to carry it out."""

    def __init__(self, newest: Watcher, earlier: Watchers | None) -> None:
        self._watchers: tuple[Watcher, ...] = (*(earlier._watchers if earlier else ()), newest)
        self._busy: set[int] = set()

    def is_listening(self) -> bool:
        return threading.get_ident() not in self._busy

    def execute(
        self, name: str, inputs: Sequence[Any], attrs: Mapping[str, Any] | None, device: Any
    ) -> list[Tensor]:
        run: Run = partial(self._watchers[0].context.execute, name, inputs, attrs, device)
        return self.watch(name, inputs, run)

    def watch(self, name: str, inputs: Sequence[Any], run: Run) -> list[Tensor]:
        # The first is innermost, so a trace's times leave out the watchers after it.
        for watcher in self._watchers:
            run = partial(watcher._watch, name, inputs, run)
        thread = threading.get_ident()
        try:
            self._busy.add(thread)
            return run()
        finally:
            self._busy.discard(thread)


def switch(name: str, value: Any) -> bool:
    if type(value) is not bool:
        raise InvalidArgumentError(f"{name} is true or false, not {value!r}")
    return value


def has_failed(tensor: Tensor) -> bool:
    """Waits for an asynchronous op. Its error stays unread, for the program to meet."""
    value = tensor._value
    if type(value) is not Pending:
        return False
    value.outcome.settle()
    return value.outcome.failure is not None


def local_arrays(value: Any) -> Iterator[Array]:
    """What this host holds of a value, with no copy and no communication."""
    if type(value) is Tensor:
        if not isinstance(value.dtype, Opaque) and not has_failed(value):
            yield from local_arrays(value.payload)
    elif isinstance(value, np.ndarray | np.generic | float | complex):
        yield np.asarray(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from local_arrays(item)
    elif isinstance(blocks := getattr(value, "blocks", None), Mapping):
        yield from blocks.values()


def describe(value: Any) -> str:
    """Such as `float32[8, 4] sharded ('data', None)`."""
    if type(value) is Tensor and has_failed(value):
        return "<failed>"
    if type(value) is Tensor or isinstance(value, np.ndarray | np.generic):
        text = f"{name_of(value.dtype)}{list(value.shape)}"
        sharding = getattr(getattr(value, "layout", None), "sharding", ())
        return f"{text} sharded {sharding}" if any(sharding) else text
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value[:8]))}{', ...' if len(value) > 8 else ''}]"
    return repr(value) if isinstance(value, int | float | complex) else type(value).__name__
