from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class TopologyProto(_message.Message):
    __slots__ = ("mesh_shape", "num_tasks", "num_tpu_devices_per_task", "device_coordinates")
    MESH_SHAPE_FIELD_NUMBER: _ClassVar[int]
    NUM_TASKS_FIELD_NUMBER: _ClassVar[int]
    NUM_TPU_DEVICES_PER_TASK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_COORDINATES_FIELD_NUMBER: _ClassVar[int]
    mesh_shape: _containers.RepeatedScalarFieldContainer[int]
    num_tasks: int
    num_tpu_devices_per_task: int
    device_coordinates: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, mesh_shape: _Optional[_Iterable[int]] = ..., num_tasks: _Optional[int] = ..., num_tpu_devices_per_task: _Optional[int] = ..., device_coordinates: _Optional[_Iterable[int]] = ...) -> None: ...
