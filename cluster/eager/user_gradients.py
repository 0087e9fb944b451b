"""A user's gradient function, as a rule of the op table."""

import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

from cluster.core.errors import InvalidArgumentError
from cluster.eager.gradients.rules import Keeps, Rule, Step
from cluster.eager.handlers import with_attrs
from cluster.eager.signature import Signature
from cluster.eager.tensor import Tensor
from cluster.eager.watcher import describe


def rule_for(signature: Signature, gradient: Callable[..., Any]) -> Rule:
    return Rule(partial(_derive, signature, gradient), Keeps.INPUTS)


def _derive(
    signature: Signature, gradient: Callable[..., Any], step: Step, g: Any, index: int
) -> Tensor:
    # One call gives every input's cotangent. They wait in the step, which keeps no outputs.
    if not step.outputs:
        result = with_attrs(gradient, signature, step.attrs)(g, *step.inputs)
        step.outputs = list(result) if isinstance(result, list | tuple) else [result]
    if len(step.outputs) != len(step.inputs):
        raise InvalidArgumentError(
            f"the gradient of {step.name} gave {len(step.outputs)} values: "
            f"give a tensor or None for each of its {len(step.inputs)} inputs"
        )
    x, cotangent = step.inputs[index], step.outputs[index]
    if cotangent is None:
        [cotangent] = x.context.execute("ZerosLike", [x])
    if type(cotangent) is not Tensor or (cotangent.shape, cotangent.dtype) != (x.shape, x.dtype):
        found = describe(cotangent) if type(cotangent) is Tensor else reprlib.repr(cotangent)
        raise InvalidArgumentError(
            f"the gradient of {step.name} gave {found} for input {index}: "
            f"give a tensor like that input, {describe(x)}"
        )
    return cotangent
