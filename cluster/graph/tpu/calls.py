"""A session's replicated calls: what each replica is given, and what comes back to every host."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from cluster.checkpoint.pieces.checksum import fingerprint
from cluster.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)
from cluster.eager.kernels.variables import Variable
from cluster.eager.resources import Handle, ResourceManager
from cluster.eager.tpu import TpuAccess, TpuSystem
from cluster.graph.ir import Module, Node
from cluster.graph.tpu.clusters import REPLICATE
from cluster.graph.tpu.placing import Address, address_of, place
from cluster.graph.tpu.queues import FeedQueues, HostEnd
from cluster.graph.tpu.replicas import SIGNATURE, Gathering, ThreadReplica

log = logging.getLogger("podslice")


class ReplicaResult(NamedTuple):
    """One replica's results, and its updates of variables."""

    results: list[Any]
    updates: dict[int, Any]  # the new values of variables, by their place among its arguments


class Compiled(Protocol):
    """A cluster compiled by XLA: from each replica's arguments to this host's results."""

    def __call__(self, arguments: Sequence[Sequence[Any]]) -> dict[int, ReplicaResult]:
        """Of this host's replicas, from every replica's arguments, with variables for handles."""


class SessionTpu:
    """What a session keeps for its TPU ops."""

    def __init__(self, module: Module, system: TpuSystem, resources: ResourceManager) -> None:
        self.module, self.system, self.resources = module, system, resources
        self.turn = threading.Lock()  # the devices run one computation at a time

    @cached_property
    def queues(self) -> FeedQueues:
        is_local: dict[Address, bool] = {}
        nodes = (node for body in self.module.bodies() for node in body.nodes.values())
        for call in (node for node in nodes if node.op == REPLICATE):
            # One that does not fit says so when it is run.
            with suppress(InvalidArgumentError):
                found = place(self.module, call, self.system.topology)
                for address, host in zip(found.addresses, found.hosts, strict=True):
                    is_local[address] = is_local.get(address, False) or host == self.system.host
        return FeedQueues(is_local, self.system.timeout)

    def for_node(self, node: Node, replica: ThreadReplica | None) -> ResourceManager:
        """What the kernel of a TPU op gets."""
        queues = replica or HostEnd(self.queues, address_of(node))
        return ResourceManager(TpuAccess(self.system, queues, replica))

    def close(self) -> None:
        if "queues" in vars(self):
            self.queues.close()


