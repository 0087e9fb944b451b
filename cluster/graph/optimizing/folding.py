"""Nodes whose outputs are known before any run become constants.

A constant waits for whatever the node waited for. That keeps it in its branch and its loop, and
keeps the errors and effects that came before it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array, Opaque
from cluster.core.errors import Error
from cluster.eager.call import Call
from cluster.graph.ir import Node, Port
from cluster.graph.optimizing.shape_rules import RULES, infer_shape, is_static
from cluster.graph.optimizing.sweep import Sweep
from cluster.graph.values import row_major

MAX_FOLDED_BYTES = 128 << 10  # a larger result is folded only if its inputs took as much room
MAX_INPUT_BYTES = 64 << 20
_MAX_OUTPUTS = 1024
_FAILURES = (Error, ArithmeticError, ValueError, TypeError, IndexError)  # left for the run to raise


def _product(sizes: Array) -> int:
    return math.prod(abs(int(size)) for size in sizes.flat[:64])


def _spread(data: Array, count: int) -> int:
    return data.size * count


def _largest(*indices: Array) -> int:
    return 1 + max(int(each.max(initial=0)) for each in indices)


# For ops with no shape rule whose results may dwarf their inputs: a bound on the elements.
_MOST_ELEMENTS: dict[str, Any] = {
    "Range": lambda start, limit, delta: abs((limit.item() - start.item()) / delta.item()),
    "LinSpace": lambda start, stop, count: _product(count),
    "Einsum": lambda *inputs: math.prod(each.size for each in inputs),
    "GatherNd": lambda params, indices: params.size * math.prod(indices.shape[:-1]),
    "CropAndResize": lambda image, boxes, _, size: len(boxes) * image.shape[-1] * _product(size),
    "SpaceToBatchND": lambda x, block, paddings: _spread(x, _product(paddings + 1)),
    "DynamicStitch": lambda *inputs: _spread(inputs[-1], _largest(*inputs[: len(inputs) // 2])),
    "SparseToDense": lambda indices, shape, *_: _product(shape),
    **dict.fromkeys(
        ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea"),
        lambda images, size: len(images) * images.shape[-1] * _product(size),
    ),
    **dict.fromkeys(
        [f"UnsortedSegment{kind}" for kind in ("Sum", "Max", "Min", "Prod")],
        lambda data, ids, count: math.prod(data.shape[ids.ndim :]) * _product(count),
    ),
    **dict.fromkeys(
        [f"Segment{kind}" for kind in ("Sum", "Mean", "Max", "Min", "Prod")],
        lambda data, ids: math.prod(data.shape[1:]) * _largest(ids),
    ),
    **dict.fromkeys(
        ("AvgPoolGrad", "Conv2DBackpropInput", "DepthwiseConv2dNativeBackpropInput"),
        lambda sizes, *_: _product(sizes),
    ),
}


def fold_constants(sweep: Sweep, node: Node) -> None:
    if not node.inputs or any(sweep.value(port) is None for port in node.inputs):
        return
    if sweep.scope.is_pure(node):
        controls = sweep.inherited(node, (port.node for port in node.inputs))
        if controls is not None and (results := _evaluate(sweep, node)):
            _replace(sweep, node, results, controls)


def fold_shapes(sweep: Sweep, node: Node) -> None:
    if node.op in ("Shape", "ShapeN", "Size", "Rank"):
        results = [_measure(sweep, node, port) for port in node.inputs]
        read = node.inputs
    elif node.op == "StridedSlice" and sweep.nodes[node.inputs[0].node].op == "Shape":
        results, read = [_known_sizes(sweep, node)], node.inputs
    else:
        return
    known = [result for result in results if result is not None]
    if len(known) == len(results) and all(sweep.can_wait_for(port.node) for port in read):
        controls = dict.fromkeys([*node.controls, *(port.node for port in read)])
        _replace(sweep, node, known, list(controls))


def _measure(sweep: Sweep, node: Node, port: Port) -> Array | None:
    shape = sweep.shape(port)
    if shape is not None and node.op == "Rank":
        return np.array(len(shape), np.int32)
    if not is_static(shape):
        return None
    try:
        return np.array(math.prod(shape) if node.op == "Size" else shape, node.get("out_type"))
    except OverflowError:
        return None


def _known_sizes(sweep: Sweep, node: Node) -> Array | None:
    """A slice of a shape, such as all but the batch, that takes only sizes which are known."""
    shape = sweep.shape(sweep.nodes[node.inputs[0].node].inputs[0])
    bounds = [sweep.value(port) for port in node.inputs[1:]]
    if shape is None or any(bound is None for bound in bounds):
        return None
    try:
        [sizes] = Call(node.op, node.attrs()).run(np, [np.array(shape, node.get("T")), *bounds])
    except _FAILURES:
        return None
    return None if (sizes < 0).any() else np.asarray(sizes)


def _evaluate(sweep: Sweep, node: Node) -> list[Array] | None:
    inputs: list[Any] = [sweep.value(port) for port in node.inputs]
    if sum(each.nbytes for each in inputs) > MAX_INPUT_BYTES:
        return None
    stored = {port: _stored_bytes(each) for port, each in zip(node.inputs, inputs, strict=True)}
    limit = min(max(MAX_FOLDED_BYTES, sum(stored.values())), sweep.scope.budget.left)
    try:
        call = Call(node.op, node.attrs())
        kinds: Sequence[Any] = call.output_dtypes
        if not 0 < len(kinds) <= _MAX_OUTPUTS or any(isinstance(kind, Opaque) for kind in kinds):
            return None
        if not _foreseen_elements(sweep, node, inputs) * kinds[0].itemsize <= limit:
            return None
        results = call.run(np, row_major(inputs))
    except _FAILURES:
        return None
    size = sum(map(_bytes, results))
    if size > limit:
        return None
    sweep.scope.budget.left -= size
    return results


def _foreseen_elements(sweep: Sweep, node: Node, inputs: list[Array]) -> float:
    if node.op in _MOST_ELEMENTS:
        return float(_MOST_ELEMENTS[node.op](*inputs))
    shape = infer_shape(node, map(sweep.known, node.inputs))
    if is_static(shape):
        return math.prod(shape)
    # Where a rule gives up, only small inputs are tried.
    is_small = sum(each.nbytes for each in inputs) <= MAX_FOLDED_BYTES
    return 0 if is_small or node.op not in RULES else math.inf


def _bytes(value: Array) -> int:
    return value.nbytes + (sum(map(len, value.flat)) if value.dtype == STRING else 0)


def _stored_bytes(value: Array) -> int:
    """A file holds one value that fills a shape only once."""
    return _bytes(value) if any(value.strides) else value.itemsize


def _replace(sweep: Sweep, node: Node, results: list[Array], controls: list[str]) -> None:
    if len(results) == 1:
        _make_constant(sweep, node, results[0], controls)
    elif not sweep.is_opaque(node.name):
        for index, result in enumerate(results):
            constant = node.copy()
            constant.name = f"{node.name}/folded_{index}"
            while constant.name in sweep.nodes:
                constant.name += "_"
            constant.proto.attr.pop("_output_shapes", None)
            _make_constant(sweep, constant, result, controls)
            sweep.visit(sweep.scope.body.add(constant))
            sweep.forwarded[Port(node.name, index)] = Port(constant.name)


def _make_constant(sweep: Sweep, node: Node, value: Array, controls: list[str]) -> None:
    sweep.become(node, "Const", [], value=value, dtype=value.dtype)
    node.controls = list(controls)
