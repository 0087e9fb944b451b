"""Recording the ops that depend on a parameter, and sweeping back over them."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from typing import Any

from cluster.core.device_name import DeviceName
from cluster.core.dtypes import RESOURCE, DType, Opaque
from cluster.core.errors import InternalError, UnimplementedError
from cluster.eager.context import Context
from cluster.eager.functions.arguments import is_float
from cluster.eager.gradients.rules import GradientRule, Keeps, RecordedOp, flat
from cluster.eager.gradients.user import rule_of
from cluster.eager.recorder import produce
from cluster.eager.tensor import Tensor

_MOVE = GradientRule(lambda step, g, index: g, Keeps.NOTHING)
_INSTALLING = threading.Lock()


class TapeNode:
    """A tensor that depends on a parameter. It does not keep the tensor alive."""

    __slots__ = ("cotangent", "device", "dtype", "layout", "owner", "shape", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)
        self.shape, self.dtype, self.layout = tensor.shape, tensor.dtype, tensor.layout
        self.device, self.owner = tensor.device, tensor._owner
        self.cotangent: Tensor | None = None

    def receive(self, compute: Callable[[], Tensor]) -> None:
        """Add a cotangent, computed where this tensor lies and in its layout."""

        def on_device() -> Tensor:
            g = compute()
            return g if g.device == self.device else g.context.copy(g, self.device)

        g = produce(self.owner, self.shape, self.layout, on_device)
        if g.shape != self.shape or g.dtype != self.dtype:
            raise InternalError(
                f"a gradient rule gave {g.dtype}{list(g.shape)} for {self.dtype}{list(self.shape)}"
            )
        if self.cotangent is not None:
            [g] = g.context.execute("AddV2", [self.cotangent, g], None, self.device)
        self.cotangent = g


@dataclass(slots=True)
class _Entry:
    step: RecordedOp
    rule: GradientRule | None
    sources: list[TapeNode | None]
    results: list[TapeNode | None]
    has_one_output: bool


class Tape:
    """The ops of one call of a differentiated function, in the order that they ran."""

    def __init__(self) -> None:
        self._nodes: dict[int, TapeNode] = {}
        self._entries: list[_Entry] = []

    def follow(self, tensor: Tensor) -> TapeNode:
        node = self._nodes[id(tensor)] = TapeNode(tensor)
        return node

    def node_of(self, tensor: Any) -> TapeNode | None:
        node = self._nodes.get(id(tensor))
        # An id is reused once its tensor is gone.
        return node if node is not None and node.tensor() is tensor else None

    def record(
        self,
        name: str,
        attrs: Mapping[str, Any],
        rule: GradientRule | None,
        inputs: list[Tensor],
        outputs: list[Tensor],
        has_one_output: bool = True,
    ) -> None:
        sources = list(map(self.node_of, inputs))
        followed = len(sources) - sources.count(None)
        if not followed:
            return
        for each in inputs:
            if each.dtype is RESOURCE:  # it may hold the value now, so reading it is on the path
                self.follow(each)
        results = [self.follow(each) if _is_continuous(each.dtype) else None for each in outputs]
        if not any(results):
            return
        keeps = Keeps.NOTHING if rule is None else rule.keeps
        keeps_all = Keeps.INPUTS in keeps or (followed > 1 and Keeps.OTHER_INPUTS in keeps)
        step = RecordedOp(
            name,
            attrs,
            [each.shape for each in inputs],
            [each.shape for each in outputs],
            [x if keeps_all or not node else None for x, node in zip(inputs, sources, strict=True)],
            list(outputs) if Keeps.OUTPUTS in keeps else [],
        )
        self._entries.append(_Entry(step, rule, sources, results, has_one_output))

    def sweep(self) -> None:
        """Pass cotangents back to the parameters, dropping each op's tensors once it is done."""
        self._nodes.clear()
        while self._entries:
            _pass_back(self._entries.pop())

    def clear(self) -> None:
        self._entries.clear()


