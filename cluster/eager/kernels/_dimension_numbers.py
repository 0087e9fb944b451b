"""XLA's dimension numbers, from the serialized messages of its xla_data.proto.

Every field is an int64 or a list of them. A field is a varint `number << 3 | wire type`, then for
type 0 one varint, and for type 2 a length in bytes and that many bytes of packed varints.
"""

from collections.abc import Iterator
from itertools import islice

from cluster.core.errors import InvalidArgumentError, UnimplementedError

# The names of each message's fields, from number 1 on. A dash is a number that is not in use.
DOT = "lhs_contracting rhs_contracting lhs_batch rhs_batch"
CONVOLUTION = (
    "- - kernel_input kernel_output - kernel_spatial input_batch input_feature "
    "output_batch output_feature input_spatial output_spatial"
)
# Gather and scatter number their fields alike.
INDEXING = "window collapsed index_map index_vector operand_batching indices_batching"


class DimensionNumbers:
    def __init__(self, fields: str, serialized: str) -> None:
        names = dict(enumerate(fields.split(), 1))
        self._values: dict[str, list[int]] = {name: [] for name in names.values()}
        rest = iter(serialized.encode(errors="surrogateescape"))
        varints = _varints(rest)
        for tag in varints:
            if (name := names.get(tag >> 3, "-")) == "-":
                raise UnimplementedError(f"'dimension_numbers' has the unknown field {tag >> 3}")
            if tag & 7 not in (0, 2) or (value := next(varints, None)) is None:
                raise _corrupt()
            if tag & 7 == 0:
                self._values[name].append(value)
            elif len(packed := bytes(islice(rest, min(value, len(serialized))))) == value:
                self._values[name] += _varints(iter(packed))
            else:
                raise _corrupt()

    def many(self, name: str) -> tuple[int, ...]:
        return tuple(self._values[name])

    def one(self, name: str) -> int:
        return [0, *self._values[name]][-1]


def _varints(data: Iterator[int]) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            if value >> 31:  # no axis is negative, or this large
                raise _corrupt()
            yield value
            value = shift = 0
    if shift:
        raise _corrupt()


def _corrupt() -> InvalidArgumentError:
    return InvalidArgumentError("'dimension_numbers' is not a serialized message of axes")
