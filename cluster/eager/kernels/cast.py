"""Conversion between dtypes."""

from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array, DType, Opaque, name_of
from cluster.core.errors import UnimplementedError
from cluster.eager.kernels.numerics import finfo
from cluster.eager.table import Namespace, kernel

# TensorFlow ignores Truncate for any other pair of dtypes.
_TRUNCATES_FROM = {
    "float32": ("float64", "complex128"),
    "complex64": ("float64", "complex128"),
    "float16": ("float32", "float64", "complex64", "complex128"),
    "bfloat16": ("float32",),
    "float8_e4m3fn": ("float16", "bfloat16", "float32", "float64"),
    "float8_e5m2": ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn"),
}
_UNDER_A_BYTE = ("int2", "int4", "uint2", "uint4")


@kernel("Cast")
def cast(xp: Namespace, x: Array, *, SrcT: DType, DstT: DType, Truncate: bool) -> Any:
    if SrcT == DstT:
        return x
    if isinstance(SrcT, Opaque) or isinstance(DstT, Opaque) or STRING in (SrcT, DstT):
        raise UnimplementedError(
            f"cannot cast {name_of(SrcT)} to {name_of(DstT)}: both must be numbers or bool"
        )
    if SrcT.kind == "c" and DstT.kind != "c":
        x = x.real
    if Truncate and name_of(SrcT) in _TRUNCATES_FROM.get(name_of(DstT), ()):
        x = _clear_low_bits(xp, x, finfo(SrcT).nmant - finfo(DstT).nmant)
    if x.dtype == np.float64 and DstT.type.__name__.startswith("float8"):
        x = _rounded_to_odd(xp, x)
    # ml_dtypes lacks some direct conversions, and TensorFlow rounds to float16 through float32.
    if "V" in (SrcT.kind, DstT.kind) or DstT == np.float16:
        # An integer wraps by its low bits, which a float32 would lose.
        wraps = DstT.type.__name__ in _UNDER_A_BYTE or SrcT.type.__name__ in _UNDER_A_BYTE
        x = x.astype(np.int8 if wraps else np.float32, copy=False)
    return x.astype(DstT)


def _rounded_to_odd(xp: Namespace, x: Array) -> Any:
    """A float32 that rounds on as `x` would. ml_dtypes takes the nearest, which may be a tie."""
    nearest = x.astype(np.float32)
    toward_zero = nearest.view(np.uint32) - (xp.abs(nearest) > xp.abs(x))
    return (toward_zero | (nearest != x)).view(np.float32)


def _clear_low_bits(xp: Namespace, x: Array, count: int) -> Any:
    if x.dtype.kind == "c":
        parts = _clear_low_bits(xp, xp.stack([x.real, x.imag], axis=-1), count)
        return parts.view(x.dtype)[..., 0]
    bits = x.view(f"u{x.dtype.itemsize}")
    return xp.where(xp.isnan(x), x, (bits >> count << count).view(x.dtype))
