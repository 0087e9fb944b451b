"""Ref variables. Their values lie where those of resource variables do, under the same names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, DType, Shape, name_of
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from cluster.eager.call import Call, Runner
from cluster.eager.kernels import updates
from cluster.eager.kernels.variables import Variable, update
from cluster.eager.resources import Handle, ResourceManager
from cluster.eager.signature import is_op, signature_of
from cluster.eager.table import row_of

VARIABLES = ("Variable", "VariableV2")


@dataclass(frozen=True, slots=True)
class Ref:
    """What flows along a ref edge: the variable itself, which need not have a value yet."""

    resources: ResourceManager
    handle: Handle
    dtype: DType
    shape: Shape | None

    def variable(self) -> Variable:
        try:
            found = self.resources.lookup(self.handle.container, self.handle.name)
        except NotFoundError:
            raise FailedPreconditionError(
                f"variable {self.handle.name!r} has no value: "
                "run its initializer, or restore it, first"
            ) from None
        if not isinstance(found, Variable) or found.dtype != self.dtype:
            raise InvalidArgumentError(
                f"the resource {self.handle.name!r} is not a variable of {name_of(self.dtype)}"
            )
        return found


def read(value: Any) -> Any:
    return value.variable().value if type(value) is Ref else value


def _assign(call: Call, ref: Ref, value: Array) -> Ref:
    def check(shape: Shape | None) -> None:
        if call.attrs["validate_shape"] and shape is not None and shape != value.shape:
            raise InvalidArgumentError(
                f"variable {ref.handle.name!r} has shape {shape}, not {value.shape}"
            )

    def create() -> Variable:
        # Old files write an unknown shape as a scalar's.
        check(ref.shape if ref.shape and -1 not in ref.shape else None)
        return Variable(ref.dtype, value)

    ref.resources.lookup_or_create(ref.handle.container, ref.handle.name, create)
    variable = ref.variable()
    with variable.lock:
        check(variable.value.shape)
        variable.value = value
    return ref


def _is_initialized(call: Call, ref: Ref) -> Array:
    try:
        ref.variable()
    except FailedPreconditionError:
        return np.array(False)
    return np.array(True)


def _count_up_to(call: Call, ref: Ref) -> Array:
    variable = ref.variable()
    with variable.lock:
        old = variable.value
        if old.ndim or old >= call.attrs["limit"]:
            raise InvalidArgumentError(f"it counts a scalar up to {call.attrs['limit']}, not {old}")
        variable.value = np.asarray(old + 1)
    return old


def _temporary(call: Call) -> Ref:
    return Ref(ResourceManager(), Handle("", call.attrs["var_name"]), call.attrs["dtype"], None)


def _updating(rule: Callable[..., updates.Values]) -> Callable[..., Ref]:
    def apply(call: Call, ref: Ref, *inputs: Array) -> Ref:
        update([ref.variable()], rule, inputs)
        return ref

    return apply


_OPS: dict[str, Callable[..., Any]] = {
    "Assign": _assign,
    "AssignAdd": _updating(updates.add),
    "AssignSub": _updating(updates.subtract),
    "CountUpTo": _count_up_to,
    "DestroyTemporaryVariable": lambda call, ref: read(ref),
    "IsVariableInitialized": _is_initialized,
    "TemporaryVariable": _temporary,
}


@cache
def is_ref_op(op: str) -> bool:
    """Beyond those above, an op such as ApplyAdam runs on the kernel of ResourceApplyAdam."""
    if op in _OPS or op in VARIABLES:
        return True
    if not is_op(op) or not is_op(f"Resource{op}") or row_of(f"Resource{op}").kernel is None:
        return False
    outputs = signature_of(op).outputs
    return len(outputs) == 1 and outputs[0].is_ref


def ref_runner(call: Call, resources: ResourceManager) -> Runner:
    attrs = call.attrs
    if call.name in VARIABLES:
        handle = Handle(attrs["container"], attrs["shared_name"])
        ref = Ref(resources, handle, attrs["dtype"], attrs["shape"])
        return lambda inputs: [ref]
    function = _OPS.get(call.name) or partial(_run_twin, _twin(call))
    places = [place for place, arg in enumerate(call.signature.inputs) if arg.is_ref]

    def run(inputs: Sequence[Any]) -> list[Any]:
        if any(type(inputs[place]) is not Ref for place in places):
            raise InvalidArgumentError("it needs a variable, but got a value: was that one fed?")
        return [call.guarded(inputs, function, call, *inputs)]

    return run


def _twin(call: Call) -> Call:
    name, attrs = f"Resource{call.name}", {"dtype": call.attrs["T"], **call.attrs}
    return Call(name, {key: attrs[key] for key in signature_of(name).attrs if key in attrs})


def _run_twin(twin: Call, call: Call, ref: Ref, *rest: Any) -> Ref:
    inputs = [ref, *rest]
    for place, each in enumerate(inputs):
        if type(each) is Ref:
            each.variable()  # says which one has no value
            inputs[place] = each.handle
    twin.run(np, inputs, ref.resources)
    return ref
