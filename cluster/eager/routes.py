"""Checks and places an op once for its attributes and its inputs' dtypes and devices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from cluster.core.device_name import DeviceName
from cluster.core.dtypes import DType
from cluster.eager.binding import Donors, attrs_key, dtype_donors, with_numbers
from cluster.eager.custom_device import execute_on
from cluster.eager.tensor import Tensor

if TYPE_CHECKING:
    from cluster.eager.context import Context

# The outputs' dtypes, where the Python numbers are, the CPU, and what runs the op: on arrays, or
# with no CPU, on tensors.
Route: TypeAlias = tuple[Sequence[DType], Donors, str | None, Callable[[list[Any]], list[Any]]]
RouteKey: TypeAlias = tuple[Any, ...]
MAX_ROUTES = 4096


def find_route(
    context: Context,
    name: str,
    inputs: Sequence[Any],
    attrs: Mapping[str, Any] | None,
    device: str | DeviceName | None,
) -> tuple[Route, Sequence[Tensor]]:
    """The op's route, and its flat inputs."""
    routes = context._routes  # a change to the context replaces it, and so drops what we add
    key: RouteKey | None
    try:
        parts: list[Any] = [name, device, attrs_key(attrs) if attrs else None]
        for each in inputs:
            if type(each) is Tensor and each.context is context:
                parts += each.dtype, each.device
            else:
                parts.append(type(each))
        route = routes.get(key := tuple(parts))
    except (TypeError, RecursionError):
        key = route = None
    if route is not None:
        return route, with_numbers(name, inputs, route[1], context._on_host) if route[1] else inputs
    route, tensors, holds_for_key = _place(context, name, inputs, attrs, device)
    if key is not None and holds_for_key:
        if len(routes) >= MAX_ROUTES:
            routes.clear()
        routes[key] = route
    return route, tensors


def _place(
    context: Context,
    name: str,
    inputs: Sequence[Any],
    attrs: Mapping[str, Any] | None,
    device: str | DeviceName | None,
) -> tuple[Route, list[Tensor], bool]:
    """Also whether the next op of this form can take the route with no copy or further check."""
    devices = context._devices
    requested = devices.resolve(device) if device else None
    call, tensors = context.bind(name, inputs, attrs)
    for tensor in tensors:
        context._check_own(tensor)
    donors = None if name in context._rows else dtype_donors(name, *map(type, inputs))
    run: Callable[[list[Any]], list[Any]]
    if (custom := devices.custom_for(name, tensors, requested)) is not None:
        target, run = None, partial(execute_on, custom, call)
        are_in_place = devices.cleared.isdisjoint(each.device for each in tensors)
    else:
        run = context.runner(call)  # refuses before any copy, which may communicate
        if context._queue is not None:
            run = partial(context._queue.submit, call, run)
        wish = requested or context.host_cpu
        given = tensors  # as in TensorFlow, they leave a custom device before the policy can refuse
        tensors = [each if each._owner is None else context.copy(each, wish) for each in given]
        target = devices.cpu_for(name, inputs, given, wish)
        are_in_place = all(each.device == target for each in given)
    route = call.output_dtypes, donors or (), target, run
    return route, tensors, are_in_place and donors is not None and not call.holds_arrays
