"""The driver's controller: it takes a job from state to state, and acts on the failure policy.

Starting leads to Running, and that to Finished. A fault in either leads, as the policy decides, to
Failed, to Stopping, or to Restarting and so back to Starting.
"""

import copy
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, TypeAlias

import ray

from actors import system
from cluster.checkpoint.directory.lease import Holder
from cluster.comm.failure import LostError, host_of
from cluster.config import JobConfig
from cluster.core.errors import Error, UnavailableError
from cluster.job.attempt import Attempt, JobResources, NodeLostError
from cluster.job.connection import connect
from cluster.job.failure_policy import Cause, Decision, FailureHistory, Fault, decide, prevailing
from cluster.job.monitor import terminated
from cluster.job.nodes import logs_folder
from cluster.job.ray_gang import RayGang
from cluster.job.ray_metrics import RayMetrics
from cluster.job.reservation import reservation_for
from cluster.job.services import Services
from cluster.job.shipping import Shipper
from cluster.job.signals import Stopped, exit_if_head_goes, on_sigterm
from cluster.job.snapshots import RaySnapshotStore
from cluster.job.status import StatusFile
from cluster.job.telemetry import Telemetry, faulted
from cluster.job.worker_pool import WorkerPool
from cluster.record import events
from cluster.runtime.paths import Paths
from cluster.runtime.work import Work

log = logging.getLogger("podslice")
_POLL_SECONDS = 0.1
# A program has this long to make its first call of should_stop. Ray's own stop allows 3 s.
_LISTEN_SECONDS = 2.0
_SIGTERM = Fault(Cause.DRIVER_SIGTERM, UnavailableError("SIGTERM"))
_unheeded = threading.Event()  # a SIGTERM that a function outran stops a sweep's next job


@dataclass(frozen=True, slots=True)
class Starting:
    deadline: float


@dataclass(frozen=True, slots=True)
class Running:
    attempt: Attempt


@dataclass(frozen=True, slots=True)
class Restarting:
    attempt: Attempt | None  # None if it never came up
    fault: Fault
    decision: Decision
    deadline: float | None = None  # of the start that goes on


@dataclass(frozen=True, slots=True)
class Finished:
    results: list[Any]


@dataclass(frozen=True, slots=True)
class Failed:
    attempt: Attempt | None
    fault: Fault


@dataclass(frozen=True, slots=True)
class Stopping:
    attempt: Attempt | None
    fault: Fault


ControllerState: TypeAlias = Starting | Running | Restarting | Finished | Failed | Stopping


