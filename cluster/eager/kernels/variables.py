"""Resource variables."""

from dataclasses import dataclass

import numpy as np

from cluster.core.dtypes import Array, DType, name_of
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from cluster.eager.resources import Handle, ResourceManager
from cluster.eager.table import Namespace, kernel

_ANONYMOUS = ("", "cd2c89b7-88b7-44c8-ad83-06c2a9158347")  # TensorFlow's name for "no name"


@dataclass(slots=True)
class Variable:
    """Assigning swaps `value`, so what was read earlier stays as it was."""

    dtype: DType
    value: Array


def _checked(resource: object, handle: Handle, dtype: DType) -> Variable:
    if not isinstance(resource, Variable):
        raise InvalidArgumentError(
            f"resource {handle.name!r} is a {type(resource).__name__}, not a variable"
        )
    if resource.dtype != dtype:
        raise InvalidArgumentError(
            f"variable {handle.name!r} holds {name_of(resource.dtype)}, not {name_of(dtype)}"
        )
    return resource


@kernel("VarHandleOp", host_only=True)
def var_handle(
    xp: Namespace, *, container: str, shared_name: str, resource_manager: ResourceManager
) -> Handle:
    if shared_name in _ANONYMOUS:
        return resource_manager.anonymous_handle(container)
    return Handle(container, shared_name)


@kernel("AssignVariableOp", host_only=True)
def assign_variable(
    xp: Namespace,
    handle: Handle,
    value: Array,
    *,
    dtype: DType,
    validate_shape: bool,
    resource_manager: ResourceManager,
) -> None:
    found = resource_manager.lookup_or_create(
        handle.container, handle.name, lambda: Variable(dtype, value)
    )
    variable = _checked(found, handle, dtype)
    if validate_shape and np.shape(variable.value) != np.shape(value):
        raise InvalidArgumentError(
            f"variable {handle.name!r} has shape {variable.value.shape}, not {value.shape}"
        )
    variable.value = value


@kernel("ReadVariableOp", host_only=True)
def read_variable(
    xp: Namespace, handle: Handle, *, dtype: DType, resource_manager: ResourceManager
) -> Array:
    try:
        found = resource_manager.lookup(handle.container, handle.name)
    except NotFoundError:
        raise FailedPreconditionError(
            f"variable {handle.name!r} in container {handle.container!r} has no value: "
            "assign to it first"
        ) from None
    return _checked(found, handle, dtype).value


@kernel("VarIsInitializedOp", host_only=True)
def var_is_initialized(xp: Namespace, handle: Handle, *, resource_manager: ResourceManager) -> bool:
    try:
        return isinstance(resource_manager.lookup(handle.container, handle.name), Variable)
    except NotFoundError:
        return False


@kernel("DestroyResourceOp", host_only=True)
def destroy_resource(
    xp: Namespace, handle: Handle, *, ignore_lookup_error: bool, resource_manager: ResourceManager
) -> None:
    try:
        resource_manager.delete(handle.container, handle.name)
    except NotFoundError:
        if not ignore_lookup_error:
            raise
