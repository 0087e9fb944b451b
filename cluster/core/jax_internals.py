"""Every use that podslice makes of JAX's private modules."""

from contextlib import suppress
from typing import Any

import jax
from jax._src import compilation_cache, compiler, config, distributed
from jax._src.checkify import error_checks as error_checks  # the rule table of `checkify`

_OLDEST, _UNTESTED = (0, 10), (0, 11)


def coordination() -> tuple[Any, int, int] | None:
    """The client of `jax.distributed`'s key-value store, this process's id, and their number."""
    state = distributed.global_state
    return None if state.client is None else (state.client, state.process_id, state.num_processes)


def use_compilation_cache(cache: Any) -> None:
    """Every process reads and writes `cache`, for as long as the user names no folder for JAX's."""
    if not _OLDEST <= jax.__version_info__ < _UNTESTED:
        return
    find, write = compilation_cache._get_cache, compiler._cache_write

    def find_either(backend: Any) -> Any:
        return find(backend) if config.compilation_cache_dir.value else cache

    def write_either(
        key: str, seconds: float, name: str, backend: Any, executable: Any, callbacks: Any
    ) -> None:
        if config.compilation_cache_dir.value:
            write(key, seconds, name, backend, executable, callbacks)
        elif not callbacks:  # their addresses are compiled in
            with suppress(jax.errors.JaxRuntimeError):  # not every executable can be serialized
                put = compilation_cache.put_executable_and_time
                put(key, name, executable, backend, int(seconds))

    compilation_cache._get_cache = find_either
    compiler._cache_write = write_either  # type: ignore[assignment]
