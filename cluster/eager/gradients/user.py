"""The gradient that a user gives to `Context.add_op`, as a rule."""

import reprlib
from collections.abc import Callable
from typing import Any

from cluster.core.errors import InvalidArgumentError
from cluster.eager.call import Call
from cluster.eager.functions.elementwise import zeros_like
from cluster.eager.gradients.rules import GradientRule, Keeps, RecordedOp
from cluster.eager.handlers import with_attrs
from cluster.eager.tensor import Tensor
from cluster.eager.user_ops import UserRow


def rule_of(call: Call) -> GradientRule | None:
    if isinstance(call.row, UserRow) and call.row.user_gradient is not None:
        return _adapt(with_attrs(call.row.user_gradient, call.signature, call.attrs))
    rule = call.row.gradient
    assert rule is None or isinstance(rule, GradientRule)
    return rule


def _adapt(function: Callable[..., Any]) -> GradientRule:
    """For one step. `function` gives every input's cotangent at once, so each `g` runs it once."""
    latest: Any = None
    found: list[Any] = []

    def derive(step: RecordedOp, g: Any, index: int) -> Tensor:
        nonlocal latest, found
        if g is not latest:
            given = function(g, *step.inputs)
            latest, found = g, list(given) if isinstance(given, list | tuple) else [given]
        if len(found) != len(step.inputs):
            raise InvalidArgumentError(
                f"the gradient of {step.name} must give {len(step.inputs)} values, one for each "
                f"input, not {len(found)}"
            )
        result, x = found[index], step.inputs[index]
        if result is None:
            return zeros_like(x)
        if type(result) is not Tensor or (result.shape, result.dtype) != (x.shape, x.dtype):
            raise InvalidArgumentError(
                f"the gradient of {step.name} must give a {x.dtype}{list(x.shape)} tensor "
                f"for input {index}, not {reprlib.repr(result)}"
            )
        return result

    return GradientRule(derive, Keeps.INPUTS)
