"""NumPy dtypes, and the numbers that TensorFlow's files give them."""

from enum import Enum
from functools import cache
from typing import Any, Final, TypeAlias

import numpy as np
import numpy.typing as npt

from cluster.core.errors import InvalidArgumentError, UnimplementedError

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


class Opaque(Enum):
    """The dtype of a value that is not an array."""

    RESOURCE = "resource"
    VARIANT = "variant"

    def __str__(self) -> str:
        return self.value


RESOURCE: Final = Opaque.RESOURCE
VARIANT: Final = Opaque.VARIANT
STRING: Final[np.dtype[Any]] = np.dtype(object)  # each element is `bytes`
DType: TypeAlias = np.dtype[Any] | Opaque

_NUMPY_TYPES: dict[int, Any] = {
    1: np.float32,
    2: np.float64,
    3: np.int32,
    4: np.uint8,
    5: np.int16,
    6: np.int8,
    7: object,
    8: np.complex64,
    9: np.int64,
    10: np.bool_,
    17: np.uint16,
    18: np.complex128,
    19: np.float16,
    22: np.uint32,
    23: np.uint64,
}
# ml_dtypes can take a second to import, so it is loaded when one of its types is first met.
_ML_DTYPES = {
    14: "bfloat16",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz",
    29: "int4",
    30: "uint4",
    31: "int2",
    32: "uint2",
    33: "float4_e2m1fn",
}
# Quantized types are read as their plain integers, and never written.
_QUANTIZED = {11: 6, 12: 4, 13: 3, 15: 5, 16: 17}

_BY_CODE: dict[int, DType] = {code: np.dtype(kind) for code, kind in _NUMPY_TYPES.items()}
_BY_CODE |= {20: RESOURCE, 21: VARIANT}
_CODES_BY_NAME = {str(each): code for code, each in (_BY_CODE | _ML_DTYPES).items()} | {"string": 7}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}
_BY_CODE |= {code: _BY_CODE[plain] for code, plain in _QUANTIZED.items()}


def from_code(code: int) -> DType:
    """The dtype for a value of TensorFlow's DataType enum."""
    if code not in _BY_CODE:
        if code not in _ML_DTYPES:
            raise UnimplementedError(
                f"TensorFlow's dtype number {code} is not one that podslice knows"
            )
        _load_ml_dtypes()
    return _BY_CODE[code]


@cache
def _load_ml_dtypes() -> None:
    import ml_dtypes

    for code, name in _ML_DTYPES.items():
        dtype = np.dtype(getattr(ml_dtypes, name))
        _CODES[dtype] = code  # first, since another thread may use what is in _BY_CODE at once
        _BY_CODE[code] = dtype


def to_code(dtype: DType) -> int:
    return _CODES[as_dtype(dtype)]


def name_of(dtype: DType) -> str:
    return "string" if isinstance(dtype, np.dtype) and dtype == STRING else str(dtype)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether it is a real floating-point type, of any width."""
    return "float" in dtype.name


def is_half(dtype: np.dtype[Any]) -> bool:
    """Whether a supported dtype is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def finfo(dtype: Any) -> "np.finfo[Any]":
    """NumPy's `finfo`, for bfloat16 and its kin too."""
    if not _is_of_ml_dtypes(np.dtype(dtype)):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def _is_of_ml_dtypes(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def as_dtype(value: Any) -> DType:
    """A supported dtype, in this machine's byte order, from a name, a type or a dtype."""
    if isinstance(value, Opaque):
        return value
    if isinstance(value, str) and value in _CODES_BY_NAME:
        return from_code(_CODES_BY_NAME[value])
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError):
        dtype = None
    if dtype is not None:
        if dtype.kind in "SUT":
            return STRING
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        if native not in _CODES and _is_of_ml_dtypes(native):
            _load_ml_dtypes()
        if native in _CODES:
            return from_code(_CODES[native])
    known = ", ".join(sorted(_CODES_BY_NAME.keys() - {"object", *map(str, Opaque)}))
    raise InvalidArgumentError(f"{value!r} is not a supported dtype: use one of {known}")


def as_array_dtype(value: Any) -> np.dtype[Any]:
    """`as_dtype`, for what must be the dtype of an array."""
    if isinstance(dtype := as_dtype(value), Opaque):
        raise InvalidArgumentError(f"a {dtype} holds no array")
    return dtype


def as_array(value: Any) -> Array:
    """`value` as an array of a supported dtype, copied only if need be. Text becomes UTF-8."""
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise InvalidArgumentError(
            "a tensor has no mask, so this array's masked elements would count: "
            "pass its .filled(value), or its .data and .mask as two arrays"
        )
    try:
        array = np.asarray(value)
        if array.dtype.kind in "SU" and not isinstance(value, np.ndarray):
            array = np.array(value, object)  # NumPy's fixed-width strings drop trailing zeros
    except ValueError as error:
        raise InvalidArgumentError(f"cannot make an array of this value: {error}") from None
    dtype = as_dtype(array.dtype)
    if dtype != STRING:
        assert isinstance(dtype, np.dtype)
        return array.astype(dtype, copy=False)
    if array.dtype == STRING and all(type(item) is bytes for item in array.flat):
        return array
    return np.array([_as_bytes(item) for item in array.flat], object).reshape(array.shape)


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return bytes(item)
    raise InvalidArgumentError(
        f"a tensor holds numbers or strings, not {type(item).__name__}: "
        "convert the value to an array of one dtype first"
    )
