"""Resource variables."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, DType, name_of
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from cluster.eager.kernels import updates
from cluster.eager.resources import Handle, ResourceManager
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel

_ANONYMOUS = ("", "cd2c89b7-88b7-44c8-ad83-06c2a9158347")  # TensorFlow's name for "no name"


@dataclass(slots=True)
class Variable:
    """Assigning swaps `value`, so what was read earlier stays as it was."""

    dtype: DType
    value: Array
    lock: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)


def _checked(resource: object, handle: Handle, dtype: DType | None) -> Variable:
    if not isinstance(resource, Variable):
        raise InvalidArgumentError(
            f"resource {handle.name!r} is a {type(resource).__name__}, not a variable"
        )
    if dtype is not None and resource.dtype != dtype:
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
    with variable.lock:
        if validate_shape and np.shape(variable.value) != np.shape(value):
            raise InvalidArgumentError(
                f"variable {handle.name!r} has shape {variable.value.shape}, not {value.shape}"
            )
        variable.value = value


def _find(resources: ResourceManager, handle: Handle, dtype: DType | None) -> Variable:
    try:
        return _checked(resources.lookup(handle.container, handle.name), handle, dtype)
    except NotFoundError:
        raise NotFoundError(
            f"variable {handle.name!r} in container {handle.container!r} has no value: "
            "assign to it first"
        ) from None


@kernel("ReadVariableOp", host_only=True)
def read_variable(
    xp: Namespace, handle: Handle, *, dtype: DType, resource_manager: ResourceManager
) -> Array:
    try:
        return _find(resource_manager, handle, dtype).value
    except NotFoundError as error:
        raise FailedPreconditionError(str(error)) from None


@kernel("VariableShape", host_only=True)
def variable_shape(
    xp: Namespace, handle: Handle, *, out_type: Any, resource_manager: ResourceManager
) -> Array:
    return np.array(np.shape(_find(resource_manager, handle, None).value), out_type)


@kernel("ResourceGather", host_only=True)
def resource_gather(
    xp: Namespace,
    handle: Handle,
    indices: Array,
    *,
    batch_dims: int,
    dtype: DType,
    resource_manager: ResourceManager,
) -> Any:
    value = _find(resource_manager, handle, dtype).value
    batch = value.shape[:batch_dims]
    if not 0 <= batch_dims < value.ndim or indices.shape[:batch_dims] != batch:
        raise InvalidArgumentError(
            f"with batch_dims={batch_dims}, indices of shape {indices.shape} cannot select from "
            f"variable {handle.name!r} of shape {value.shape}"
        )
    updates.check_indices(indices, value.shape[batch_dims])
    return value[(*np.indices(indices.shape, sparse=True)[:batch_dims], indices)]


@kernel("VarIsInitializedOp", host_only=True)
def var_is_initialized(xp: Namespace, handle: Handle, *, resource_manager: ResourceManager) -> bool:
    try:
        return isinstance(resource_manager.lookup(handle.container, handle.name), Variable)
    except NotFoundError:
        return False


@kernel("DisableCopyOnRead", host_only=True)
def disable_copy_on_read(
    xp: Namespace, handle: Handle, *, resource_manager: ResourceManager
) -> None:
    """A read never copies here, so this only checks that the variable has a value."""
    try:
        _find(resource_manager, handle, None)
    except NotFoundError as error:
        raise FailedPreconditionError(str(error)) from None


@kernel("DestroyResourceOp", host_only=True)
def destroy_resource(
    xp: Namespace, handle: Handle, *, ignore_lookup_error: bool, resource_manager: ResourceManager
) -> None:
    try:
        resource_manager.delete(handle.container, handle.name)
    except NotFoundError:
        if not ignore_lookup_error:
            raise


def update(
    variables: Sequence[Variable],
    rule: Callable[..., updates.Values],
    inputs: Sequence[Array],
    xp: Namespace = np,
) -> None:
    """Apply one of `updates` as a single step: to all of the variables, or on an error to none."""
    with ExitStack() as held:
        # Taking the locks in one order rules out deadlock.
        for _, lock in sorted({id(each): each.lock for each in variables}.items()):
            held.enter_context(lock)
        results = rule(xp, *(each.value for each in variables), *inputs)
        values = [xp.asarray(each, variables[0].value.dtype) for each in results]
        for variable, value in zip(variables, values, strict=True):
            if xp is np:
                value.setflags(write=False)
            variable.value = value


def _updating(rule: Callable[..., updates.Values]) -> Kernel:
    """The kernel of an op whose inputs are handles, then arrays."""

    def apply(xp: Namespace, *inputs: Any, resource_manager: ResourceManager) -> None:
        handles = [each for each in inputs if isinstance(each, Handle)]
        variables = [_find(resource_manager, each, inputs[-1].dtype) for each in handles]
        update(variables, rule, inputs[len(handles) :], xp)

    return apply


def _updating_with_momentum(rule: Callable[..., updates.Values]) -> Kernel:
    def apply(
        xp: Namespace, *inputs: Any, use_nesterov: bool, resource_manager: ResourceManager
    ) -> None:
        chosen = partial(rule, use_nesterov=use_nesterov)
        _updating(chosen)(xp, *inputs, resource_manager=resource_manager)

    return apply


@kernel("ResourceApplyAdagrad", "ResourceApplyAdagradV2", host_only=True)
def apply_adagrad(
    xp: Namespace, *inputs: Any, update_slots: bool, resource_manager: ResourceManager
) -> None:
    chosen = partial(updates.adagrad, update_slots=update_slots)
    _updating(chosen)(xp, *inputs, resource_manager=resource_manager)


add_kernels(
    {
        "AssignAddVariableOp": _updating(updates.add),
        "AssignSubVariableOp": _updating(updates.subtract),
        "ResourceApplyAdadelta": _updating(updates.adadelta),
        "ResourceApplyKerasMomentum": _updating_with_momentum(updates.keras_momentum),
        "ResourceApplyRMSProp": _updating(updates.rms_prop),
        "ResourceApplyAdam": _updating_with_momentum(updates.adam),
        "ResourceApplyGradientDescent": _updating(updates.gradient_descent),
        "ResourceApplyMomentum": _updating_with_momentum(updates.momentum),
        **{f"Resource{name}": _updating(rule) for name, rule in updates.SCATTERS.items()},
    },
    host_only=True,
)
