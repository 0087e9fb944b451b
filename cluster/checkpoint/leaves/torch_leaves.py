"""PyTorch's tensors, parameters and DTensors."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from cluster.checkpoint.leaves import torch_optimizers
from cluster.checkpoint.leaves.handler import Holding, LeafHandler, LeafShards, Target, whole
from cluster.checkpoint.leaves.staging import Staging
from cluster.checkpoint.leaves.torch_optimizers import AbsentState
from cluster.checkpoint.leaves.torch_placements import holding_of, is_dtensor
from cluster.core import boxes, dtypes, torch_internals
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError

# NumPy and PyTorch exchange bfloat16 and float8 only as integers of the same width.
_CARRIERS = {1: "uint8", 2: "int16"}
_BUFFERS_CURE = (
    "if it is a buffer that each rank updates, as BatchNorm's are, keep rank 0's with "
    "`for buffer in model.buffers(): torch.distributed.broadcast(buffer, 0)` before the save. "
    "Otherwise start every rank from the same values, or put what differs in a PerHost or a DTensor"
)


class TorchLeaves(LeafHandler):
    """A tensor that is no DTensor must be the same on every rank."""

    def __init__(self, rank: int, size: int) -> None:
        """The rank does not matter, since a DTensor's mesh knows it."""

    def owns(self, kind: type) -> bool:
        return issubclass(kind, torch.Tensor) or kind is AbsentState

    def complete(self, like: Any, stored: Sequence[str], rename: Callable[[str], str]) -> Any:
        return torch_optimizers.with_stored_state(like, stored, rename)

    def take(self, leaf: Any, staging: Staging) -> LeafShards:
        dtype, holding = _describe(leaf)
        if leaf.is_meta:
            raise InvalidArgumentError("it is on the meta device, and so has no values")
        local, is_compared = _local(leaf), True
        if is_dtensor(leaf):
            _check_local(local, holding)
            is_exact = dtype.kind in "biu" or local.is_cpu  # accelerators may round differently
            is_compared = is_exact and all(each.is_replicate() for each in leaf.placements)
        arrays = [_set_aside(local, dtype, staging) for _ in holding.boxes]
        return LeafShards(
            dtype,
            holding,
            lambda: arrays,
            is_compared,
            cure=None if is_dtensor(leaf) else _BUFFERS_CURE,
        )

    def target(self, leaf: Any, shape: Shape, dtype: np.dtype[Any]) -> Target:
        if not isinstance(leaf, AbsentState):
            return Target(*_describe(leaf))
        if not hasattr(torch, dtype.name) or dtype == dtypes.STRING:
            raise InvalidArgumentError(f"it is no tensor of PyTorch's: {torch_optimizers.CURE}")
        model = leaf.model(shape)
        return Target(dtype, whole(shape) if model is None else _describe(model)[1])

    def build(self, leaf: Any, target: Target, arrays: Sequence[Array]) -> Any:
        tensor = _as_tensor(arrays[0] if arrays else np.empty(0, target.dtype))
        if isinstance(leaf, AbsentState):
            if not tensor.ndim and target.dtype in (np.int64, np.bool_):
                return tensor.item()  # some optimizers count their steps in Python
            model = leaf.model(target.holding.shape)
            return tensor if model is None else _placed(tensor, model)
        tensor = _placed(tensor, leaf)
        if isinstance(leaf, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, leaf.requires_grad)
        return tensor.requires_grad_() if leaf.requires_grad else tensor


def _describe(leaf: Any) -> tuple[np.dtype[Any], Holding]:
    if is_dtensor(leaf):
        return _numpy_dtype(leaf.dtype), holding_of(leaf)
    _check_dense(leaf)
    return _numpy_dtype(leaf.dtype), whole(tuple(leaf.shape))


def _check_dense(tensor: Any) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise InvalidArgumentError("it has no shape yet: run its lazy module once first")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise InvalidArgumentError(
            f"a checkpoint has no place for what a {type(tensor).__name__} adds to a tensor: "
            "convert it to a plain tensor or a DTensor"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidArgumentError(
            "a checkpoint holds dense tensors: use .to_dense() of a sparse one, and .unbind() of "
            "a nested one"
        )


def _check_local(local: Any, holding: Holding) -> None:
    _check_dense(local)
    for shape in map(boxes.shape_of, holding.boxes):
        if shape != local.shape:
            raise InvalidArgumentError(
                f"its local tensor has shape {tuple(local.shape)}, but its placements give this "
                f"rank {shape} of {holding.shape}: split it as torch.chunk does, and pass `shape` "
                "and `stride` to DTensor.from_local"
            )


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if not name.startswith(("int", "uint")) or name.endswith(("8", "16", "32", "64")):
        try:
            return dtypes.as_array_dtype(name)
        except InvalidArgumentError:
            pass
    raise InvalidArgumentError(f"a checkpoint cannot hold {dtype}: convert it to another dtype")


def _local(leaf: Any) -> Any:
    return torch_internals.local_tensor(leaf) if is_dtensor(leaf) else leaf.detach()


def _carrier(dtype: np.dtype[Any]) -> str | None:
    return None if dtype.type.__module__ == "numpy" else _CARRIERS[dtype.itemsize]


def _set_aside(local: Any, dtype: np.dtype[Any], staging: Staging) -> Array:
    tensor = local.cpu().resolve_conj().resolve_neg()
    if (carrier := _carrier(dtype)) is not None:
        tensor = tensor.view(getattr(torch, carrier))
    # Not .numpy(), after which the program could never resize or free the tensor's storage.
    array = np.from_dlpack(tensor).view(dtype)
    return staging.copy(array) if local.is_cpu else array


def _as_tensor(array: Array) -> Any:
    if (carrier := _carrier(array.dtype)) is None:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(carrier)).view(getattr(torch, array.dtype.name))


def _placed(tensor: Any, model: Any) -> Any:
    """On the device and mesh of `model`, and in its memory format, which fused kernels rely on."""
    local = _local(model)
    device = local.device
    if local.is_meta:
        device = model.device_mesh.device_type if is_dtensor(model) else "cpu"
    if local.is_contiguous() or local.shape != tensor.shape:
        tensor = tensor.to(device)
    else:
        tensor = torch.empty_like(local, dtype=tensor.dtype, device=device).copy_(tensor)
    return torch_internals.dtensor_like(model, tensor) if is_dtensor(model) else tensor
