"""Proves, before a commit, that the hosts have launched the same number of XLA collectives.

XLA pairs collectives by their order alone. So at each save every host launches one more, which
carries the save's number. If a host has skipped a step, that one meets a collective of the step,
and gives another answer, fails or never ends. In no case is the save committed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cluster.core.dtypes import Array
from cluster.core.errors import FailedPreconditionError

_AXIS = "devices"
# What another program's buffer is unlikely to hold, and so to add up to the right answer.
_MARK = 0x5A17C0DE
# On the CPU, XLA runs a program of under 1,000 operations on the caller's thread, where it would
# wait for the other hosts. So each device first adds up this many copies of its token.
_COPIES = 2048


class Lockstep:
    """Launches the XLA collective that shows whether the hosts are in step."""

    def __init__(self, jax_mesh: Mesh) -> None:
        self._mesh = Mesh(jax_mesh.devices.ravel(), (_AXIS,))
        rows, whole = PartitionSpec(_AXIS), PartitionSpec()  # type: ignore[no-untyped-call]
        self._rows = NamedSharding(self._mesh, rows)
        self._sum = jax.jit(jax.shard_map(_total, mesh=self._mesh, in_specs=rows, out_specs=whole))
        self._launches = 0
        # Gloo gives the hosts only 30 s to meet in their first collective, and now they are close.
        self.launch()

    def launch(self) -> Callable[[], None]:
        """On the program's thread, without waiting. Any thread may then call the result.

        That waits for the answer, and raises if the hosts are out of step.
        """
        self._launches += 1
        token = np.array([[self._launches, self._launches ^ _MARK]], np.uint32)
        copies, size = np.repeat(token[..., None], _COPIES, -1), self._mesh.size
        with jax.set_mesh(self._mesh), jax.transfer_guard("allow"), jax.disable_jit(False):
            tokens = jax.make_array_from_callback((size, 2, _COPIES), self._rows, lambda _: copies)
            total = self._sum(tokens).addressable_data(0)
        return partial(_verify, total, token * np.uint32(size * _COPIES))


def _total(copies: jax.Array) -> Any:
    return jax.lax.psum(copies.sum(-1, dtype=np.uint32), _AXIS)  # type: ignore[no-untyped-call]


def _verify(total: jax.Array, expected: Array) -> None:
    with jax.transfer_guard("allow"):
        found = np.asarray(total)
    if not np.array_equal(found, expected):
        raise FailedPreconditionError(
            f"the XLA programs of host {jax.process_index()} and another are out of step, so "
            "their state is wrong and was not saved: every host must run the same jitted steps, "
            "in the same order, and none may skip one"
        )
