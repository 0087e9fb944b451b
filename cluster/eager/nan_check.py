"""The custom device that stops at the first NaN."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.core.callers import user_line
from cluster.core.errors import InvalidArgumentError
from cluster.eager.tensor import Tensor
from cluster.eager.watcher import Run, Watcher, describe, local_arrays, switch


class NanCheck(Watcher):
    """Raises InvalidArgumentError from the first op that gives a NaN, or with `inf` an infinity."""

    def __init__(self, *, inf: bool = False, all_ops: bool = True) -> None:
        super().__init__(all_ops)
        self._inf = switch("inf", inf)

    def _watch(self, name: str, inputs: Sequence[Any], run: Run) -> list[Tensor]:
        outputs = run()
        for output in outputs:
            if found := _find(output, self._inf):
                raise InvalidArgumentError(
                    f"{name} gave {found} at {user_line()}, in its output {describe(output)}. "
                    f"Its inputs: {', '.join(map(_describe_input, inputs)) or 'none'}"
                )
        return outputs


def _describe_input(value: Any) -> str:
    found = _find(value, inf=True)
    return f"{describe(value)} (which already had {found})" if found else describe(value)


def _find(value: Any, inf: bool) -> str | None:
    found = None
    for array in local_arrays(value):
        if array.dtype.kind in "fcV":  # ml_dtypes' floats are V
            with np.errstate(invalid="ignore"):
                if np.isnan(array).any():
                    return "a NaN"
                if inf and np.isinf(array).any():
                    found = "an infinity"
    return found
