"""Gradients of elementwise ops. At ties and kinks they are JAX's."""

import math
from collections.abc import Callable

from cluster.eager.functions.arguments import run
from cluster.eager.functions.elementwise import (
    cos,
    exp,
    floor_divide,
    log,
    rsqrt,
    sin,
    square,
    where,
)
from cluster.eager.gradients.rules import (
    Keeps,
    RecordedOp,
    add_gradients,
    flat,
    gradient,
    unbroadcast,
)
from cluster.eager.tensor import Tensor

_ERF_SLOPE = 2 / math.sqrt(math.pi)

_FLAT = "Ceil Floor FloorDiv OnesLike Rint Round Sign StopGradient ZerosLike"

_FROM_INPUT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Abs": lambda g, x: where(x >= 0, g, -g),
    "Acos": lambda g, x: -g * rsqrt(1 - square(x)),
    "Asin": lambda g, x: g * rsqrt(1 - square(x)),
    "Atan": lambda g, x: g / (1 + square(x)),
    "Cos": lambda g, x: -g * sin(x),
    "Cosh": lambda g, x: g * run("Sinh", x),
    "Erf": lambda g, x: g * exp(-square(x)) * _ERF_SLOPE,
    "Erfc": lambda g, x: g * exp(-square(x)) * -_ERF_SLOPE,
    "Expm1": lambda g, x: g * exp(x),
    "Log": lambda g, x: g / x,
    "Log1p": lambda g, x: g / (x + 1),
    "Relu6": lambda g, x: where((x > 0) & (x < 6), g, 0),
    "Sin": lambda g, x: g * cos(x),
    "Sinh": lambda g, x: g * run("Cosh", x),
    "Softplus": lambda g, x: g * run("Sigmoid", x),
    "Square": lambda g, x: g * (x * 2),
}
_FROM_OUTPUT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Elu": lambda g, y: where(y > 0, g, g * (y + 1)),
    "Exp": lambda g, y: g * y,
    "Reciprocal": lambda g, y: -g * square(y),
    "Relu": lambda g, y: run("ReluGrad", g, y),
    "Rsqrt": lambda g, y: g * (y * square(y) * -0.5),
    "Sigmoid": lambda g, y: run("SigmoidGrad", y, g),
    "Sqrt": lambda g, y: g * (0.5 / y),
    "Tan": lambda g, y: g * (1 + square(y)),
    "Tanh": lambda g, y: run("TanhGrad", y, g),
}


def _share(g: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return where(wins, g, where(ties, g * 0.5, 0))


def _by_base(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return g * (y * where(y == 0, where(x == 0, 1, x), x) ** (y - 1))


# For each input, its cotangent before broadcasting is undone, from g and all the inputs.
_OF_SEVERAL: dict[str, tuple[Callable[..., Tensor], ...]] = {
    "FloorMod": (lambda g, x, y: g, lambda g, x, y: -g * floor_divide(x, y)),
    "Maximum": (lambda g, x, y: _share(g, x > y, x == y), lambda g, x, y: _share(g, y > x, x == y)),
    "Minimum": (lambda g, x, y: _share(g, x < y, x == y), lambda g, x, y: _share(g, y < x, x == y)),
    "Pow": (_by_base, lambda g, x, y: g * (x**y * log(where(x == 0, 1, x)))),
    "RealDiv": (lambda g, x, y: g / y, lambda g, x, y: -g * (x / y / y)),
    "SquaredDifference": (lambda g, x, y: g * (x - y) * 2, lambda g, x, y: g * (y - x) * 2),
    "ReluGrad": (lambda g, dy, y: run("ReluGrad", g, y), lambda g, dy, y: run("ZerosLike", y)),
    "SigmoidGrad": (lambda g, y, dy: g * dy * (1 - y * 2), lambda g, y, dy: g * y * (1 - y)),
    "TanhGrad": (lambda g, y, dy: g * dy * y * -2, lambda g, y, dy: g * (1 - square(y))),
}
_OF_SEVERAL["Div"] = _OF_SEVERAL["RealDiv"]


@gradient(*_FROM_INPUT, keeps=Keeps.INPUTS)
def _from_input(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return _FROM_INPUT[step.name](g, step.inputs[0])


@gradient(*_FROM_OUTPUT, keeps=Keeps.OUTPUTS)
def _from_output(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return _FROM_OUTPUT[step.name](g, step.outputs[0])


@gradient(*_OF_SEVERAL, keeps=Keeps.INPUTS)
def _of_several(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return unbroadcast(_OF_SEVERAL[step.name][index](g, *step.inputs), step.shapes[index])


@gradient("Add", "AddV2", "AddN", "BroadcastTo")
@gradient(
    "CheckNumerics", "EnsureShape", "Identity", "Snapshot", "XlaSharding", "Relayout", "CopyToMesh"
)
def _add(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return unbroadcast(g, step.shapes[index])


@gradient("Sub")
def _subtract(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    g = unbroadcast(g, step.shapes[index])
    return -g if index else g


@gradient("Mul", keeps=Keeps.OTHER_INPUTS)
def _multiply(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return unbroadcast(g * step.inputs[1 - index], step.shapes[index])


@gradient("SelectV2")
def _select(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    condition = step.inputs[0]
    picked = where(condition, g, 0) if index == 1 else where(condition, 0, g)
    return unbroadcast(picked, step.shapes[index])


@gradient("Select")
def _select_rows(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    choices = (g, run("ZerosLike", g))
    return run("Select", step.inputs[0], *(choices if index == 1 else choices[::-1]))


@gradient("ClipByValue", keeps=Keeps.INPUTS)
def _clip(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    x, low, high = step.inputs  # the op is maximum(minimum(x, high), low)
    capped = run("Minimum", x, high)
    g = _OF_SEVERAL["Maximum"][index == 1](g, capped, low)
    if index != 1:
        g = _OF_SEVERAL["Minimum"][index == 2](g, x, high)
    return unbroadcast(g, step.shapes[index])


@gradient("LeakyRelu", keeps=Keeps.INPUTS)
def _leaky_relu(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return where(step.inputs[0] >= 0, g, g * float(step.attrs["alpha"]))


add_gradients(dict.fromkeys(_FLAT.split(), flat))
add_gradients(
    {
        "Cast": lambda step, g, index: g.astype(step.attrs["SrcT"]),
        "Fill": lambda step, g, index: g.sum(),
        "Neg": lambda step, g, index: -g,
    }
)
