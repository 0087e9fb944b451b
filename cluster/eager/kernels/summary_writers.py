"""TF2's summary writers, which append `Event` protos to a file in a local directory.

    record  length (8 bytes), its masked CRC32C, the proto, its masked CRC32C
    Event   1 wall_time, 2 step, and 3 file_version, 4 graph_def or 5 summary

Each event is written at once, so there is no queue to flush, and no file to close.
"""

import os
import struct
import threading
import time
import uuid
from functools import partial
from typing import Any

import numpy as np

from cluster.checkpoint.pieces.checksum import crc32c, mask
from cluster.core.dtypes import Array
from cluster.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    UnimplementedError,
)
from cluster.eager.kernels import summaries
from cluster.eager.kernels._indexing import read_int, read_path
from cluster.eager.kernels.summaries import field, read_bytes
from cluster.eager.resources import Handle, ResourceManager
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel
from cluster.storage.files import is_url

_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow's name for "no name"


class EventFile:
    """An event file that any thread may append to."""

    def __init__(self, directory: str, suffix: str) -> None:
        if is_url(directory):
            raise UnimplementedError(
                f"cannot append summaries to {directory}: give a local or mounted directory"
            )
        name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:12]}{suffix}"
        self._path, self._lock = os.path.abspath(os.path.join(directory, name)), threading.Lock()
        self.write(0, 3, b"brain.Event:2")

    def write(self, step: int, number: int, content: bytes) -> None:
        self.append(field(1, time.time()) + field(2, step) + field(number, content))

    def append(self, event: bytes) -> None:
        parts = struct.pack("<Q", len(event)), event
        record = b"".join(part + struct.pack("<I", mask(crc32c(part))) for part in parts)
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with self._lock, open(self._path, "ab") as file:
                file.write(record)
        except OSError as error:
            raise FailedPreconditionError(f"cannot write {self._path}: {error.strerror}") from None


def _file(resources: ResourceManager, handle: Handle) -> EventFile:
    found = resources.lookup(handle.container, handle.name)
    if not isinstance(found, EventFile):
        raise InvalidArgumentError(
            f"resource {handle.name!r} is a {type(found).__name__}, not a summary writer"
        )
    return found


@kernel("SummaryWriter", host_only=True)
def writer_handle(
    xp: Namespace, *, container: str, shared_name: str, resource_manager: ResourceManager
) -> Handle:
    if shared_name == _ANONYMOUS:
        return resource_manager.anonymous_handle(container)
    return Handle(container, shared_name)


@kernel("CreateSummaryFileWriter", host_only=True)
def create(
    xp: Namespace,
    handle: Handle,
    logdir: Array,
    max_queue: Array,
    flush_millis: Array,
    suffix: Array,
    *,
    resource_manager: ResourceManager,
) -> None:
    make = partial(EventFile, read_path(logdir, "logdir"), read_path(suffix, "filename_suffix"))
    resource_manager.lookup_or_create(handle.container, handle.name, make)
    _file(resource_manager, handle)


@kernel("FlushSummaryWriter", host_only=True)
def flush(xp: Namespace, handle: Handle, *, resource_manager: ResourceManager) -> None:
    _file(resource_manager, handle)


@kernel("CloseSummaryWriter", host_only=True)
def close(xp: Namespace, handle: Handle, *, resource_manager: ResourceManager) -> None:
    _file(resource_manager, handle)
    resource_manager.delete(handle.container, handle.name)


@kernel("ImportEvent", host_only=True)
def import_event(
    xp: Namespace, handle: Handle, event: Array, *, resource_manager: ResourceManager
) -> None:
    summaries.strings_in(content := read_bytes(event, "event"), 5)  # refuses what is no proto
    _file(resource_manager, handle).append(content)


def _writing(serialize: Kernel, number: int = 5) -> Kernel:
    """The kernel that writes what `serialize` makes of the inputs after the step."""

    def write(
        xp: Namespace, handle: Handle, step: Array, *inputs: Any, resource_manager: ResourceManager
    ) -> None:
        file = _file(resource_manager, handle)
        file.write(read_int(step, "step"), number, serialize(np, *inputs))

    return write


def _tensor(xp: Namespace, tensor: Array, tag: Array, metadata: Array) -> bytes:
    return summaries.tensor_summary(np, tag, tensor, metadata)


def _joined(xp: Namespace, serialized: Array) -> bytes:
    return b"".join(field(1, v) for each in serialized.flat for v in summaries.strings_in(each, 1))


add_kernels(
    {
        "WriteSummary": _writing(_tensor),
        "WriteScalarSummary": _writing(summaries.scalar_summary),
        "WriteHistogramSummary": _writing(summaries.histogram_summary),
        "WriteRawProtoSummary": _writing(_joined),
        "WriteGraphSummary": _writing(lambda xp, graph: read_bytes(graph, "tensor"), 4),
    },
    host_only=True,
)


@kernel("WriteImageSummary", host_only=True)
def write_images(
    xp: Namespace, *inputs: Any, max_images: int, resource_manager: ResourceManager
) -> None:
    serialize = partial(summaries.image_summary, max_images=max_images, bad_color=inputs[-1])
    _writing(serialize)(np, *inputs[:-1], resource_manager=resource_manager)


@kernel("WriteAudioSummary", host_only=True)
def write_audio(
    xp: Namespace, *inputs: Any, max_outputs: int, resource_manager: ResourceManager
) -> None:
    serialize = partial(summaries.audio_summary, max_outputs=max_outputs)
    _writing(serialize)(np, *inputs, resource_manager=resource_manager)
