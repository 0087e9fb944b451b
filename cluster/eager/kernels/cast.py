"""Conversion between dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

from cluster.core.dtypes import STRING, Array, DType, Opaque, name_of
from cluster.core.errors import UnimplementedError
from cluster.eager.table import Namespace, kernel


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
    if Truncate and (dropped := _mantissa_bits(x.dtype, 0) - _mantissa_bits(DstT, 64)) > 0:
        x = _clear_low_bits(xp, x, dropped)
    if SrcT.kind == "V" or DstT.kind == "V":  # ml_dtypes lacks some direct conversions
        x = x.astype(np.float32, copy=False)
    return x.astype(DstT)


def _mantissa_bits(dtype: np.dtype[Any], if_not_float: int) -> int:
    try:
        return int(ml_dtypes.finfo(dtype).nmant)
    except ValueError:
        return if_not_float


def _clear_low_bits(xp: Namespace, x: Array, count: int) -> Any:
    if x.dtype.kind == "c":
        parts = _clear_low_bits(xp, xp.stack([x.real, x.imag], axis=-1), count)
        return parts.view(x.dtype)[..., 0]
    bits = x.view(f"u{x.dtype.itemsize}")
    return xp.where(xp.isnan(x), x, (bits >> count << count).view(x.dtype))
