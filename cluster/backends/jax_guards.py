"""Checks of an op's data that its kernel makes under NumPy, and cannot make while it is traced.

XLA clamps or drops an index that is out of range, and gives a number for an integer over zero.
So the op's program also looks for such a value, and the device raises if there is one.
A maximum across devices also drops NaNs, which are put back here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from cluster.eager.call import Call

Attrs: TypeAlias = Mapping[str, Any]


class Guard(NamedTuple):
    values: Any
    wrong: Any  # which of the values
    message: str  # with {} for one of those

    def verdict(self) -> Any:
        """How many values are wrong, and the largest of those."""
        values = jnp.asarray(self.values, np.int64)
        lowest = np.iinfo(np.int64).min
        return jnp.stack([jnp.sum(self.wrong), jnp.max(values, initial=lowest, where=self.wrong)])


def _below(what: str, values: Any, limit: int | tuple[int, ...]) -> Guard:
    wide = jnp.asarray(values, np.int64)
    wrong = (wide < 0) | (wide >= np.asarray(limit, np.int64))
    return Guard(wide, wrong, f"the {what} {{}} is not in [0, {limit})")


def _gather(inputs: Sequence[Any], attrs: Attrs) -> Guard:
    axis = int(inputs[2]) if len(inputs) > 2 else 0
    return _below("index", inputs[1], inputs[0].shape[axis])


def _points(indices: Any, shape: Sequence[int], attrs: Attrs) -> Guard | None:
    if attrs["bad_indices_policy"] == "IGNORE":
        return None
    return _below("index", indices, tuple(map(int, shape[: indices.shape[-1]])))


def _segments(inputs: Sequence[Any], attrs: Attrs) -> Guard:
    ids, count = jnp.asarray(inputs[1], np.int64), int(inputs[2])  # a negative id drops its row
    return Guard(ids, ids >= count, f"the segment id {{}} is not in [0, {count})")


def _divisor(inputs: Sequence[Any], attrs: Attrs) -> Guard | None:
    x, y = inputs
    if y.dtype.kind not in "iu" or not x.size:
        return None
    return Guard(y, y == 0, "integer division by {}")


def _exponent(inputs: Sequence[Any], attrs: Attrs) -> Guard | None:
    x, y = inputs
    if y.dtype.kind != "i" or not x.size:
        return None
    return Guard(y, y < 0, "an integer cannot be raised to the negative power {}")


_ROWS: dict[str, Callable[[Sequence[Any], Attrs], Guard | None]] = {
    "Gather GatherV2": _gather,
    "GatherNd TensorScatterAdd TensorScatterUpdate": lambda x, at: _points(x[1], x[0].shape, at),
    "ScatterNd": lambda x, at: _points(x[0], x[2], at),
    "SparseSoftmaxCrossEntropyWithLogits": lambda x, _: _below("label", x[1], x[0].shape[1]),
    "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin": _segments,
    "ReverseSequence": lambda x, at: _below("length", x[1], x[0].shape[at["seq_dim"]] + 1),
    "CropAndResize": lambda x, _: _below("box index", x[2], x[0].shape[0]),
    "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod": _divisor,
    "Pow": _exponent,
}
_EXTREMES = {"Max": 1, "UnsortedSegmentMax": 1, "Min": -1, "UnsortedSegmentMin": -1}
GUARDS = {name: guard for names, guard in _ROWS.items() for name in names.split()}


def keeping_nans(call: Call, inputs: Sequence[Any]) -> list[Any]:
    """The op's outputs. An extreme is taken twice, the second time of where the NaNs are."""
    outputs = call.run(jnp, inputs)
    sign = _EXTREMES.get(call.name)
    if sign is None or not jnp.issubdtype(inputs[0].dtype, jnp.floating):
        return outputs
    x, *rest = inputs
    [marks] = call.run(jnp, [jnp.where(jnp.isnan(x), sign, 0).astype(x.dtype), *rest])
    return [jnp.where(marks == sign, np.nan, outputs[0])]
