"""A message as the arguments of a Ray call."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ray import ObjectRef, cloudpickle
from ray.actor import ActorHandle

from cluster.comm.mailbox import Message
from cluster.core.errors import InvalidArgumentError

_SLICE_BYTES = 96 << 10  # Ray carries an argument of under 100 KiB inside the call
_MOST_BYTES_PACKED = 512 << 10  # past this the object store is quicker


def pack(message: Message) -> Sequence[Message | bytes]:
    """A list of small arrays goes as bytes, past Ray's serializer and its object store."""
    arrays = [] if message.payload is None else message.payload
    if type(arrays) is not list or not all(map(_is_plain, arrays)):
        return (message._replace(payload=Sealed.of(message.payload)),)
    if sum(each.nbytes for each in arrays) > _MOST_BYTES_PACKED:
        return (message,)
    parts = message.payload and [(each.shape, each.dtype.char, each.tobytes()) for each in arrays]
    data = pickle.dumps((*message[:-1], parts))
    return [data[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES)]


def unpack(packed: Sequence[Any]) -> Message:
    """Its arrays are read-only, whichever way they came. Its payload may be `Sealed`."""
    if isinstance(packed[0], Message):
        return packed[0]
    *head, parts = pickle.loads(b"".join(packed))
    return Message._make((*head, parts and [np.ndarray(*part) for part in parts]))


def _is_plain(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.isbuiltin == 1 and not value.dtype.hasobject


class Sealed(NamedTuple):
    """Pickling runs the user's code, which belongs on the thread that makes the collective call.

    On one of Ray's, it could wait for that thread's locks, and its errors would go unheard.
    """

    data: bytes
    buffers: list[Any]  # of large arrays, which Ray then need not copy
    handles: list[Any]  # Ray counts the references that it can see

    @classmethod
    def of(cls, payload: Any) -> "Sealed":
        file, buffers = io.BytesIO(), list[Any]()
        pickler: Any = _Pickler(file, 5, buffers.append)  # type: ignore[no-untyped-call]
        pickler.handles = []
        try:
            pickler.dump(payload)
        except (TypeError, pickle.PicklingError) as error:
            raise InvalidArgumentError(
                f"this value cannot be sent to other hosts: {error}. Send plain data"
            ) from None
        return cls(file.getvalue(), buffers, pickler.handles)

    def open(self) -> Any:
        unpickler = _Unpickler(io.BytesIO(self.data), buffers=self.buffers)
        unpickler.handles = self.handles
        return unpickler.load()


class _Pickler(cloudpickle.Pickler):
    handles: list[Any]

    def reducer_override(self, value: Any) -> Any:
        """Not `persistent_id`, which is also called for every number, string and tuple."""
        if not isinstance(value, (ObjectRef, ActorHandle)):
            return super().reducer_override(value)  # type: ignore[no-untyped-call]
        self.handles.append(value)
        return _Handle, (len(self.handles) - 1,)


class _Handle:
    """Stands in a pickle for a look-up among its `handles`."""


class _Unpickler(pickle.Unpickler):
    handles: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.handles.__getitem__ if found is _Handle else found
