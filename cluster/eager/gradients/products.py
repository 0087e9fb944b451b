"""Gradients of matrix products and Einstein sums."""

import numpy as np

from cluster.eager.functions.arguments import run
from cluster.eager.functions.elementwise import where
from cluster.eager.functions.products import contract, parse
from cluster.eager.functions.shapes import broadcast_to, expand_dims
from cluster.eager.gradients.rules import Keeps, RecordedOp, gradient
from cluster.eager.tensor import Tensor

_TRANSPOSES = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}


@gradient("MatMul", "BatchMatMul", "BatchMatMulV2", keeps=Keeps.OTHER_INPUTS)
def _matmul(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    name = "MatMul" if step.name == "MatMul" else "BatchMatMulV2"
    flags = _TRANSPOSES[name]
    flip_x, flip_y = (step.attrs[flag] for flag in flags)
    if step.shapes[index][:-2] != g.shape[:-2]:
        # One contraction sums over the batch too, with no product for each example.
        equation = f"...{'km' if flip_x else 'mk'},...{'nk' if flip_y else 'kn'}->...mn"
        return _operand_of(equation, step, g, index)
    x, y = step.inputs
    if index == 0:
        a, b, *flips = (y, g, flip_y, True) if flip_x else (g, y, False, not flip_y)
    else:
        a, b, *flips = (g, x, True, flip_x) if flip_y else (x, g, not flip_x, False)
    return run(name, a, b, **dict(zip(flags, flips, strict=True)))


@gradient("Einsum", keeps=Keeps.OTHER_INPUTS)
def _einsum(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return _operand_of(step.attrs["equation"], step, g, index)


def _operand_of(equation: str, step: RecordedOp, g: Tensor, index: int) -> Tensor:
    terms, output = parse(equation, tuple(map(len, step.shapes)))
    term, shape = terms[index], step.shapes[index]
    others = [at for at in range(len(terms)) if at != index]
    operands = [*(step.inputs[at] for at in others), g]
    labels = [*(terms[at] for at in others), output]
    sizes = dict(zip(output, g.shape, strict=True))
    for at in others:
        sizes = dict(zip(terms[at], step.shapes[at], strict=True)) | sizes
    # The gradient is the same all along a dimension that only this operand has. One that was
    # broadcast is summed.
    kept = [
        axis
        for axis, label in enumerate(term)
        if term.index(label) == axis and sizes.get(label) == shape[axis]
    ]
    g = contract(operands, labels, "".join(term[axis] for axis in kept))
    g = broadcast_to(expand_dims(g, [at for at in range(len(term)) if at not in kept]), shape)
    for axis, label in enumerate(term):
        if (first := term.index(label)) != axis:  # a repeated label reads only the diagonal
            places = np.indices(shape, sparse=True)
            g = where(places[first] == places[axis], g, 0)
    return g
