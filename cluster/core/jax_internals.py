"""Every use that podslice makes of JAX's private modules."""

from typing import Any

from jax._src import distributed
from jax._src.checkify import error_checks as error_checks  # the rule table of `checkify`


def coordination() -> tuple[Any, int, int] | None:
    """The client of `jax.distributed`'s key-value store, this process's id, and their number."""
    state = distributed.global_state
    return None if state.client is None else (state.client, state.process_id, state.num_processes)
