"""The distributed runtimes that a process may have joined by itself: JAX's and PyTorch's."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from cluster.comm.store_group import StoreGroup
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError

# By the package that the user imports: our module, whose `joined()` gives a Runtime or None.
_RUNTIMES = {"jax": "cluster.comm.jax_runtime", "torch": "cluster.comm.torch_runtime"}
GROUPS = '"jax", "torch", "alone" or a job\'s worker'
_STARTERS = {"jax": "jax.distributed.initialize", "torch": "torch.distributed.init_process_group"}


@dataclass(frozen=True, slots=True)
class Runtime:
    rank: int
    size: int
    group: Callable[[float], StoreGroup]  # for this process's next call, with this timeout
    timeout: float | None = None  # the runtime's own, if it has one
    # Starts a proof that the ranks' programs are in step, and gives the call that awaits it.
    launch_lockstep_check: Callable[[], Callable[[], None]] | None = None


def find_runtime(name: str | None) -> Runtime | None:
    """The one that is named, or else the one that this process has joined, if any."""
    if name == "alone":
        return None
    if name is not None and name not in _RUNTIMES:
        raise InvalidArgumentError(f"`group` is {GROUPS}, not {name!r}")
    imported = [each for each in _RUNTIMES if each in sys.modules and name in (None, each)]
    joined: dict[str, Runtime] = {
        each: runtime for each in imported if (runtime := import_module(_RUNTIMES[each]).joined())
    }
    if name is not None and not joined:
        raise FailedPreconditionError(
            f"group={name!r} needs {_STARTERS[name]}() first. For this process alone, leave "
            "`group` out"
        )
    spanning = [runtime for runtime in joined.values() if runtime.size > 1]
    if len(spanning) > 1:
        raise InvalidArgumentError(
            "this process has joined both JAX's distributed runtime and PyTorch's: say which "
            'saves, with group="jax" or group="torch"'
        )
    return spanning[0] if spanning else None
