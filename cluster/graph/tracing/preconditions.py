"""What a kernel checks of its inputs' values on NumPy, and cannot check of traced ones."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cluster.eager.kernels.numerics import is_integer
from cluster.graph.tracing.special import TracedNode


def _divisor(traced: TracedNode, x: Any, y: Any) -> None:
    if is_integer(y) and x.size:
        traced.check((y != 0).all(), "integer division by zero")


def _exponent(traced: TracedNode, x: Any, y: Any) -> None:
    if is_integer(y) and x.size:
        traced.check((y >= 0).all(), "integers cannot be raised to negative powers")


def _labels(traced: TracedNode, features: Any, labels: Any) -> None:
    traced.check_range(labels, 0, features.shape[-1], "a label")


def _segment_ids(traced: TracedNode, data: Any, ids: Any, count: Any) -> None:
    if data.size:  # a negative id drops its row
        traced.check(ids.max() < count, f"a segment id is not in [0, {count})")


def _boxes(traced: TracedNode, image: Any, boxes: Any, box_ind: Any, crop_size: Any) -> None:
    traced.check_range(box_ind, 0, len(image), "a box's index")
    traced.check((abs(boxes) < np.inf).all(), "the corners of every box must be finite")


PRECONDITIONS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(
        ("Div", "FloorDiv", "FloorMod", "Mod", "RealDiv", "TruncateDiv", "TruncateMod"), _divisor
    ),
    **{f"UnsortedSegment{kind}": _segment_ids for kind in ("Max", "Min", "Prod", "Sum")},
    "CropAndResize": _boxes,
    "Pow": _exponent,
    "SparseSoftmaxCrossEntropyWithLogits": _labels,
}
