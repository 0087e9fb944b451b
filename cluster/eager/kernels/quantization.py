"""Fake quantization: floats rounded to the grid that an integer model would use.

TensorFlow's two ops count steps differently, one by dividing and one by multiplying, and so round
a few values differently. Each is followed here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.numerics import require_scalars
from cluster.eager.table import Namespace, kernel


def _levels(num_bits: int, narrow_range: bool) -> tuple[Any, Any]:
    if not 2 <= num_bits <= 16:
        raise InvalidArgumentError(f"num_bits must be from 2 to 16, not {num_bits}")
    return np.float32(narrow_range), np.float32(2**num_bits - 1)


def _rounded(
    x: Array, low: Any, step: Any, levels: tuple[Any, Any], in_steps: Callable[[Any], Any]
) -> Any:
    first, last = levels
    # The range moves a little, so that zero is on the grid.
    zero = np.float32(np.floor(np.float64(np.clip(first - low / step, first, last)) + 0.5))
    start, stop = (first - zero) * step, (last - zero) * step
    shifted = np.maximum(np.minimum(x, stop), start) - start
    return np.floor(in_steps(shifted) - np.floor(in_steps(-start) + 0.5) + 0.5) * step


@kernel("FakeQuantWithMinMaxVars", host_only=True)
def fake_quant_vars(
    xp: Namespace, x: Array, low: Array, high: Array, *, num_bits: int, narrow_range: bool
) -> Any:
    require_scalars(min=low, max=high)
    first, last = levels = _levels(num_bits, narrow_range)
    if low == 0 and high == 0:
        return np.zeros_like(x)
    step = (high - low) / (last - first)
    return _rounded(x, low, step, levels, lambda length: length / step)


@kernel("FakeQuantWithMinMaxArgs", host_only=True)
def fake_quant_args(
    xp: Namespace, x: Array, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Any:
    if not min < max:
        raise InvalidArgumentError(f"min, {min}, must be below max, {max}")
    first, last = levels = _levels(num_bits, narrow_range)
    span, count = np.float32(max) - np.float32(min), last - first
    return _rounded(
        x, np.float32(min), span / count, levels, lambda length: length * (count / span)
    )
