"""Ops that change some rows or slices of a tensor or a variable, and keep the rest."""

from functools import partial
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, DType
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels import gathering, variables
from cluster.eager.kernels._indexing import assign
from cluster.eager.kernels.nn_inputs import require_rank, require_shape
from cluster.eager.kernels.slicing import as_subscript, resolve_strided_slice
from cluster.eager.resources import Handle, ResourceManager
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel


def _scatter_sub(
    xp: Namespace, tensor: Array, indices: Array, updates: Array, *, bad_indices_policy: str
) -> Any:
    return gathering.tensor_scatter_add(
        xp, tensor, indices, -updates, bad_indices_policy=bad_indices_policy
    )


def _scatter_extreme(
    name: str,
    xp: Namespace,
    tensor: Array,
    indices: Array,
    updates: Array,
    *,
    bad_indices_policy: str,
) -> Any:
    # Any scatter checks the inputs. A gather of positions then says where each update goes.
    gathering.tensor_scatter_update(
        xp, tensor, indices, updates, bad_indices_policy=bad_indices_policy
    )
    if not updates.size:
        return tensor
    # An index that is ignored gathers 0, which is a spare element in front.
    positions = xp.arange(1, tensor.size + 1).reshape(tensor.shape)
    targets = gathering.gather_nd(xp, positions, indices, bad_indices_policy=bad_indices_policy)
    flat = xp.concatenate([xp.zeros(1, tensor.dtype), tensor.reshape(-1)])
    if xp is np:
        getattr(np, f"{name}imum").at(flat, targets.reshape(-1), updates.reshape(-1))
    else:
        flat = getattr(flat.at[targets], name)(updates)
    return flat[1:].reshape(tensor.shape)


_SCATTERS: dict[str, Kernel] = {
    "Add": gathering.tensor_scatter_add,
    "Update": gathering.tensor_scatter_update,
    "Sub": _scatter_sub,
    "Max": partial(_scatter_extreme, "max"),
    "Min": partial(_scatter_extreme, "min"),
}


def _change(resources: ResourceManager, handle: Handle, change: Kernel, *inputs: Array) -> None:
    """Replaces a variable's value by `change` of it and `inputs`, as one step."""
    variables.read_variable(np, handle, dtype=inputs[-1].dtype, resource_manager=resources)
    variable = resources.lookup(handle.container, handle.name)
    variables.update([variable], lambda *arguments: (change(*arguments),), inputs)


def _scatter_variable(
    scatter: Kernel,
    xp: Namespace,
    handle: Handle,
    *inputs: Array,
    bad_indices_policy: str,
    resource_manager: ResourceManager,
) -> None:
    change = partial(scatter, bad_indices_policy=bad_indices_policy)
    _change(resource_manager, handle, change, *inputs)


add_kernels({f"TensorScatter{name}": _SCATTERS[name] for name in ("Sub", "Max", "Min")})
add_kernels({"ScatterNdNonAliasingAdd": gathering.tensor_scatter_add})
add_kernels(
    {f"ResourceScatterNd{name}": partial(_scatter_variable, f) for name, f in _SCATTERS.items()},
    host_only=True,
)


@kernel("ResourceGatherNd", host_only=True)
def gather_from_variable(
    xp: Namespace,
    handle: Handle,
    indices: Array,
    *,
    dtype: DType,
    resource_manager: ResourceManager,
) -> Any:
    value = variables.read_variable(np, handle, dtype=dtype, resource_manager=resource_manager)
    return gathering.gather_nd(np, value, indices, bad_indices_policy="")


def _update_rows(scatter: Kernel, xp: Namespace, x: Array, rows: Array, values: Array) -> Any:
    """As in TensorFlow, a row's number wraps around."""
    require_rank(1, i=rows)
    if not x.ndim:
        raise InvalidArgumentError("a scalar has no rows to update")
    require_shape((len(rows), *x.shape[1:]), v=values)
    if not x.size or not values.size:
        return x
    return scatter(xp, x, (rows % len(x))[:, None], values, bad_indices_policy="")


add_kernels(
    {f"Inplace{name}": partial(_update_rows, _SCATTERS[name]) for name in ("Add", "Sub", "Update")}
)


@kernel("TensorStridedSliceUpdate", host_only=True)
def update_slice(
    xp: Namespace,
    tensor: Array,
    begin: Array,
    end: Array,
    strides: Array,
    value: Array,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Any:
    index = resolve_strided_slice(
        tensor.shape,
        begin,
        end,
        strides,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )
    return assign(np, tensor.copy(), as_subscript(index), value)