class ReplicatedCall:
    """One `_TPUReplicate` node in a session.

    `link` gives the function for one replica on NumPy, and `compile_` all of them under XLA.
    """

    def __init__(
        self,
        tpu: SessionTpu,
        node: Node,
        link: Callable[[ThreadReplica], Callable[[list[Any]], list[Any]]],
        compile_: Callable[[int, Sequence[int]], Compiled],
    ) -> None:
        self._tpu, self._system, self._node = tpu, tpu.system, node
        self._placement = found = place(tpu.module, node, tpu.system.topology)
        self._count = len(found.hosts)
        self._own_inputs = len(node.get("Tinputs")) // self._count
        self._replicas = [
            ThreadReplica(index, self._count, found.addresses[index], tpu.queues)
            for index, host in enumerate(found.hosts)
            if host == tpu.system.host
        ]
        self._programs = {replica.index: link(replica) for replica in self._replicas}
        self._compiled = compile_(self._own_inputs, found.devices) if tpu.system.has_xla else None

    def __call__(self, inputs: list[Any]) -> list[Any]:
        each, count = self._own_inputs, self._count
        with self._tpu.turn:
            inputs = self._from_first_host(list(map(self._resolved, inputs)))
            shared = inputs[each * count :]
            arguments = [[*inputs[each * r : each * (r + 1)], *shared] for r in range(count)]
            outcomes = self._everyones(self._run(arguments), arguments)
            for outcome, given in zip(outcomes, arguments, strict=True):
                for at, value in outcome.updates.items():
                    with given[at].lock:
                        given[at].value = value
        return [value for outcome in outcomes for value in outcome.results]

    def _resolved(self, value: Any) -> Any:
        """A variable for its handle. Any other resource is shared as it is."""
        if type(value) is Handle:
            with suppress(NotFoundError):
                found = self._tpu.resources.lookup(value.container, value.name)
                return found if isinstance(found, Variable) else value
        return value

    def _from_first_host(self, inputs: list[Any]) -> list[Any]:
        """Each host has its own copy of the rest of the graph, and may have drawn other numbers.

        So the variables, and the inputs that all replicas share, are host 0's.
        """
        system, start = self._system, self._own_inputs * self._count
        if system.hosts == 1:
            return inputs
        common = {
            at: each.value if isinstance(each, Variable) else each
            for at, each in enumerate(inputs)
            if isinstance(each, Variable) or (at >= start and isinstance(each, np.ndarray))
        }
        marks = {at: (value.shape, fingerprint(value)) for at, value in common.items()}
        first, *others = system.share(SIGNATURE, marks)
        odd = [at for at in first if any(each.get(at) != first[at] for each in others)]
        if any(each.keys() != first.keys() for each in others):
            raise FailedPreconditionError(
                "a variable has a value on only some hosts: initialize or restore it on every host"
            )
        if odd:
            sent = system.share(SIGNATURE, [common[at] for at in odd if system.host == 0])[0]
            for at, value in zip(odd, map(_frozen, sent), strict=True):
                if isinstance(inputs[at], Variable):
                    inputs[at].value = value
                else:
                    inputs[at] = value
        return inputs

    def _run(self, arguments: list[list[Any]]) -> dict[int, ReplicaResult]:
        if self._compiled is not None:
            try:
                return self._compiled(arguments)
            except UnimplementedError as reason:
                self._compiled = None
                if self._system.host == 0:
                    log.warning("the hosts run %s on NumPy, and not XLA: %s", self._node, reason)
        gathering = Gathering(self._system, self._placement, self._tpu.queues)
        for replica in self._replicas:
            replica.gathering = gathering
        runs = {r: partial(self._run_one, run, arguments[r]) for r, run in self._programs.items()}
        return gathering.run(runs)

    def _run_one(
        self, run: Callable[[list[Any]], list[Any]], arguments: list[Any]
    ) -> ReplicaResult:
        """On copies of the variables, which share their arrays until those are assigned."""
        resources, copies, given = self._tpu.resources, dict[int, Handle](), list(arguments)
        variables = {at: each for at, each in enumerate(given) if isinstance(each, Variable)}
        for at, variable in variables.items():
            if id(variable) not in copies:
                handle = copies[id(variable)] = resources.anonymous_handle()
                resources.create("", handle.name, Variable(variable.dtype, variable.value))
            given[at] = copies[id(variable)]
        results = run(given)
        now = {at: resources.lookup("", copies[id(v)].name).value for at, v in variables.items()}
        return ReplicaResult(
            results, {at: new for at, new in now.items() if new is not variables[at].value}
        )

    def _everyones(
        self, own: Mapping[int, ReplicaResult], arguments: list[list[Any]]
    ) -> list[ReplicaResult]:
        """A variable that several replicas have takes the first one's value."""
        owners: dict[int, int] = {}
        for replica, given in enumerate(arguments):
            for value in given:
                owners.setdefault(id(value), replica)
        told = {
            r: ReplicaResult(
                results, {at: v for at, v in new.items() if owners[id(arguments[r][at])] == r}
            )
            for r, (results, new) in own.items()
        }
        heard = {
            r: each for host in self._system.share(SIGNATURE, told) for r, each in host.items()
        }
        return [
            ReplicaResult(
                list(map(_frozen, results)), {at: _frozen(v) for at, v in updates.items()}
            )
            for results, updates in map(heard.__getitem__, range(self._count))
        ]


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value.setflags(write=False)
    return value
