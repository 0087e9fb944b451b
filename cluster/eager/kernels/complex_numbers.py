"""Complex numbers: making them, taking them apart, and conjugating them."""

from importlib import import_module
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, name_of
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels.numerics import finfo
from cluster.eager.kernels.shapes import broadcast_shapes, transpose
from cluster.eager.kernels.variants import Variant
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel

_PARTS = {"Angle": "angle", "ComplexAbs": "abs", "Imag": "imag", "Real": "real"}


def require_same_precision(given: np.dtype[Any], wanted: np.dtype[Any]) -> None:
    if finfo(given).bits != finfo(wanted).bits:
        raise InvalidArgumentError(
            f"cannot give {name_of(wanted)} for {name_of(given)}: "
            "pair float32 with complex64, and float64 with complex128"
        )


@kernel("Complex")
def make_complex(xp: Namespace, real: Array, imag: Array, *, Tout: np.dtype[Any]) -> Any:
    require_same_precision(real.dtype, Tout)
    # real + 1j * imag would turn an infinite imag into a NaN real part.
    if xp is not np:
        return import_module("jax.lax").complex(*xp.broadcast_arrays(real, imag))
    result = np.empty(broadcast_shapes(real.shape, imag.shape), Tout)
    result.real, result.imag = real, imag
    return result


def _part(function: str) -> Kernel:
    def part(xp: Namespace, x: Array, *, Tout: np.dtype[Any]) -> Any:
        require_same_precision(x.dtype, Tout)
        return getattr(xp, function)(x)

    return part


add_kernels({op: _part(function) for op, function in _PARTS.items()})


@kernel("Conj")
def conjugate(xp: Namespace, x: Array | Variant) -> Any:
    if isinstance(x, Variant):
        raise UnimplementedError("cannot conjugate a variant: conjugate the tensors in it")
    return x.conj() if x.dtype.kind == "c" else x


@kernel("ConjugateTranspose")
def conjugate_transpose(xp: Namespace, x: Array, perm: Array) -> Any:
    return conjugate(xp, transpose(xp, x, perm))
