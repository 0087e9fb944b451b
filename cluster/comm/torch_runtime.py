"""`torch.distributed` as a runtime to save in."""

from cluster.comm.runtimes import Runtime


def joined() -> Runtime | None:
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        raise NotImplementedError
    return None
