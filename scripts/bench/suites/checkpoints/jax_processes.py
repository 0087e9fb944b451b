"""podslice and Orbax under plain `jax.distributed`, in one set-up and with no Ray."""

import itertools
import os
import shutil
import socket
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental.multihost_utils import sync_global_devices

from bench.gang import Gang
from bench.suites.checkpoints.donating import blocked_by
from bench.suites.checkpoints.trials import Checkpointer
from bench.suites.checkpoints.workload import (
    AXIS,
    DEVICES_PER_HOST,
    HOSTS,
    Cut,
    Digests,
    Workload,
    digest,
    joined,
    sharding,
)


class Process(ABC):
    """One of `count`. It holds the workload by rows, or else all of it on every device."""

    def __init__(
        self, rank: int, count: int, address: str, inputs: Workload, folder: str, by_rows: bool
    ) -> None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", DEVICES_PER_HOST if by_rows else 1)
        jax.distributed.initialize(
            address,
            count,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        self.folder, self._steps = folder, itertools.count()
        self._mesh = jax.sharding.Mesh(np.array(jax.devices()), (AXIS,))
        self._state = {
            name: jax.make_array_from_callback(
                array.shape, self._sharding(array, "rows" if by_rows else None), array.__getitem__
            )
            for name, array in inputs.arrays().items()
        }
        self._like: dict[str, Any] = {}
        self._restored: dict[str, Any] = {}
        sync_global_devices("start")

    @abstractmethod
    def write(self, state: Any) -> None: ...

    @abstractmethod
    def start_write(self, step: int, state: Any) -> None: ...

    @abstractmethod
    def finish_write(self) -> None: ...

    @abstractmethod
    def read(self, like: Any) -> Any:
        """What was last written, in either way."""

    def save(self) -> None:
        self.write(self._state)

    def bytes_saved(self) -> int:
        """As the kernel counts this process's writes."""
        before = psutil.Process().io_counters().write_bytes
        self.save()
        return psutil.Process().io_counters().write_bytes - before

    def blocked(self) -> float:
        sync_global_devices("blocked")
        seconds, self._state = blocked_by(partial(self.start_write, next(self._steps)), self._state)
        self.finish_write()
        return seconds

    def before_restore(self, cut: Cut) -> None:
        self._restored = {}
        self._like = {
            name: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=self._sharding(each, cut))
            for name, each in self._state.items()
        }

    def restore(self) -> None:
        self._restored = jax.block_until_ready(self.read(self._like))

    def restored(self) -> Digests:
        return {
            name: [digest(shard.data) for shard in array.addressable_shards]
            for name, array in self._restored.items()
        }

    def close(self) -> None:
        jax.distributed.shutdown()

    def _sharding(self, array: Any, cut: Cut | None) -> Any:
        return jax.NamedSharding(self._mesh, jax.P(*(sharding(array.ndim, cut) if cut else ())))


class PodsliceProcess(Process):
    def __init__(self, *arguments: Any) -> None:
        from cluster import checkpoint

        super().__init__(*arguments)
        self._api, self._last = checkpoint, f"{self.folder}/model"
        self._checkpoints = checkpoint.Checkpointer(f"{self.folder}/run", keep=1)

    def write(self, state: Any) -> None:
        self._last = self._api.save(f"{self.folder}/model", state)

    def start_write(self, step: int, state: Any) -> None:
        self._pending = self._checkpoints.save(step, state)

    def finish_write(self) -> None:
        self._last = self._pending.result()

    def read(self, like: Any) -> Any:
        return self._api.restore(self._last, like)

    def close(self) -> None:
        self._checkpoints.close()
        super().close()


class OrbaxProcess(Process):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        from bench.suites.checkpoints.orbax_pytree import handler, ocp

        self._api, self._path = ocp, f"{self.folder}/model"
        self._blocking = ocp.Checkpointer(handler())
        self._in_background = ocp.AsyncCheckpointer(handler())

    def write(self, state: Any) -> None:
        self._blocking.save(self._path, args=self._api.args.PyTreeSave(state))

    def start_write(self, step: int, state: Any) -> None:
        self._in_background.save(self._path, args=self._api.args.PyTreeSave(state))

    def finish_write(self) -> None:
        self._in_background.wait_until_finished()

    def before_restore(self, cut: Cut) -> None:
        super().before_restore(cut)
        self._like = self._api.checkpoint_utils.construct_restore_args(self._like)

    def read(self, like: Any) -> Any:
        return self._blocking.restore(
            self._path, args=self._api.args.PyTreeRestore(restore_args=like)
        )

    def close(self) -> None:
        self._blocking.close()
        self._in_background.close()
        super().close()


def start(
    member: type[Process], inputs: Workload, folder: str, count: int = HOSTS, by_rows: bool = True
) -> Gang:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return Gang(member, count, count, address, inputs, folder, by_rows)


class Processes(Checkpointer):
    member: type[Process]

    def __init__(
        self, inputs: Workload, folder: Path, count: int = HOSTS, by_rows: bool = True
    ) -> None:
        super().__init__(inputs, folder)
        self.gang = start(self.member, inputs, str(folder), count, by_rows)

    def save(self) -> None:
        self.gang.call("save")

    def time_blocked(self) -> float:
        shutil.rmtree(self.folder / "model", ignore_errors=True)  # Orbax overwrites nothing
        os.sync()
        seconds: float = max(self.gang.call("blocked"))
        self.time_restore("rows", "warm")  # checks what was saved
        return seconds

    def before_restore(self, cut: Cut) -> None:
        self.gang.call("before_restore", cut)

    def restore(self, cut: Cut) -> None:
        self.gang.call("restore")

    def restored(self) -> Digests:
        return joined(self.gang.call("restored"))

    def close(self) -> None:
        self.gang.call("close")
        self.gang.close()


class Podslice(Processes):
    member = PodsliceProcess


class Orbax(Processes):
    member = OrbaxProcess
