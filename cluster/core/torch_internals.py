"""The private APIs of PyTorch that podslice uses. pyproject.toml bounds the versions."""

from functools import cache
from typing import Any


def default_store() -> Any:
    """The key-value store of the default process group. A new group has a new object."""
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()


def split_factor(placement: Any) -> int | None:
    """Of a strided shard, which FSDP gives a dimension that tensor parallelism has split."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return int(placement.split_factor) if isinstance(placement, _StridedShard) else None


def local_tensor(dtensor: Any) -> Any:
    """This rank's shard, outside autograd, once a collective that makes it has ended."""
    local = dtensor._local_tensor
    return (local.wait() if isinstance(local, _pending_tensor()) else local).detach()


@cache
def _pending_tensor() -> Any:
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor


def dtensor_like(model: Any, local: Any) -> Any:
    """With the mesh, placements and shape of `model`. Sharing its spec spares checking it again."""
    if local.dtype == model.dtype:
        return type(model)(local, model._spec, requires_grad=False)
    return type(model).from_local(
        local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )
