"""Ops that give back an input, bit for bit, become an Identity of it.

`x + 0.0` is not among them, since it turns -0.0 into 0.0. Nor is a complex `x * 1`, which turns
an infinite part into NaN.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cluster.core.dtypes import Array, Shape
from cluster.graph.ir import Node, Port
from cluster.graph.optimizing.scope import is_placed_with
from cluster.graph.optimizing.shape_rules import infer_shape, is_static, ops
from cluster.graph.optimizing.sweep import Sweep
from cluster.graph.values import encode_shape

BOOL = ops("bool")
INTEGERS = ops("int8 int16 int32 int64 uint8 uint16 uint32 uint64")
FLOATS = ops("bfloat16 float16 float32 float64")
REALS = INTEGERS | FLOATS
_EITHER, _RIGHT = (1, 0), (1,)


class Neutral(NamedTuple):
    """An op's identity element, with the inputs and dtypes for which it is one."""

    value: float
    places: tuple[int, ...]
    dtypes: frozenset[str]


_NEUTRALS = {
    "Add": Neutral(-0.0, _EITHER, REALS),
    "AddV2": Neutral(-0.0, _EITHER, REALS),
    "Sub": Neutral(0.0, _RIGHT, REALS),
    "Mul": Neutral(1, _EITHER, REALS),
    "Div": Neutral(1, _RIGHT, REALS),
    "RealDiv": Neutral(1, _RIGHT, FLOATS),
    "FloorDiv": Neutral(1, _RIGHT, INTEGERS),
    "TruncateDiv": Neutral(1, _RIGHT, INTEGERS),
    "Pow": Neutral(1, _RIGHT, INTEGERS),
    "LogicalAnd": Neutral(True, _EITHER, BOOL),
    "LogicalOr": Neutral(False, _EITHER, BOOL),
}
_INVOLUTIONS = {"Neg": REALS | ops("complex64 complex128"), "LogicalNot": BOOL}  # f(f(x)) is x
_IDEMPOTENT = dict.fromkeys(ops("Abs Ceil Floor Relu Relu6 Rint Round"), REALS)  # f(f(x)) is f(x)


def _is_vector(value: Array, items: Any) -> bool:
    return value.shape == (len(items),) and value.tolist() == list(items)


def _reshapes_nothing(shape: Shape, sizes: Array) -> bool:
    if sizes.shape != (len(shape),) or (sizes == -1).sum() > 1:
        return False
    pairs = zip(shape, sizes.tolist(), strict=True)
    return all(new in (old, -1) for old, new in pairs) and not (-1 in sizes and 0 in sizes)


def _slices_nothing(shape: Shape, begin: Array, size: Array) -> bool:
    if not _is_vector(begin, [0] * len(shape)) or size.shape != begin.shape:
        return False
    return all(new in (old, -1) for old, new in zip(shape, size.tolist(), strict=True))


def _pads_nothing(shape: Shape, paddings: Array) -> bool:
    return paddings.shape == (len(shape), 2) and not paddings.any()


# Whether an op leaves its first input alone, given that input's shape and the others' values.
_IDLE: dict[str, Callable[..., bool]] = {
    "BroadcastTo": lambda shape, sizes: is_static(shape) and _is_vector(sizes, shape),
    "Pad": _pads_nothing,
    "Reshape": _reshapes_nothing,
    "Slice": _slices_nothing,
    "Tile": lambda shape, multiples: _is_vector(multiples, [1] * len(shape)),
    "Transpose": lambda shape, perm: _is_vector(perm, range(len(shape))),
}


def simplify_arithmetic(sweep: Sweep, node: Node) -> None:
    rules = _RULES.get(node.op)
    # `variable * 1` is how a graph copies a ref variable before it changes.
    if rules and sweep.is_plain(node) and not sweep.reads_variable(node):
        for rule in rules:
            if rule(sweep, node):
                return


def _dtype(node: Node) -> Any:
    return node.get("T") or node.get("SrcT") or np.dtype(bool)


def _dtype_name(node: Node) -> str:
    return getattr(_dtype(node), "name", "")


def _pass_on(sweep: Sweep, node: Node, port: Port, dropped: list[Port]) -> bool:
    controls = sweep.inherited(node, (each.node for each in dropped))
    if controls is not None:
        sweep.become(node, "Identity", [port], T=_dtype(node))
        node.controls = controls
    return controls is not None


def _inner(sweep: Sweep, node: Node) -> Node | None:
    """The node's first input, if that is the same op and may be skipped."""
    inner = sweep.nodes[node.inputs[0].node]
    if inner.op != node.op or sweep.is_opaque(inner.name) or not is_placed_with(inner, node):
        return None
    return inner if sweep.is_plain(inner) and not sweep.reads_variable(inner) else None


def _drop_neutral(sweep: Sweep, node: Node) -> bool:
    neutral = _NEUTRALS[node.op]
    for place in neutral.places:
        operand, other = node.inputs[place], node.inputs[1 - place]
        value = sweep.value(operand)
        if (
            value is not None
            and value.dtype.name in neutral.dtypes
            and _fits_within(value.shape, sweep.shape(other))
            and _is_all(value, neutral.value)
        ):
            return _pass_on(sweep, node, other, [operand])
    return False


def _fits_within(small: Shape, shape: Shape | None) -> bool:
    """Whether broadcasting with `small` leaves `shape` as it is, and cannot fail."""
    if shape is None or len(small) > len(shape):
        return not small
    return all(size in (1, own) for size, own in zip(small[::-1], shape[::-1], strict=False))