def _pass_back(entry: _Entry) -> None:
    cotangents = [node and node.cotangent for node in entry.results]
    if all(g is None for g in cotangents):
        return
    step, rule = entry.step, entry.rule
    odd = [node.dtype for node in entry.sources if node and not is_float(node.dtype)]
    if rule is None or odd:
        what = step.name if rule is None else f"{step.name} of {odd[0]}"
        raise UnimplementedError(
            f"{what} has no gradient, but the loss depends on a parameter through it: "
            "use other ops, or ops.stop_gradient to treat the value as a constant"
        )
    for node in entry.results:
        if node is not None:
            node.cotangent = None
    g = cotangents[0] if entry.has_one_output else cotangents
    for index, node in enumerate(entry.sources):
        if node is not None:
            node.receive(partial(rule, step, g, index))


@cache
def _is_continuous(dtype: DType) -> bool:
    return is_float(dtype) or isinstance(dtype, Opaque) or dtype.kind == "c"


def _refused(reason: str, step: RecordedOp, g: Any, index: int) -> Tensor:
    raise UnimplementedError(reason)


class _Thread(threading.local):
    is_unheard = False  # while a recorded call runs


class TapeRecorder:
    """A context's recorder, for as long as any thread differentiates in it.

    Every tape hears every thread, since a differentiated function may hand work to others.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._thread = _Thread()
        self._tapes: tuple[Tape, ...] = ()

    @classmethod
    @contextmanager
    def recording(cls, context: Context, tape: Tape) -> Iterator[None]:
        with _INSTALLING:
            recorder = context.recorder = context.recorder or cls(context)
            assert isinstance(recorder, cls)
            recorder._tapes += (tape,)
        try:
            yield
        finally:
            with _INSTALLING:
                recorder._tapes = tuple(each for each in recorder._tapes if each is not tape)
                if not recorder._tapes:
                    context.recorder = None

    def is_listening(self) -> bool:
        return not self._thread.is_unheard

    def follows(self, tensor: Any) -> bool:
        return self.is_listening() and any(map(Tape.node_of, self._tapes, repeat(tensor)))

    def execute(
        self,
        name: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None,
        device: str | DeviceName | None,
    ) -> list[Tensor]:
        outputs: list[Tensor] = self._unheard(self._context.execute, name, inputs, attrs, device)
        return self.record(name, inputs, attrs, outputs)

    def record(
        self,
        name: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None,
        outputs: list[Tensor],
    ) -> list[Tensor]:
        if not self._follows_any(inputs):
            return outputs
        # A device may give back its input, or one tensor twice.
        outputs = list(map(Tensor.alias, outputs))
        call, tensors = self._context.bind(name, inputs, attrs)
        rule = rule_of(call)
        if rule is None or rule.derive is not flat:
            for tape in self._tapes:
                tape.record(name, call.attrs, rule, tensors, outputs, call.has_one_output)
        return outputs

    def refuse(self, reason: str, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        outputs = list(map(Tensor.alias, outputs))
        rule = GradientRule(partial(_refused, reason), Keeps.NOTHING)
        for tape in self._tapes:
            tape.record("a custom gradient", {}, rule, inputs, outputs, has_one_output=False)
        return outputs

    def copy(self, tensor: Tensor, device: str | DeviceName) -> Tensor:
        return self.move(tensor, partial(self._context.copy, tensor, device))

    def move(self, tensor: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        moved: Tensor = self._unheard(compute)
        if moved is tensor or not self.follows(tensor):
            return moved
        moved = moved.alias()
        for tape in self._tapes:
            tape.record("a copy", {}, _MOVE, [tensor], [moved])
        return moved

    def _unheard(self, function: Callable[..., Any], *args: Any) -> Any:
        thread = self._thread
        was_unheard, thread.is_unheard = thread.is_unheard, True
        try:
            return function(*args)
        finally:
            thread.is_unheard = was_unheard

    def _follows_any(self, values: Sequence[Any]) -> bool:
        """Lists nest no deeper than a tensor's rank, or the op would have failed."""
        for value in values:
            if type(value) is Tensor:
                if self.follows(value):
                    return True
            elif isinstance(value, list | tuple) and self._follows_any(value):
                return True
        return False
