"""A job's hosts as the group that saves: what `group=worker` means."""

import os
from collections.abc import Mapping
from typing import Any

from cluster.backends.backend import Backend
from cluster.checkpoint.directory.retention import Retention
from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.distributed.disks import Disks
from cluster.checkpoint.distributed.restoring import Load, Options
from cluster.checkpoint.distributed.saver import Saver
from cluster.checkpoint.distributed.snapshot import Snapshot
from cluster.checkpoint.snapshots.taking import Outbox, SnapshotGroup
from cluster.comm.group import Group
from cluster.runtime.host_config import HostConfig
from cluster.runtime.named_variables import NamedVariables
from cluster.runtime.node_disks import NodeDisks
from cluster.runtime.paths import Paths
from cluster.runtime.run import MAIN, SAVES, SNAPSHOTS, CurrentRun
from cluster.runtime.transport import Transport
from cluster.runtime.variable_restore import restore_variables
from cluster.spmd import MeshDevice
from cluster.spmd.leaves import MeshLeaves
from cluster.storage.paths import PathLike


class JobGroup(SnapshotGroup):
    noun, timeout_setting = "host", "hang_timeout"

    def __init__(
        self,
        config: HostConfig,
        paths: Paths,
        device: MeshDevice,
        backend: Backend,
        current: CurrentRun,
        peers: Transport,
        outbox: Outbox,
    ) -> None:
        self.outbox = outbox
        self.rank, self.size = device.host, device.hosts.count
        self.devices_each, self.slices = device.hosts.devices_each, device.hosts.slices
        self.timeout, self.owner = config.hang_timeout, config.owner
        self.own_handlers = [MeshLeaves(device), *backend.leaf_handlers(self.rank, self.size)]
        self.variables = NamedVariables(device.variables)
        self._paths, self._device, self._backend = paths, device, backend
        self._current, self._peers, self._retention = current, peers, config.retention
        self._directory = paths.for_writing(config.directory) if config.directory else None
        server = peers.file_server
        self.disks = Disks() if server is None else NodeDisks(server, self.size, self._directory)

    @property
    def saver(self) -> Saver:
        return self._current.get().saver

    @property
    def snapshotter(self) -> Saver:
        return self._current.get().snapshotter

    def ask_snapshot_store(self, method: str, *arguments: Any) -> Any:
        return self._peers.ask_snapshot_store(method, *arguments)

    def for_snapshot(self) -> Group:
        return self._current.get().channels[SNAPSHOTS]

    def commit(self, method: str, *arguments: Any) -> Any:
        return self._peers.commit(method, *arguments)

    def for_call(self) -> Group:
        return self._current.get().channels[MAIN]

    def for_save(self) -> Group:
        return self._current.get().channels[SAVES]

    def join_save(self, group: Group, signature: str, snapshot: Snapshot) -> None:
        has_mesh_tensors = any(each.is_on_mesh for each in snapshot.tensors.values())
        snapshot.check_lockstep = self._backend.check_before_save(self._device, has_mesh_tensors)
        replicas = self._device.replicas
        snapshot.provenance, snapshot.on_refusal = replicas.report(), replicas.reset
        self._current.get().channels[MAIN].announce(signature)

    def release(self, spec: DirectorySpec) -> None:
        """The launch file's own directory stays the job's until that closes."""
        self.saver.release()
        if self.rank == 0 and spec.path != self._directory:
            self.commit("ask", spec, "close")

    def path_to_save(self, path: PathLike) -> str:
        target = self._paths.for_saving(path)
        if self.rank == 0:
            self._paths.announce(path)
        return target

    def path_to_restore(self, path: PathLike) -> str:
        source = self._paths.for_writing(path)
        if self._paths.is_moved(path):
            return self.disks.at_home(source, self._paths.for_reading, os.fspath(path))
        return source

    def directory_of(self, prefix: str) -> DirectorySpec | None:
        if self._directory is None or os.path.dirname(prefix) != self._directory.rstrip("/"):
            return None
        return DirectorySpec(self._directory, self.owner, Retention.of(**self._retention))

    def default_state(self) -> Mapping[str, Any]:
        return self._device.variables

    def restore_default(self, load: Load, options: Options) -> None:
        run = self._current.get()
        required = (
            self._device.variables if options.is_exact else self.variables.to_fill(run.declared)
        )
        filled = restore_variables(
            self._device, run.channels[MAIN], load, options, required, self._backend.splits_evenly
        )
        run.declared.update(filled)
        passed_over = () if options.missing == "keep" else self.variables.keys() - filled
        self.variables.note_restore(load.path, passed_over)
