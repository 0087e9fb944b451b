"""Puts a run's steps on the tape of `ops.value_and_grad`.

A value that depends on a parameter moves through the run as a tensor of the tape's context, which
need not be the session's. Each step computes just what it would with no tape.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cluster.core.dtypes import RESOURCE, DType
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.context import Context
from cluster.eager.recorder import OpRecorder
from cluster.eager.tensor import Tensor
from cluster.graph.running.control import Calling
from cluster.graph.running.plan import Step

Run = Callable[[list[Any]], Any]


def is_followed(value: Any) -> bool:
    """Whether `value` depends on a parameter that is being differentiated by."""
    if type(value) is not Tensor or (recorder := value.context.recorder) is None:
        return False
    return recorder.follows(value)


def taping_context(values: Iterable[Any]) -> Context | None:
    """The context whose tape follows any of `values`."""
    contexts = {each.context for each in values if is_followed(each)}
    if len(contexts) > 1:
        raise InvalidArgumentError(
            "the feeds depend on parameters of several contexts: make them in one"
        )
    return next(iter(contexts), None)


def recorded(step: Step, run: Run) -> Run:
    """`run`, for a run in which some values are followed."""
    if step.callees and step.gradient_refusal:
        return partial(_call_without_gradient, step.gradient_refusal, run)
    return run if step.call is None else partial(_op, step, run)


def as_result(context: Context, value: Any) -> Any:
    """A fetched value as a tensor, so that its type does not depend on the branch taken."""
    return _tensor(context, value) if isinstance(value, np.ndarray | Tensor) else value


def _op(step: Step, run: Run, inputs: list[Any]) -> Any:
    call, context = step.call, taping_context(inputs)
    assert call is not None
    if context is None:
        return run(inputs)
    if step.kind == "ref" or RESOURCE in call.input_dtypes:
        # A later read, perhaps in another run, would pass for a constant.
        raise UnimplementedError(
            "it stores a value that depends on a parameter, and no gradient passes through a "
            "variable, table, stack or TensorArray: feed ops.stop_gradient(x), or use graph.to_jax"
        )
    if call.name == "IdentityN" and not step.gradient_refusal:
        return inputs
    values = run([_plain(each) for each in inputs])
    tensors = list(map(partial(_tensor, context), inputs, call.input_dtypes))
    outputs = list(map(partial(_tensor, context), values, call.output_dtypes))
    if step.gradient_refusal:
        outputs = _recorder(context).refuse(step.gradient_refusal, tensors, outputs)
    else:
        outputs = _recorder(context).record(call.name, tensors, dict(call.attrs), outputs)
    return _where_followed(outputs, values)


def _call_without_gradient(refusal: str, run: Run, inputs: list[Any]) -> Calling:
    sources = list(filter(is_followed, inputs))
    values: list[Any] = yield from run(inputs)
    if (context := taping_context(sources)) is None:
        return values
    places = [at for at, each in enumerate(values) if isinstance(each, np.ndarray | Tensor)]
    outputs = [_tensor(context, values[at]) for at in places]
    for at, output in zip(
        places, _recorder(context).refuse(refusal, sources, outputs), strict=True
    ):
        if is_followed(output):
            values[at] = output
    return values


def _where_followed(tensors: Sequence[Tensor], values: Sequence[Any]) -> list[Any]:
    return [t if is_followed(t) else value for t, value in zip(tensors, values, strict=True)]


def _recorder(context: Context) -> OpRecorder:
    assert context.recorder is not None
    return context.recorder


def _plain(value: Any) -> Any:
    """The same value, off the tape: an array, or a new tensor on the same custom device."""
    if not is_followed(value):
        return value
    return value.payload if value._owner is None else value.alias()


def _tensor(context: Context, value: Any, dtype: DType | None = None) -> Tensor:
    if type(value) is Tensor:
        return value if value.context is context else context.adopt(value.numpy())
    return Tensor(context, context.host_cpu, value.dtype if dtype is None else dtype, value)
