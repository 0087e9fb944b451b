"""`jax.distributed` as a runtime to save in."""

import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from cluster.comm.jax_lockstep import Lockstep
from cluster.comm.runtimes import Runtime
from cluster.comm.store_group import StoreGroup
from cluster.core import jax_internals
from cluster.core.errors import UnavailableError

# Ranks make their calls in one order, so a call's number names it on all of them.
_calls = itertools.count()


class _Store:
    def __init__(self, client: Any) -> None:
        self._client = client

    def put(self, key: str, value: bytes) -> None:
        try:
            self._client.key_value_set_bytes(key, value, allow_overwrite=True)
        except jax.errors.JaxRuntimeError as error:
            raise _gone(error) from None

    def take(self, key: str, timeout: float) -> bytes | None:
        try:
            milliseconds = min(max(math.ceil(timeout * 1000), 100), 2**31 - 1)
            value: bytes = self._client.blocking_key_value_get_bytes(key, milliseconds)
            self._client.key_value_delete(key)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" in str(error):
                return None
            raise _gone(error) from None
        return value


def _gone(error: Exception) -> UnavailableError:
    cause = str(error).partition("\n")[0]
    return UnavailableError(f"JAX's coordinator, in rank 0, does not answer: {cause}")


def joined() -> Runtime | None:
    if (coordination := jax_internals.coordination()) is None:
        return None
    client, _, size = coordination
    rank, store = jax.process_index(), _Store(client)

    def group(timeout: float) -> StoreGroup:
        return StoreGroup(store, f"podslice/{next(_calls)}", rank, size, timeout)

    return Runtime(rank, size, group, None, _launch_lockstep_check)


def _launch_lockstep_check() -> Callable[[], None]:
    return _lockstep(tuple(jax.devices())).launch()


@lru_cache(maxsize=1)
def _lockstep(devices: tuple[Any, ...]) -> Lockstep:
    return Lockstep(jax.sharding.Mesh(np.array(devices), ("devices",)))
