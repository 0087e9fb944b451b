"""Orbax, in one JAX process with virtual CPU devices."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from bench.suites.checkpoints.donating import blocked_by
from bench.suites.checkpoints.trials import Checkpointer, empty
from bench.suites.checkpoints.workload import (
    AXIS,
    DEVICES,
    Cut,
    Digests,
    Workload,
    digest,
    sharding,
)


def handler() -> Any:
    # Weights hardly compress, and no other contender tries to.
    return ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True, use_compression=False)


class Orbax(Checkpointer):
    def __init__(self, inputs: Workload, folder: Path) -> None:
        super().__init__(inputs, folder)
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", DEVICES)
        self._mesh = jax.sharding.Mesh(np.array(jax.devices()), (AXIS,))
        self._state = {
            name: jax.device_put(array, self._sharding(array.ndim, "rows"))
            for name, array in inputs.arrays().items()
        }
        self._checkpointer = ocp.Checkpointer(handler())
        self._in_background = ocp.AsyncCheckpointer(handler())
        self._restore_args: dict[str, Any] = {}
        self._restored: dict[str, Any] = {}

    def save(self) -> None:
        self._checkpointer.save(self.folder / "model", args=ocp.args.PyTreeSave(self._state))

    def time_blocked(self) -> float:
        def save(state: Any) -> None:
            self._in_background.save(self.folder / "model", args=ocp.args.PyTreeSave(state))

        empty(self.folder)
        seconds, self._state = blocked_by(save, self._state)
        self._in_background.wait_until_finished()
        self.time_restore("rows", "warm")  # checks what was saved
        return seconds

    def before_restore(self, cut: Cut) -> None:
        self._restored = {}
        self._restore_args = {
            name: ocp.ArrayRestoreArgs(
                sharding=self._sharding(array.ndim, cut),
                global_shape=array.shape,
                dtype=array.dtype,
            )
            for name, array in self._state.items()
        }

    def restore(self, cut: Cut) -> None:
        args = ocp.args.PyTreeRestore(restore_args=self._restore_args)
        self._restored = self._checkpointer.restore(self.folder / "model", args=args)
        jax.block_until_ready(self._restored)

    def restored(self) -> Digests:
        return {
            name: [
                digest(shard.data)
                for shard in sorted(array.addressable_shards, key=lambda shard: shard.device.id)
            ]
            for name, array in self._restored.items()
        }

    def close(self) -> None:
        self._checkpointer.close()
        self._in_background.close()

    def _sharding(self, rank: int, cut: Cut) -> Any:
        return jax.NamedSharding(self._mesh, jax.P(*sharding(rank, cut)))
