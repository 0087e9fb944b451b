"""`torch.distributed` as a runtime to save in."""

import weakref
from functools import partial
from typing import Any

import torch.distributed as dist

from cluster.comm.runtimes import Runtime
from cluster.comm.store_group import StoreGroup
from cluster.comm.torch_connection import Connection
from cluster.core import torch_internals
from cluster.core.errors import FailedPreconditionError

# By a process group's store. Keeping that alive would leave its keys to the program's next group.
_connections: "weakref.WeakKeyDictionary[Any, Connection]" = weakref.WeakKeyDictionary()


class _Store:
    """One call's. It keeps the server in rank 0 alive, so a save may outlast the process group."""

    def __init__(self, store: Any, connection: Connection) -> None:
        self._store = store
        self.put, self.take = connection.put, connection.take


def joined() -> Runtime | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    rank, size = dist.get_rank(), dist.get_world_size()
    timeout = torch_internals.default_store().timeout.total_seconds()
    return Runtime(rank, size, partial(_group, rank, size), timeout)


def _group(rank: int, size: int, timeout: float) -> StoreGroup:
    if not dist.is_initialized() or (dist.get_rank(), dist.get_world_size()) != (rank, size):
        raise FailedPreconditionError(
            f"this Checkpointer was made as rank {rank} of {size}, in a process group that has "
            "since been destroyed: make a new one"
        )
    store = torch_internals.default_store()
    if (connection := _connections.get(store)) is None:
        connection = _connections[store] = Connection(store, rank, size)
        weakref.finalize(store, connection.close)
    return StoreGroup(_Store(store, connection), str(next(connection.calls)), rank, size, timeout)
