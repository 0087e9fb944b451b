"""A message as the arguments of a Ray call."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray import cloudpickle

from cluster.core.errors import InvalidArgumentError
from cluster.runtime.transport import Message, Unreadable

_SLICE_BYTES = 96 << 10  # Ray carries an argument of under 100 KiB inside the call
_MOST_BYTES_PACKED = 512 << 10  # past this the object store is quicker


def pack(message: Message) -> Sequence[Message | bytes]:
    """A list of small arrays goes as bytes, past Ray's serializer and its object store."""
    arrays = [] if message.payload is None else message.payload
    if type(arrays) is not list or not all(map(_is_plain, arrays)):
        return (message._replace(payload=_Sealed(message.payload)),)
    if sum(each.nbytes for each in arrays) > _MOST_BYTES_PACKED:
        return (message,)
    parts = message.payload and [(each.shape, each.dtype.char, each.tobytes()) for each in arrays]
    data = pickle.dumps((*message[:-1], parts))
    return [data[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES)]


def unpack(packed: Sequence[Any]) -> Message:
    """Its arrays are read-only, whichever way they came."""
    if isinstance(packed[0], Message):
        return packed[0]
    *head, parts = pickle.loads(b"".join(packed))
    return Message._make((*head, parts and [np.ndarray(*part) for part in parts]))


def _is_plain(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.isbuiltin == 1 and not value.dtype.hasobject


@dataclass(frozen=True, slots=True)
class _Sealed:
    """Ray would drop a message that its receiver cannot unpickle, and leave that host waiting."""

    payload: Any

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        try:
            return _unseal, (cloudpickle.dumps(self.payload, 5, buffers.append), buffers)
        except (TypeError, pickle.PicklingError) as error:
            raise InvalidArgumentError(
                f"this value cannot be sent to other hosts: {error}. Send plain data"
            ) from None


def _unseal(data: bytes, buffers: list[Any]) -> Any:
    try:
        return pickle.loads(data, buffers=buffers)
    except Exception as error:
        return Unreadable(repr(error))
