"""Watches one attempt from the driver: heartbeats, hangs, drains and SIGTERM to a worker."""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors import system
from actors.hosts import as_finished
from cluster.comm.failure import LostError, TerminatedError, locate
from cluster.config import JobConfig
from cluster.core.errors import UnavailableError
from cluster.job import nodes
from cluster.job.failure_policy import Cause, Fault, prevailing
from cluster.record import events
from cluster.runtime import activity
from cluster.runtime.hangs import Clock, HangDetector, Pulse, hang_error

log = logging.getLogger("podslice")
_TICK_SECONDS = 0.1
_PULSE_SECONDS = 1.0
_HOSTS_WATCHED = 16
_CALLS_PER_SECOND = 64  # beyond those to the watched hosts
_SILENT_SECONDS = 3.0
_PROBE_SECONDS = 30.0  # the least that a node is given to start the process that looks
_STACK_SECONDS = 5.0
_find_frozen: Any = ray.remote(num_cpus=0, max_retries=0)(activity.frozen)


class Member(NamedTuple):
    """One of an attempt's processes."""

    actor: Any
    node: str
    pid: int


@dataclass(slots=True)
class _Heartbeat:
    member: Member
    host: int | None  # None for the system actor
    period: float
    call: Any = None
    asked: float = -float("inf")
    probe: Any = None
    probed: float = -float("inf")
    alive: float = 0.0  # when it was last known to be
    was_frozen: bool = False  # at the last look
    is_dead: bool = False


def pulse_period(host: int, hosts: int) -> float:
    return max(_PULSE_SECONDS, 0 if host < _HOSTS_WATCHED else hosts / _CALLS_PER_SECOND)


def terminated(host: int) -> Fault:
    return Fault(Cause.WORKER_SIGTERM, TerminatedError(f"host {host} was sent SIGTERM"))


