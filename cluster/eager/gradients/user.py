"""The gradient that a user gives to `Context.add_op`, as a rule."""

import reprlib
from collections.abc import Callable
from typing import Any

from cluster.core.errors import InvalidArgumentError
from cluster.eager.call import Call
from cluster.eager.functions.elementwise import zeros_like
from cluster.eager.gradients.rules import Keeps, Rule, Step
from cluster.eager.tensor import Tensor
from cluster.eager.user_ops import UserRow, own_attrs


def rule_of(call: Call) -> Rule | None:
    if isinstance(call.row, UserRow) and call.row.user_gradient is not None:
        return _adapt(call.row.user_gradient, own_attrs(call.signature, call.attrs))
    rule = call.row.gradient
    assert rule is None or isinstance(rule, Rule)
    return rule


def _adapt(function: Callable[..., Any], attrs: dict[str, Any]) -> Rule:
    """For one step. `function` gives every input's cotangent at once, so it runs only once."""
    found: list[Any] = []

    def derive(step: Step, g: Any, index: int) -> Tensor:
        if not found:
            pairs = zip(g if isinstance(g, list) else [g], step.outputs, strict=True)
            cotangents = [zeros_like(output) if each is None else each for each, output in pairs]
            given = function(step.inputs, step.outputs, cotangents, **attrs)
            found.extend(given if isinstance(given, list | tuple) else [given])
        if len(found) != len(step.inputs):
            raise InvalidArgumentError(
                f"the gradient of {step.name} must give {len(step.inputs)} values, one for each "
                f"input, not {len(found)}"
            )
        result, primal = found[index], step.inputs[index]
        if type(result) is not Tensor or (result.shape, result.dtype) != (
            primal.shape,
            primal.dtype,
        ):
            raise InvalidArgumentError(
                f"the gradient of {step.name} must give a {primal.dtype}{list(primal.shape)} tensor "
                f"for input {index}, not {reprlib.repr(result)}"
            )
        return result

    return Rule(derive, Keeps.INPUTS | Keeps.OUTPUTS)