def _is_all(value: Array, item: float) -> bool:
    stored = value if any(value.strides) else value.flat[:1]
    bits = f"u{value.itemsize}"
    return bool((stored.view(bits) == np.array(item).astype(value.dtype).view(bits)).all())


def _drop_idle(sweep: Sweep, node: Node) -> bool:
    first, *rest = node.inputs
    shape, values = sweep.shape(first), [sweep.value(port) for port in rest]
    if shape is None or any(value is None for value in values):
        return False
    return _IDLE[node.op](shape, *values) and _pass_on(sweep, node, first, rest)


def _drop_single(sweep: Sweep, node: Node) -> bool:
    is_single = len(node.inputs) == 1 and _dtype_name(node) in REALS
    return is_single and _pass_on(sweep, node, node.inputs[0], [])


def _drop_cast(sweep: Sweep, node: Node) -> bool:
    return _dtype(node) == node.get("DstT") and _pass_on(sweep, node, node.inputs[0], [])


def _drop_bitcast(sweep: Sweep, node: Node) -> bool:
    """Of floats it stays, since it has no gradient and an Identity has one."""
    is_idle = _dtype(node) == node.get("type") and _dtype_name(node) in INTEGERS
    return is_idle and _pass_on(sweep, node, node.inputs[0], [])


def _drop_squeeze(sweep: Sweep, node: Node) -> bool:
    shape = sweep.shape(node.inputs[0])
    is_idle = is_static(shape) and 1 not in shape and not node.get("squeeze_dims")
    return is_idle and _pass_on(sweep, node, node.inputs[0], [])


def _drop_met_check(sweep: Sweep, node: Node) -> bool:
    shape, wanted = sweep.shape(node.inputs[0]), node.get("shape")
    is_met = wanted is None or (
        shape is not None
        and len(shape) == len(wanted)
        and all(size in (-1, own) for size, own in zip(wanted, shape, strict=True))
    )
    return is_met and _pass_on(sweep, node, node.inputs[0], [])


def _drop_whole_slice(sweep: Sweep, node: Node) -> bool:
    first, *bounds = node.inputs
    shape, strides = sweep.shape(first), sweep.value(bounds[-1])
    if not is_static(shape) or strides is None or not (strides == 1).all():
        return False
    is_whole = infer_shape(node, map(sweep.known, node.inputs)) == shape
    return is_whole and _pass_on(sweep, node, first, bounds)


def _cancel_involution(sweep: Sweep, node: Node) -> bool:
    inner = _inner(sweep, node)
    if inner is None or _dtype_name(node) not in _INVOLUTIONS[node.op]:
        return False
    return _pass_on(sweep, node, inner.inputs[0], node.inputs)


def _drop_repeat(sweep: Sweep, node: Node) -> bool:
    if _inner(sweep, node) is None or _dtype_name(node) not in _IDEMPOTENT[node.op]:
        return False
    return _pass_on(sweep, node, node.inputs[0], [])


def _cancel_transposes(sweep: Sweep, node: Node) -> bool:
    inner = _inner(sweep, node)
    if inner is None:
        return False
    source, first, second = (
        inner.inputs[0],
        sweep.value(inner.inputs[1]),
        sweep.value(node.inputs[1]),
    )
    if first is None or second is None or first.ndim != 1 or first.size > 64:
        return False
    if not (
        _is_vector(np.sort(first), range(first.size)) and _is_vector(second, np.argsort(first))
    ):
        return False
    if not _pass_on(sweep, node, source, [*node.inputs, inner.inputs[1]]):
        return False
    # The pair failed on any other rank, and so does this, unless the rank is known to be right.
    rank = encode_shape((-1,) * first.size)
    sweep.become(node, "EnsureShape", [source], T=_dtype(node), shape=rank)
    _drop_met_check(sweep, node)
    return True


def _skip_reshape(sweep: Sweep, node: Node) -> bool:
    """A reshape that cannot fail is of no use to a second one."""
    inner = _inner(sweep, node)
    if inner is None:
        return False
    before, sizes = sweep.shape(inner.inputs[0]), sweep.value(inner.inputs[1])
    after = sweep.shape(node.inputs[0])
    if sizes is None or sizes.ndim != 1 or not (is_static(before) and is_static(after)):
        return False
    controls = sweep.inherited(node, [inner.name, inner.inputs[1].node])
    # The zeros of an empty tensor's shape have a say in what a later -1 means.
    if math.prod(before) == math.prod(after) > 0 and controls is not None:
        node.inputs[0], node.controls = inner.inputs[0], controls
    return False  # what is left may be idle


_RULES: dict[str, tuple[Callable[[Sweep, Node], bool], ...]] = {
    **dict.fromkeys(_NEUTRALS, (_drop_neutral,)),
    **dict.fromkeys(_IDLE, (_drop_idle,)),
    **dict.fromkeys(_INVOLUTIONS, (_cancel_involution,)),
    **dict.fromkeys(_IDEMPOTENT, (_drop_repeat,)),
    "AddN": (_drop_single,),
    "Bitcast": (_drop_bitcast,),
    "Cast": (_drop_cast,),
    "EnsureShape": (_drop_met_check,),
    "Reshape": (_skip_reshape, _drop_idle),
    "Squeeze": (_drop_squeeze,),
    "StridedSlice": (_drop_whole_slice,),
    "Transpose": (_drop_idle, _cancel_transposes),
}
