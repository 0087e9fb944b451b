"""The worker actor: one host of a job.

Ray imports this module in every process that gets a worker's handle, so the runtime loads late.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RaySystemError

from actors import output, signals, snapshots, standby, streams
from actors.code import Code, Installer
from actors.packing import unpack
from cluster.backends import jax_system
from cluster.core import ray_internals
from cluster.core.collector import freeze_imports, no_full_collections
from cluster.core.errors import InvalidArgumentError
from cluster.runtime.runner import HostOutcome

if TYPE_CHECKING:
    from actors.transport import Addresses, DriversNode
    from cluster.comm.failure import Failure
    from cluster.comm.mailbox import Message
    from cluster.eager.threads import Threads
    from cluster.record.outputs import OutputPlan
    from cluster.runtime.hangs import Pulse
    from cluster.runtime.host import Host
    from cluster.runtime.host_config import HostConfig
    from cluster.runtime.paths import Paths
    from cluster.runtime.worker import Worker

# The program has the default group to itself. No method is async: one would block the others.
GROUPS = {"mail": 1, "streams": streams.MOST_STREAMS, "control": 2, "storage": 2, "output": 3}
GROUPS |= {"snapshots": 3}
_IMPORT_SECONDS = 1.0  # for a standby to finish the import that it is in
_MODEL_SECONDS = 30.0
serving: str | None = None  # in a worker's process, the name of its job's system actor


class WorkerActor:
    """One host's process. It starts as a standby or a worker, and `join` gives it a job."""

    def __init__(self, output_stem: str, devices: Mapping[str, str] | None) -> None:
        """`devices` are the variables by which Ray showed this place's first worker its own."""
        if devices is not None:
            standby.use_devices(devices)
        self._warming = standby.Warming()
        self._output = output_stem
        self._outlet = output.capture(output_stem)
        self._installer = Installer(str(Path(output_stem).parent.parent))
        self._jax_devices: list[Any] = []
        self._is_joined = self._is_terminated = False
        signals.on_sigterm(self._on_sigterm)

    def _on_sigterm(self) -> None:
        self._is_terminated = True
        if self._is_joined:
            self._host.ask_to_stop()

    @ray.method(concurrency_group="storage")
    def warm(self, model: Any) -> None:
        """Makes this a standby, with the imports of the worker `model`."""

        def find_modules() -> list[str]:
            with suppress(RayError):
                asked = model.call_here.remote(standby.safe_modules)
                return list(ray.get(asked, timeout=_MODEL_SECONDS))
            return []

        self._warming.run(find_modules)

    def wake(self) -> bool:
        """Whether this standby is fit to work."""
        return self._warming.stop(_IMPORT_SECONDS) and not self._is_terminated

    def take_over(
        self,
        devices: Mapping[str, str] | None,
        variables: Mapping[str, str | None],
        earlier: list[standby.Process],
    ) -> tuple[standby.Process, dict[str, str]]:
        if devices is not None:
            standby.use_devices(devices)
        standby.set_variables(variables)
        standby.end(earlier)
        return standby.this_process(), standby.device_variables()

    def choose_coordinator(self, node_address: str) -> str:
        return jax_system.free_endpoint(node_address)

    def start_jax(self, wanted: jax_system.Hardware, *arguments: Any) -> int:
        """JAX's index for this process. On a TPU it follows the wiring, and may not be its rank."""
        if wanted.platform == "tpu":
            ray_internals.wait_for_tpu_chips()
        index, self._jax_devices = jax_system.start_distributed(wanted, *arguments)
        return index

    def join(
        self,
        system: str,
        config: HostConfig,
        paths: Paths,
        addresses: Addresses,
        output_plan: OutputPlan,
        held: Mapping[str, int],
        driver: DriversNode,
        index: int,
        neighbours: int,
    ) -> Threads:
        with no_full_collections():
            from actors.transport import RayTransport
            from cluster.backends.backend import Backend
            from cluster.runtime.activity import Activity
            from cluster.runtime.host import Host

        global serving
        serving = system
        peers = self._peers = RayTransport(index, addresses, driver, config.hang_timeout)
        backend = Backend()
        if self._jax_devices:
            from cluster.backends.jax_backend import JaxBackend

            backend = JaxBackend(self._jax_devices)
        self._host = Host(
            config, index, paths, peers, backend, self._outlet, output_plan, neighbours, held
        )
        self._activity = Activity(config.hang_timeout, backend)
        self._started, self._is_joined = False, True
        sys.argv = [(config.program or "").rpartition(":")[0].strip()]  # in place of Ray's flags
        freeze_imports()
        return self._host.threads

    @ray.method(num_returns=2)
    def run(self, number: int, code: Code, work: list[Any]) -> tuple[Any, Any]:
        """Gives the outcome for the system actor, and the result for the caller.

        `work` holds a reference, so that it is unpickled only once its modules can be imported.
        """

        def load_and_call(host: Host, worker: Worker) -> Any:
            try:
                loaded = ray.get(work[0])
            except RaySystemError as error:
                raise InvalidArgumentError(
                    f"the function or an argument could not be loaded here: {error.client_exc!r}. "
                    "Install what it needs on every node, or through runtime_env."
                ) from None
            return loaded(host, worker)

        self._install(code)
        failure: Failure | None
        failure, result = self._host.run(number, load_and_call, cloudpickle.dumps)
        output.flush()
        sizes = output.sizes(self._output)
        return HostOutcome(failure, self._host.left_early, self._is_terminated, sizes), result

    def _install(self, code: Code) -> None:
        self._installer.install(code)
        folder = self._installer.places.get(str(self._host.config.folder))
        if not self._started and folder is not None and os.path.isdir(folder):
            self._started = True
            self._host.use_code_in(Path(folder))
            os.chdir(folder)

    @ray.method(concurrency_group="mail", num_returns=0, enable_task_events=False)
    def deliver(self, *packed: Message | bytes) -> None:
        self._host.deliver(unpack(packed))

    @ray.method(concurrency_group="mail", num_returns=0, enable_task_events=False)
    def listen(self, sender: int) -> None:
        streams.listen(self._peers.worker(sender).stream.remote(self._host.index), self.deliver)

    @ray.method(concurrency_group="streams", enable_task_events=False)
    def stream(self, receiver: int) -> Iterator[Message | bytes]:
        yield from self._peers.streams.items(receiver)

    @ray.method(concurrency_group="control")
    def control(self, method: str, *arguments: Any) -> Any:
        return getattr(self._host, method)(*arguments)

    @ray.method(concurrency_group="control", enable_task_events=False)
    def pulse(self) -> Pulse:
        return replace(self._host.pulse(self._activity), is_terminated=self._is_terminated)

    @ray.method(concurrency_group="storage")
    def store(self, method: str, *arguments: Any) -> Any:
        return getattr(self._host, method)(*arguments)

    @ray.method(concurrency_group="snapshots", enable_task_events=False)
    def next_request(self, answered: int | None, outcome: Any) -> snapshots.Request | None:
        return self._peers.requests.next(answered, outcome)

    @ray.method(concurrency_group="snapshots", num_returns=2, enable_task_events=False)
    def give_snapshot(self, step: int) -> tuple[Any, Any]:
        return self._host.outbox.give(step)

    @ray.method(concurrency_group="snapshots", num_returns=2, enable_task_events=False)
    def copy_snapshot(self, copy: snapshots.StoredCopy) -> tuple[None, Any]:
        return None, copy.open()

    @ray.method(concurrency_group="snapshots")
    def write_snapshot(self, write: Callable[[], Any]) -> Any:
        return write()

    @ray.method(concurrency_group="output", enable_task_events=False)
    def read_output(self, offsets: output.Offsets, patience: float) -> output.FileTails:
        return self._outlet.read(offsets, patience)

    @ray.method(concurrency_group="output", enable_task_events=False)
    def call_here(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)
