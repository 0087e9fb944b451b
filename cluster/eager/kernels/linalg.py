"""Matrix products."""

from typing import Any

import ml_dtypes
import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.table import Namespace, kernel

_HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


@kernel("MatMul")
def matmul(xp: Namespace, a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Any:
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidArgumentError("both inputs must be matrices")
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    if a.shape[1] != b.shape[0]:
        raise InvalidArgumentError(f"the inner sizes {a.shape[1]} and {b.shape[0]} must be equal")
    if xp is np and a.dtype in _HALVES:  # BLAS has no 16-bit floats
        return np.matmul(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)
    return xp.matmul(a, b)
