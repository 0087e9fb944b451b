"""The private APIs of PyTorch that podslice uses. pyproject.toml bounds the versions."""

from typing import Any


def default_store() -> Any:
    """The key-value store of the default process group. A new group has a new object."""
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()


def split_factor(placement: Any) -> int | None:
    """Of a strided shard, which FSDP gives a dimension that tensor parallelism has split."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return int(placement.split_factor) if isinstance(placement, _StridedShard) else None


def waited_for(tensor: Any) -> Any:
    """A DTensor's local tensor may be the result of a collective that is still under way."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor
