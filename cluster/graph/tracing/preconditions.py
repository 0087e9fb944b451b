"""What a kernel checks of its inputs' values on NumPy, and cannot check of traced ones."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cluster.eager.kernels.numerics import is_integer
from cluster.graph.tracing.special import Site


def _divisor(site: Site, x: Any, y: Any) -> None:
    if is_integer(y) and x.size:
        site.check((y != 0).all(), "integer division by zero")


def _exponent(site: Site, x: Any, y: Any) -> None:
    if is_integer(y) and x.size:
        site.check((y >= 0).all(), "integers cannot be raised to negative powers")


def _labels(site: Site, features: Any, labels: Any) -> None:
    site.check_range(labels, 0, features.shape[-1], "a label")


def _segment_ids(site: Site, data: Any, ids: Any, count: Any) -> None:
    if data.size:  # a negative id drops its row
        site.check(ids.max() < count, f"a segment id is not in [0, {count})")


def _boxes(site: Site, image: Any, boxes: Any, box_ind: Any, crop_size: Any) -> None:
    site.check_range(box_ind, 0, len(image), "a box's index")
    site.check((abs(boxes) < np.inf).all(), "the corners of every box must be finite")


PRECONDITIONS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(
        ("Div", "FloorDiv", "FloorMod", "Mod", "RealDiv", "TruncateDiv", "TruncateMod"), _divisor
    ),
    **{f"UnsortedSegment{kind}": _segment_ids for kind in ("Max", "Min", "Prod", "Sum")},
    "CropAndResize": _boxes,
    "Pow": _exponent,
    "SparseSoftmaxCrossEntropyWithLogits": _labels,
}
