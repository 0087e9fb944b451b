"""Everything that one host does for a job. A worker actor, or a thread, only calls into this."""

import copy
import inspect
import pickle
import re
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from cluster.backends.backend import Backend
from cluster.backends.virtual import VirtualChips
from cluster.checkpoint.checkpointer import Checkpointer
from cluster.checkpoint.distributed.saver import Saver
from cluster.checkpoint.snapshots.taking import Outbox
from cluster.comm.channel import Channel, CollectiveCall
from cluster.comm.failure import Failure, ReleasedError
from cluster.comm.mailbox import Mailbox, Message
from cluster.config.references import load_reference
from cluster.core.errors import Error, InvalidArgumentError
from cluster.eager import Context, CustomDevice
from cluster.eager.host_in_job import HostInJob
from cluster.record import outputs
from cluster.record.events import OutputStaged
from cluster.runtime.activity import Activity
from cluster.runtime.hangs import Pulse, Wait
from cluster.runtime.host_config import HostConfig
from cluster.runtime.interrupt import Interrupted, interrupt, stack_of
from cluster.runtime.job_group import JobGroup
from cluster.runtime.journal import Journal, Outlet, SnapshotObserver
from cluster.runtime.leftovers import files_left
from cluster.runtime.paths import Paths
from cluster.runtime.run import MAIN, SAVES, SNAPSHOTS, CurrentRun, Run
from cluster.runtime.tpu_system import JobTpuSystem
from cluster.runtime.transport import Transport
from cluster.runtime.worker import Worker

# After another host's failure, a program has this long to reach a save that the others began.
_GRACE_SECONDS = 2.0
_LAST_REPORTS_SECONDS = 0.2  # for the device, after a failure
_SIGNAL_CURE = (
    "podslice runs the program on another thread, and handles SIGTERM itself: remove the handler, "
    "and save and leave once worker.should_stop() is true. For a time limit, use threading.Timer"
)