class Monitor:
    """`fault` ends the run at once. `notice` is why its program has been asked to leave."""

    def __init__(
        self,
        hosts: list[Member],
        coordinator: Member,
        config: JobConfig,
        publish: events.Listener,
    ) -> None:
        self.fault: Fault | None = None
        self.notice: Fault | None = None
        self.pulses = [Pulse()] * len(hosts)
        self.silent: set[int] = set()
        self._hosts, self._system, self._publish = hosts, coordinator, publish
        self._timeout = config.heartbeat_timeout
        self._hangs = HangDetector(len(hosts), config.hang_timeout)
        self._beats = [
            *(_Heartbeat(each, i, pulse_period(i, len(hosts))) for i, each in enumerate(hosts)),
            _Heartbeat(coordinator, None, _PULSE_SECONDS),
        ]
        self._closing, self._noticing = threading.Event(), threading.Lock()
        # Apart, since Ray's head may be slow to say which nodes are draining.
        for watch in (self._watch_members, self._watch_nodes):
            threading.Thread(target=watch, name="podslice-monitor", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def ask_to_leave(self, why: Fault) -> bool:
        """Makes should_stop() true. Returns whether `why` is news."""
        with self._noticing:
            before, self.notice = self.notice, prevailing(self.notice, why)
        if before is None:
            for member in self._hosts:
                member.actor.control.remote("ask_to_stop")
        return self.notice is not before

    @property
    def program_listens(self) -> bool:
        return any(pulse.listens for pulse in self.pulses)

    @property
    def program_has_returned(self) -> bool:
        return all(pulse.has_returned for pulse in self.pulses)

    def _is_open(self, pause: float) -> bool:
        return not self._closing.wait(pause) and ray.is_initialized()

    def _watch_nodes(self) -> None:
        has_warned = False
        while self._is_open(_PULSE_SECONDS):
            for look in (self._look_for_lost_nodes, self._look_for_drains):
                try:
                    look()
                except Exception as error:  # the next look may succeed, and must be made
                    if not has_warned and self._is_open(0):
                        has_warned = True
                        log.warning("a look at the job's nodes failed, and is repeated: %r", error)

    def _look_for_drains(self) -> None:
        draining = nodes.draining()
        if self._system.node in draining:
            cause, which = Cause.DRIVER_DRAIN, "the driver's node"
        elif own := draining & {member.node for member in self._hosts}:
            cause, which = Cause.DRAIN, f"the node {min(own)[:8]}"
        else:
            return
        self.give_notice(Fault(cause, UnavailableError(f"{which} is being drained")))

    def _look_for_lost_nodes(self) -> None:
        """A node that has lost its power closes no connection, and Ray takes long to see that."""
        silent = sorted(self.silent)
        gone = nodes.lost({self._hosts[host].node for host in silent})
        for host in [each for each in silent if self._hosts[each].node in gone][:1]:
            error = LostError(f"host {host} died: it is silent, and its node takes no connection")
            locate(error, host)
            if self.fault is None and host in self.silent:
                self._end_run(Fault(Cause.DEATH, error))

    def give_notice(self, why: Fault) -> None:
        if not self._closing.is_set() and self.ask_to_leave(why):
            self._publish(events.Preempted(why.kind, str(why)))

    def _watch_members(self) -> None:
        clock, waiting_for = Clock(), None
        while self._is_open(_TICK_SECONDS):
            now = clock.tick()
            asked = [call for beat in self._beats for call in (beat.call, beat.probe) if call]
            ready = set(ray.wait(asked, num_returns=len(asked), timeout=0)[0] if asked else ())
            for beat in self._beats:
                if not beat.is_dead:
                    self._check(beat, ready, now)
            if self.fault is None and (verdict := self._hangs.verdict(now)):
                self._end_run(Fault(Cause.HANG, hang_error(verdict, self._stacks())))
            before, waiting_for = waiting_for, self._hangs.waiting_for(now)
            if waiting_for != before and not self._closing.is_set():
                self._publish(events.Waiting(waiting_for))

    def _check(self, beat: _Heartbeat, ready: set[Any], now: float) -> None:
        if beat.call in ready:
            try:
                self._hear(beat, ray.get(beat.call), now)
            except (ActorDiedError, OutOfMemoryError):  # the run that meets a death reports it
                beat.is_dead = True
            except RayError as error:
                log.debug("a heartbeat failed: %s", error)
                self._hear(beat, Pulse(is_busy=True), now)
            beat.call, beat.probe, beat.was_frozen = None, None, False
        elif beat.call is None:
            period = beat.period / (1 if self.notice is None else 4)
            if now - beat.asked >= period:
                beat.call, beat.asked, beat.alive = beat.member.actor.pulse.remote(), now, now
        elif now - beat.asked >= min(_SILENT_SECONDS, self._timeout / 2):
            self._look_into_silence(beat, ready, now)

    def _hear(self, beat: _Heartbeat, pulse: Pulse, now: float) -> None:
        if beat.host is not None:
            self.pulses[beat.host] = pulse
            self.silent.discard(beat.host)
            self._hangs.observe(beat.host, pulse, now)
            if pulse.is_terminated:
                self.give_notice(terminated(beat.host))

    def _look_into_silence(self, beat: _Heartbeat, ready: set[Any], now: float) -> None:
        """A process that holds the GIL cannot answer either, so another on its node looks at it."""
        is_frozen = False
        if beat.probe in ready:
            with suppress(RayError):
                is_frozen = beat.was_frozen = bool(ray.get(beat.probe))
                beat.alive = beat.alive if is_frozen else now
            beat.probe = None
        elif beat.probe is None and now - beat.probed >= min(_SILENT_SECONDS, self._timeout / 2):
            there = NodeAffinitySchedulingStrategy(beat.member.node, soft=False)
            beat.probe = _find_frozen.options(scheduling_strategy=there).remote([beat.member.pid])
            beat.probed = now
        if beat.host is not None:
            self.silent.add(beat.host)
            self._hangs.observe(beat.host, Pulse(is_busy=not beat.was_frozen), now)
        if now - beat.alive >= self._timeout + (0 if is_frozen else _PROBE_SECONDS):
            beat.is_dead = True
            who = system.WHO if beat.host is None else f"host {beat.host}"
            how = "its process is frozen" if is_frozen else "its node does not answer either"
            silence = f"{who} was silent for heartbeat_timeout ({self._timeout:g} s): {how}"
            error = LostError(silence)
            if beat.host is not None:
                locate(error, beat.host)
            self._end_run(Fault(Cause.FREEZE, error))

    def _end_run(self, fault: Fault) -> None:
        self.fault = fault
        self._system.actor.end_run.remote(fault.error)  # for a copy of the job, in a task

    def _stacks(self) -> list[str]:
        stacks = ["  does not answer\n"] * len(self._hosts)
        calls = {each.actor.control.remote("stack"): i for i, each in enumerate(self._hosts)}
        for host, call in as_finished(calls, _STACK_SECONDS):
            with suppress(RayError):
                stacks[host] = ray.get(call)
        return stacks