class _Abandoned(Exception):
    """The driver has stopped waiting for a run."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Controller(RayGang):
    """The driver's state machine for one job."""

    def __init__(
        self, config: JobConfig, paths: Paths, address: str | None, telemetry: Telemetry
    ) -> None:
        self._asked, self._history = config, FailureHistory()
        self._furthest, self._has_progressed, self._began = -1, False, 0.0
        self._telemetry, self._publish = telemetry, telemetry.events.publish
        self._attempt: Attempt | None = None
        self._attempts = self._restarts = 0
        self._stop = _SIGTERM if _unheeded.is_set() else None
        self._lock, self._closed = threading.RLock(), threading.Event()
        name = telemetry.id
        holder = Holder.here(name, f"the job {config.name!r}")
        super().__init__(name, Shipper(str(config.folder), bool(config.program), []), config)
        with ExitStack() as cleanup:
            cleanup.callback(self._closed.set)
            self._connection = cleanup.enter_context(connect(address))
            self._head = ray.get_runtime_context().gcs_address
            self._status = cleanup.enter_context(
                closing(StatusFile(logs_folder(), telemetry.status))
            )
            listeners: list[events.Listener] = [self._status, self._note_progress]
            if not self._connection.is_private:  # which exports none
                listeners.append(RayMetrics(telemetry.status, telemetry.ledger))
            for listener in listeners:
                telemetry.events.listen(listener)
                cleanup.callback(telemetry.events.unlisten, listener)
            cleanup.callback(self._shipper.close)
            reservation = reservation_for(config)
            cleanup.callback(reservation.release)
            pool = cleanup.enter_context(closing(WorkerPool(config, name)))
            services = cleanup.enter_context(closing(Services(config, holder, self._status.path)))
            self._snapshots = RaySnapshotStore(services, config.hang_timeout, self._publish)
            cleanup.callback(self._snapshots.catalog.clear)
            self._job = JobResources(
                name, paths, telemetry, reservation, pool, services, self._snapshots
            )
            self._current()
            self._cleanup = cleanup.pop_all()

    def initialize(self) -> bytes:
        self._current()
        return super().initialize()

    def settled_config(self) -> JobConfig:
        return self._current().config

    def run(self, work: Sequence[Work]) -> list[Any]:
        """Work that needs the variables as they are, and so cannot be tried again."""
        attempt = self._current()
        try:
            return self._results(self._take_turn_of(attempt, work, may_interrupt=False))
        except _Abandoned as run:
            raise run.fault.error from None

    def run_users(self, work: Work) -> list[Any]:
        with on_sigterm(self._on_sigterm):
            state = self._starting()
            try:
                while not isinstance(state, Finished):
                    state = self._step(state, work)
            except KeyboardInterrupt:
                if self._stop is _SIGTERM and self._attempt is None:
                    raise self._stopped(None, _SIGTERM) from None
                raise
        return state.results

    def close(self) -> None:
        if not ray.is_initialized():  # the user has shut Ray down, and the actors with it
            self._closed.set()
            return
        with self._cleanup:
            if self._attempt is not None:
                self._attempt.finish()
            else:
                self._snapshots.save([], None)

    def _current(self) -> Attempt:
        state = self._starting()
        while not isinstance(state, Running):
            state = self._step(state, None)
        return state.attempt

    def _starting(self) -> ControllerState:
        return Starting(time.monotonic() + self._asked.init_timeout)

    def _step(self, state: ControllerState, work: Work | None) -> ControllerState:
        match state:
            case Starting(deadline):
                return self._start(deadline)
            case Running(attempt) if work is not None:
                return self._run(attempt, work)
            case Restarting():
                return self._restart(state)
            case Failed(attempt, fault):
                raise self._fail(attempt, fault) from None
            case Stopping(attempt, fault):
                raise self._stopped(attempt, fault) from None
        return state

    def _start(self, deadline: float) -> ControllerState:
        with self._lock:
            if self._attempt is None:
                if self._stop is not None:
                    return Stopping(None, self._stop)
                self._attempts += 1
                self._publish(events.AttemptStarted(self._attempts))
                try:
                    attempt = self._new_attempt(deadline)
                except LostError as loss:
                    is_free = isinstance(loss, NodeLostError) and time.monotonic() < deadline
                    fault = Fault(Cause.NODE_LOST_AT_START if is_free else Cause.DEATH, loss)
                    return self._after(None, fault, deadline if is_free else None)
                self._attempt, self._system, self.config = attempt, attempt.system, attempt.config
                self._shipper.move_to(attempt.nodes)
            return Running(self._attempt)

    def _new_attempt(self, deadline: float) -> Attempt:
        job, history = self._job, self._history
        self._has_progressed, self._began = False, time.monotonic()

        def tell_of_lack(lack: str) -> None:
            self._publish(events.Waiting(lack))
            job.services.system  # noqa: B018  (`podslice status` asks it)

        job.services.clear()
        job.reservation.fill(deadline, tell_of_lack, history.flaky(self._began), history.is_stalled)
        self._publish(events.Reserved())
        return Attempt(job, deadline, needs_standbys=self._restarts < self._asked.restarts)

    def _note_progress(self, event: events.Event) -> None:
        if isinstance(event, events.Saved | events.Snapshotted):
            self._has_progressed |= event.step is None or event.step > self._furthest
            self._furthest = max(self._furthest, event.step or 0)
        self._has_progressed |= isinstance(event, events.ProgramReturned)

    def _run(self, attempt: Attempt, work: Work) -> ControllerState:
        if self._stop is not None:
            return Stopping(attempt, self._stop)
        self._publish(events.ProgramStarted())
        try:
            report = self._take_turn_of(attempt, [work] * len(attempt.nodes), may_interrupt=True)
        except _Abandoned as run:
            return self._after(attempt, run.fault)
        except LostError as loss:
            return self._after(attempt, Fault(Cause.DEATH, loss))
        for host in report.terminated[:1]:
            attempt.monitor.ask_to_leave(terminated(host))
        if (outcome := report.outcome).failure is not None:
            return self._after(attempt, Fault(Cause.PROGRAM_ERROR, outcome.failure.located()))
        if outcome.left_early and (notice := attempt.monitor.notice) is not None:
            return self._after(attempt, notice)
        results = self._results(report)
        self._snapshots.tell()
        self._publish(events.ProgramReturned())
        return Finished(results)

    def _after(
        self, attempt: Attempt | None, met: Fault, deadline: float | None = None
    ) -> ControllerState:
        """The state that a fault leads to."""
        if attempt is not self._attempt:  # another thread has seen to it
            return self._starting()
        fault = prevailing(met, self._stop, attempt.monitor.notice if attempt else None) or met
        if fault is not met and met.cause in (Cause.PROGRAM_ERROR, Cause.HANG):
            log.warning("after %s came %s: %s", fault, type(met.error).__name__, met)
        self._snapshots.tell()
        if fault.cause is not Cause.GROWTH:
            self._publish(faulted(fault.kind, fault.error))
        if attempt is not None and met.cause in (Cause.DEATH, Cause.FREEZE):
            attempt.has_losses = True
        match decide(fault.cause, self._asked.restarts - self._restarts):
            case Decision.FAIL:
                return Failed(attempt, fault)
            case Decision.STOP:
                return Stopping(attempt, fault)
            case decision:
                return Restarting(attempt, fault, decision, deadline)

    def _announce(self, fault: Fault, decision: Decision) -> None:
        uses_one = decision is Decision.RESTART
        self._restarts += uses_one
        cause, _, details = str(fault).partition("\n")
        number = self._restarts if uses_one else None
        self._publish(events.Restarted(cause, details, number, self._asked.restarts))

    def _restart(self, state: Restarting) -> ControllerState:
        attempt = state.attempt
        with self._lock:
            if attempt is not self._attempt:  # another thread has seen to it
                return self._starting()
            if state.fault.cause is not Cause.GROWTH:
                self._announce(state.fault, state.decision)
            if attempt is not None:
                if not attempt.has_losses and state.fault.cause is not Cause.HANG:
                    attempt.wait_for_saves()
                attempt.retire()
                self._attempt = None
            if state.decision is Decision.RESTART:
                self._back_off(attempt, state.fault)
        return self._starting() if state.deadline is None else Starting(state.deadline)

    def _back_off(self, attempt: Attempt | None, fault: Fault) -> None:
        host, now = host_of(fault.error), time.monotonic()
        node = None if attempt is None or host is None else attempt.nodes[host]
        known = self._history.flaky(now)
        self._history.note(now, node, self._has_progressed, now - self._began)
        if attempt and len(set(attempt.nodes)) > 1 and node in self._history.flaky(now) - known:
            log.warning("the node %.8s keeps failing: the job leaves it if it has room", node)
        if pause := self._history.pause:
            log.warning("the last attempts saved no new step, so the next waits %g s", pause)
            self._publish(events.Waiting(f"{pause:g} s to pass before the next attempt"))
            time.sleep(pause)

    def _save_snapshots(self, attempt: Attempt | None) -> None:
        """At a failure or a stop, whose own error comes first. `close` tries again."""
        try:
            if attempt is None:
                self._snapshots.save([], None)
            elif self._snapshots.catalog.newest():
                attempt.wait_for_saves()
                attempt.write_snapshots()
        except Error as error:
            log.warning("the newest snapshot could not be saved: %s", error)

    def _fail(self, attempt: Attempt | None, fault: Fault) -> Exception:
        with self._lock:
            if is_live := attempt is self._attempt:
                self._save_snapshots(attempt)
            if attempt and is_live and attempt.config.backend == "jax" and not attempt.has_losses:
                # Peers may be stuck inside XLA, and a process cannot initialize JAX twice.
                log.warning(
                    "JAX cannot go on after an error, so the workers and their variables go"
                )
                attempt.wait_for_saves("shut_down")
                attempt.retire()
                self._attempt = None
        if fault.cause is Cause.WORKER_SIGTERM and not self._restarts:
            return type(fault.error)(
                f"{fault}. The same command resumes the job; with `restarts` it goes on by itself"
            )
        if not self._restarts or fault.cause is Cause.PROGRAM_ERROR:
            return fault.error
        error, (cause, *details) = copy.copy(fault.error), str(fault).partition("\n")
        used = "The one restart is" if self._restarts == 1 else f"All {self._restarts} restarts are"
        error.args = ("".join([f"{cause}. {used} used up", *details]),)
        return error

    def _stopped(self, attempt: Attempt | None, fault: Fault) -> Stopped:
        self._stop = fault
        if attempt is not None:
            attempt.wait_for_saves()
        self._save_snapshots(attempt)
        log.warning("stopped before its end (%s). The same command resumes it", fault)
        _unheeded.clear()
        return Stopped()

    def _on_sigterm(self) -> None:
        self._stop = _SIGTERM
        _unheeded.set()
        if not self._connection.is_private:
            exit_if_head_goes(self._head, self._closed)
        if self._attempt is None:  # between two attempts there is nothing to save
            raise KeyboardInterrupt  # Ray's waits would turn a SystemExit into status 1

    def _take_turn_of(
        self, attempt: Attempt, work: Sequence[Work], may_interrupt: bool
    ) -> system.RunReport:
        if (earlier := attempt.monitor.fault) is not None and earlier.cause is Cause.HANG:
            attempt.monitor.fault = None
        call = None
        try:
            call = self._begin_turn(work)
            self._wait_for(call, attempt, may_interrupt)
            report: system.RunReport = self._answer(call)
        except (KeyboardInterrupt, _Abandoned):
            attempt.system.abort.remote("the driver has ended the run")
            if call is not None:
                call.future().add_done_callback(Future.exception)  # Ray prints an unread error
            attempt.relay.catch_up()
            raise
        except UnavailableError:
            attempt.release_hosts()
            attempt.relay.catch_up()
            raise
        sizes = {host: each.output_sizes for host, each in report.outcome.heard.items()}
        attempt.relay.catch_up(sizes if report.outcome.failure is None else None)
        return report

    def _wait_for(self, call: Any, attempt: Attempt, may_interrupt: bool) -> None:
        """Until the run ends, the monitor finds a fault, or the program is deaf to a notice."""
        monitor, noticed, has_told = attempt.monitor, None, False
        first = last = self._snapshots.last
        while True:
            is_over = ray.wait([call], timeout=_POLL_SECONDS)[0]
            if monitor.fault is not None:
                raise _Abandoned(monitor.fault)
            if is_over:
                return
            if self._stop is not None:
                monitor.give_notice(self._stop)
            before, last = last, self._snapshots.last
            if may_interrupt and last is not first and not monitor.program_has_returned:
                assert last is not None
                self._leave_at_snapshot(attempt, last.step, is_new=last is not before)
            # On a node that is being drained, a deaf program may still reach its next save.
            if not may_interrupt or monitor.notice is None or monitor.notice.cause is Cause.DRAIN:
                continue
            noticed = noticed or time.monotonic()
            if not monitor.program_listens:
                is_late = time.monotonic() - noticed > _LISTEN_SECONDS
                if is_late and not monitor.program_has_returned:
                    raise _Abandoned(monitor.notice)
            elif monitor.notice is _SIGTERM and not has_told:
                has_told = True
                log.warning(
                    "SIGTERM: should_stop() is now true. A second one waits only for a save"
                )

    def _leave_at_snapshot(self, attempt: Attempt, step: int, is_new: bool) -> None:
        """A program that takes snapshots loses little when interrupted, so it need not listen."""
        notice, hosts = attempt.monitor.notice, attempt.preparations.grows_to
        if notice is not None and not attempt.monitor.program_listens:
            if is_new or notice.cause is not Cause.DRAIN:
                raise _Abandoned(notice)
        elif notice is None and hosts is not None and is_new:
            self._publish(events.Grew(hosts, step))
            raise _Abandoned(Fault(Cause.GROWTH, UnavailableError("the job grows")))