class Host(VirtualChips):
    """One host's side of a job.

    `run` has a thread to itself; every other method may be called while it is busy.
    """

    def __init__(
        self,
        config: HostConfig,
        index: int,
        paths: Paths,
        peers: Transport,
        backend: Backend,
        outlet: Outlet,
        output_plan: outputs.OutputPlan,
        neighbours: int = 0,
        snapshots: Mapping[str, int] | None = None,
    ) -> None:
        """`snapshots` has the newest step of each directory for which the job holds any."""
        self.outbox = Outbox(snapshots or {})
        self._hosts, self._backend = backend.arrange(config.hosts, config.mesh_axes), backend
        each, places = self._hosts.devices_each, backend.places(self._hosts.slices)
        own = places and places[index * each : (index + 1) * each]
        super().__init__(index, own)
        self.config, self.index = config, index
        self.threads = config.threads(neighbours or self._hosts.count)
        self.code_folder = config.folder  # elsewhere on a node that got the code shipped
        self._paths, self._peers = paths, peers
        self._mailbox, self._current = Mailbox(), CurrentRun(peers.shares_memory)
        self._worker: Worker | None = None
        self._lock = threading.Lock()
        self._aborted, self._born = 0, time.time()
        self._journal = Journal(index, self._hosts.count, outlet, backend)
        self._output_plan = output_plan

    def run(
        self, number: int, work: Callable[["Host", Worker], Any], dumps: Any = pickle.dumps
    ) -> tuple[Failure | None, Any]:
        """Call `work`, and wait for its saves. A failure is returned at once."""
        run = self._begin(number)
        self._journal.begin_program(run.channels[MAIN])
        patience = _LAST_REPORTS_SECONDS
        try:
            try:
                result = self._call_user(work)
            finally:
                run.thread = None
            endings = run.end_saves()
            assert self._worker is not None
            self._worker._end_run()
            run.saver.wait()
            run.snapshotter.wait()
            for ending in endings:
                ending.result()
            patience = self.config.hang_timeout
        except Interrupted:
            return Failure.of(ReleasedError("another host failed"), self.index), None
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return Failure.of(error, self.index, dumps), None
        finally:
            self._journal.end_program(patience)
        return None, result

    def _begin(self, number: int) -> Run:
        self.settle()
        channels = {
            name: Channel(name, number, self.index, self._mailbox, self._peers)
            for name in (MAIN, SAVES, SNAPSHOTS)
        }
        savers = Saver(self._journal), Saver(SnapshotObserver(self._journal))
        with self._lock:
            if (last := self._current.run) is not None:
                self._close_saves(last.number, "the run is over")
                self._mailbox.forget_before(last.number)
            run = self._current.run = Run(number, channels, *savers, threading.get_ident())
            if self._aborted >= number:
                run.end_saves()
        return run

    def _call_user(self, work: Callable[["Host", Worker], Any]) -> Any:
        if self._worker is None:
            self._worker = self._build_worker()
        self._worker._begin_run()
        try:
            result = work(self, self._worker)
        except SystemExit as stop:
            if stop.code not in (0, None):
                error = Error(f"the program called sys.exit({stop.code!r})")
                raise error.with_traceback(stop.__traceback__) from None
            result = None
        except (ValueError, RuntimeError) as error:  # from `signal`, asyncio or uvloop
            if re.search("(only works in|only be called from the) main thread", str(error)):
                error.args = (f"{error}. {_SIGNAL_CURE}",)
            raise
        return self._backend.for_driver(result)

    def _build_worker(self) -> Worker:
        config, options = self.config, dict(self.config.context)
        options.update(intra_op_threads=self.threads.intra, inter_op_threads=self.threads.inter)
        assert self.topology is not None, "a run follows initialization"
        devices, timeout = self._backend.jax_devices, config.hang_timeout
        tpu = JobTpuSystem(
            self.index, self._hosts, self.topology, devices, timeout, self._current, self._peers
        )
        context = Context(
            **options,
            job=config.job_name,
            task=self.index,
            _in_job=HostInJob(self.index, self._hosts.count, self._path_for_writing, tpu),
        )
        prefix = context.host_cpu.removesuffix("CPU:0")
        mesh = config.mesh(self.index, self._hosts.devices(self.index))
        device = self._backend.mesh_device(mesh, self._hosts, self.index, self._current)
        context.register_custom_device(f"{prefix}MESH:0", device)
        for kind, entry in config.custom_devices.items():
            context.register_custom_device(f"{prefix}{kind}:0", self._custom_device(*entry))
        group = JobGroup(
            config, self._paths, device, self._backend, self._current, self._peers, self.outbox
        )
        checkpoints = None
        if config.directory is not None:
            directory, allowed = self._paths.for_writing(config.directory), config.owner.may_change
            checkpoints = partial(Checkpointer, directory, may_change=allowed, **config.retention)
        return Worker(
            self.topology,
            device,
            self._current,
            self._backend,
            group,
            checkpoints,
            self._journal,
            self._open_outputs,
        )

    def _open_outputs(self) -> Path:
        outputs.prepare(self._output_plan)
        if self._output_plan.is_staged:
            self._journal.tell(OutputStaged(self.index))
        return Path(self._output_plan.folder)

    def _path_for_writing(self, path: str) -> str:
        if self.index == 0:
            self._paths.announce(path)
        return self._paths.for_writing(path)

    def _custom_device(self, reference: str, args: dict[str, Any]) -> CustomDevice:
        make = self.load(reference)
        if args:
            try:
                inspect.signature(make).bind(**args)
            except TypeError as error:
                raise InvalidArgumentError(
                    f"the custom device {reference} does not take these args: {error}"
                ) from None
        device = make(**copy.deepcopy(args)) if callable(make) else make
        if not isinstance(device, CustomDevice):
            raise InvalidArgumentError(
                f"the custom device {reference} gave a {type(device).__name__}: "
                "name a subclass of cluster.CustomDevice, or a function that returns one"
            )
        return device

    def use_code_in(self, folder: Path) -> None:
        """What is newer there from now on, the program has written."""
        self.code_folder, self._born = folder, time.time()

    def load(self, reference: str) -> Any:
        """What `file.py:name` or `package.module:name` in the launch file stands for."""
        return load_reference(reference, Path(self.code_folder))

    def abort(self, number: int | None, cause: str, host_died: bool) -> None:
        """Release this host from run `number`, or its latest. A save that all began goes on."""
        if number is None:
            number = self._current.run.number if self._current.run else 0
        self._mailbox.close(number, MAIN, cause)
        if host_died:
            self._close_saves(number, cause)
        with self._lock:
            self._aborted, run = max(self._aborted, number), self._current.run
        if run is not None and run.number == number:
            threading.Thread(target=_stop, args=(run,), daemon=True).start()

    def _close_saves(self, number: int, cause: str) -> None:
        for channel in (SAVES, SNAPSHOTS):
            self._mailbox.close(number, channel, cause)

    def settle(self) -> None:
        """Wait for the save that a failed run left under way."""
        if (run := self._current.run) is not None:
            deadline = time.monotonic() + _GRACE_SECONDS
            while run.thread is not None and time.monotonic() < deadline:
                time.sleep(0.01)
            run.end_saves()
            run.saver.settle(is_heard=self.index == 0)
            run.snapshotter.settle(is_heard=False)

    def shut_down(self) -> None:
        self.settle()
        if (run := self._current.run) is not None:
            self._close_saves(run.number, "the job is over")
        if self._worker is not None:
            self._worker.context.close()
        if left := files_left(Path(self.code_folder), self.config.folder, self._born):
            self._journal.tell(left)

    def deliver(self, message: Message) -> None:
        self._mailbox.deliver(message)

    def call_at(self, channel: str, sequence: int) -> CollectiveCall | None:
        run = self._current.run
        return None if run is None else run.channels[channel].call_at(sequence)

    def survey(self, channel: str, sequence: int) -> str:
        return self._current.get().channels[channel].survey(sequence)

    def ask_to_stop(self) -> None:
        self._current.asked_to_stop = True

    @property
    def left_early(self) -> bool:
        """Whether the last run's program was told to stop."""
        return self._current.run is not None and self._current.run.has_stopped

    def pulse(self, activity: Activity) -> Pulse:
        if (run := self._current.run) is None:
            return Pulse()
        is_busy, xla_wait = activity.sample(run.thread)
        saver, wait = run.saver, None
        is_saving = saver.is_saving or run.snapshotter.is_saving
        if run.number > self._aborted:
            if xla_wait is not None:
                wait = Wait("waited inside XLA", xla_wait, is_in_xla=True)
            elif (call := run.channels[MAIN].waiting_in) is not None:
                wait = Wait(str(call), call.sequence)
            elif (prefix := saver.awaited()) is not None:
                wait = Wait(f"waited for the save of {prefix}", saver.started)
            elif (name := run.snapshotter.awaited()) is not None:
                wait = Wait(f"waited for {name}", run.snapshotter.started)
        return Pulse(
            wait,
            is_finished=run.thread is None and wait is None and not is_saving,
            has_returned=run.thread is None,
            is_busy=is_busy,
            is_saving=is_saving,
            pending_save=saver.started if saver.is_pending else None,
            listens=run.listens,
        )

    def stack(self) -> str:
        run = self._current.run
        return stack_of(run.thread if run else None)


def _stop(run: Run) -> None:
    started = time.monotonic()
    while (thread := run.thread) is not None:
        if time.monotonic() - started > _GRACE_SECONDS:
            run.end_saves()
            interrupt(thread)
        time.sleep(0.05)
    run.end_saves()
