"""NumPy arrays, Python's scalars, and anything else that only has a shape and a dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.checkpoint.leaves import plain_values
from cluster.checkpoint.leaves.handler import LeafHandler, LeafShards, Target, whole
from cluster.checkpoint.leaves.staging import Staging
from cluster.core import dtypes
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError


class NumpyLeaves(LeafHandler):
    """It takes whatever no other handler owns. Every rank must have the same value."""

    def owns(self, kind: type) -> bool:
        return True

    def take(self, leaf: Any, staging: Staging) -> LeafShards:
        array = staging.copy(plain_values.to_array(leaf))
        return LeafShards(array.dtype, whole(array.shape), lambda: [array], must_be_equal=True)

    def target(self, leaf: Any, shape: Shape, dtype: np.dtype[Any]) -> Target:
        if plain_values.is_untyped(leaf):
            if not plain_values.fits(leaf, shape, dtype):
                raise InvalidArgumentError(
                    f"it was saved as {dtypes.name_of(dtype)}{list(shape)}, but is a "
                    f"{type(leaf).__name__} in `like`: declare it as it was saved"
                )
            return Target(dtype, whole(shape))
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise InvalidArgumentError(
                f"it is a {type(leaf).__name__} in `like`: use a tensor, an array, a scalar, or "
                "an object with shape and dtype"
            )
        return Target(dtypes.as_array_dtype(leaf.dtype), whole(tuple(map(int, leaf.shape))))

    def build(self, leaf: Any, target: Target, arrays: Sequence[Array]) -> Any:
        is_plain = leaf is None or plain_values.is_plain(leaf)
        return plain_values.from_array(arrays[0], leaf) if is_plain else arrays[0]
