"""The custom device that stands for the whole mesh."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from cluster.checkpoint.pieces.checksum import fingerprint
from cluster.comm.communicator import Communicator
from cluster.core import boxes, dtypes
from cluster.core.boxes import Box
from cluster.core.callers import user_line
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager import CustomDevice, Op, Tensor
from cluster.eager.call import Runner
from cluster.layout import Block, Layout, Mesh, Sharding
from cluster.layout.hosts import Hosts
from cluster.spmd.collectives import Collectives
from cluster.spmd.kernel_cache import KernelCache
from cluster.spmd.replica_check import ReplicaCheck
from cluster.spmd.rules import RULES
from cluster.spmd.sharded_op import ShardedOp
from cluster.spmd.shards import Shards
from cluster.spmd.variable import Variable

log = logging.getLogger("podslice")
# Each host's generator has a state of its own, so one host draws for all.
_LAYING_OUT = ("Relayout", "DTensorRestoreV2")  # these shard what is whole
_DRAWN_ONCE = {
    *("Multinomial", "RandomGamma", "RandomPoissonV2", "RandomShuffle", "RandomStandardNormal"),
    *("RandomUniform", "RandomUniformInt", "TruncatedNormal", "ParameterizedTruncatedNormal"),
    *("RandomPoisson", "RandomCrop", "NonDeterministicInts"),
    *("UniformCandidateSampler", "LogUniformCandidateSampler"),
}


@cache
def _operand_of(op: str) -> str:
    return f"a plain operand of {op}"


class _Thread(threading.local):
    wanted: tuple[Shape, Sharding] | None = None


class MeshDevice(CustomDevice):
    """Holds this host's blocks of every mesh tensor, and the job's named variables."""

    def __init__(self, mesh: Mesh, hosts: Hosts, host: int, link: Communicator) -> None:
        super().__init__()
        self.mesh, self.hosts, self.host = mesh, hosts, host
        self.replicas = ReplicaCheck(link, host, hosts.count)
        self.link: Communicator = self.replicas
        self.devices = hosts.devices(host)
        self.collectives = Collectives(hosts, host, self.link)
        self.layout: Callable[[Sharding], Layout] = cache(partial(Layout, mesh))
        self.variables: dict[str, Variable] = {}
        self._thread = _Thread()
        self._plans = KernelCache()
        self._checked: dict[tuple[Sequence[str | None], int], Layout] = {}
        self._noted: set[str] = set()

    def local_boxes(self, layout: Layout, shape: Shape) -> dict[Block, Box]:
        held = layout.blocks_on(self.devices)
        return {block: layout.box(shape, block) for block in held}

    def hold(self, shards: Shards) -> Tensor:
        for array in shards.blocks.values():
            array.setflags(False)  # type: ignore[call-arg]  # a keyword is slower
        return self._tensor(shards)

    def _tensor(self, shards: Shards) -> Tensor:
        if shards.lineage is None:
            shards.lineage = self.replicas.thread.lineage or 0
        return Tensor(self.context, self.name, shards.dtype, shards, self, shards.shape)

    def shards_of(self, tensor: Tensor) -> Shards:
        shards: Shards = tensor.payload
        return shards

    def holds(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value._owner is self

    def build(
        self, make: Callable[[tuple[slice, ...]], Any], shape: Shape, dtype: Any, layout: Layout
    ) -> Tensor:
        """A tensor whose blocks are copies of what `make` returns for their slices."""
        blocks = {}
        for block, box in self.local_boxes(layout, shape).items():
            array = dtypes.as_array(make(boxes.to_slices(box)))
            if array.shape != boxes.shape_of(box) or array.dtype != dtype:
                raise InvalidArgumentError(
                    f"the block at {box} must be {dtypes.name_of(dtype)}"
                    f"{list(boxes.shape_of(box))}, but the function returned "
                    f"{dtypes.name_of(array.dtype)}{list(array.shape)}"
                )
            blocks[block] = np.array(array, order="C")
        return self.hold(Shards(layout, shape, dtype, blocks))

    def whole(self, array: Array) -> Shards:
        """An array that every host has, as a replicated tensor. Nothing is copied."""
        rank = array.ndim
        return Shards(self.layout((None,) * rank), array.shape, array.dtype, {(0,) * rank: array})

    def distribute(
        self, value: Any, sharding: Sequence[str | None], what: str = "the array to distribute"
    ) -> Tensor:
        """Lay out a tensor anew, or cut this host's blocks from a whole array, called `what`."""
        if isinstance(value, Tensor):
            layout = self.layout_for(sharding, value.shape)
            return self._produce(value.shape, layout, lambda: value)
        array = dtypes.as_array(value)
        layout = self.layout_for(sharding, array.shape)
        tensor = self.build(
            lambda at: array[boxes.index(boxes.of_slices(at))], array.shape, array.dtype, layout
        )
        if self.replicas.is_needed:
            lineage = self.replicas.note(what, fingerprint(array), array.dtype, array.shape)
            self.shards_of(tensor).lineage = lineage
        return tensor

    def layout_for(self, sharding: Sequence[str | None], shape: Shape) -> Layout:
        """`Layout.for_shape`, which checks each tuple only once for a rank."""
        try:
            return self._checked[sharding, len(shape)]
        except (KeyError, TypeError):
            layout = Layout.for_shape(self.mesh, sharding, tuple(shape))
        if type(sharding) is tuple:
            self._checked[sharding, len(shape)] = layout
        return layout

    def check_layout(self, layout: Layout, shape: Shape) -> None:
        """Raises if this device cannot hold a tensor so."""

    def gather(self, shards: Shards) -> Array:
        if not shards.is_whole:
            thread, whole = self.replicas.thread, self.layout((None,) * len(shards.shape))
            if (outer := thread.lineage) is None:
                thread.lineage = shards.lineage
            try:
                shards = self.collectives.relayout(shards, whole)
            finally:
                thread.lineage = outer
        [array] = shards.blocks.values()
        return array

    @property
    def wanted(self) -> tuple[Shape, Sharding] | None:
        """The sharding that results of one shape should get. It never changes a value."""
        return self._thread.wanted

    @contextmanager
    def wanting(self, shape: Shape, sharding: Sharding) -> Iterator[None]:
        outer, self._thread.wanted = self.wanted, (tuple(shape), sharding)
        try:
            yield
        finally:
            self._thread.wanted = outer

    def _produce(self, shape: Shape, layout: Any, compute: Callable[[], Tensor]) -> Tensor:
        sharding = self.layout_for(layout.sharding, shape).sharding
        with self.wanting(shape, sharding):
            tensor = compute()
            if self.holds(tensor) and tensor.layout.sharding == sharding:
                return tensor
            if tensor._owner not in (None, self):
                tensor = self.context.copy(tensor, self.context.host_cpu)
            # As an op, so that gradients pass through it.
            return self.context.execute("Identity", [tensor], None, self.name)[0]

    def note_gather(self, op: str, why: str, shards: Shards) -> None:
        """Say once for each op that it costs more than its user may expect."""
        if op not in self._noted:
            self._noted.add(op)
            if self.host == 0:
                log.warning("%s %s, so it gathers %s, at %s", op, why, shards, user_line())

    def define(self, name: str, value: Tensor) -> Variable:
        """Make or replace a named variable. References to the one it replaces follow along."""
        if not isinstance(name, str) or not name or name.startswith("\0"):
            raise InvalidArgumentError(f"a variable's name is some text, not {name!r}")
        if (variable := self.variables.get(name)) is None:
            variable = self.variables.setdefault(name, Variable(self, name, value))
        variable._value = value
        self.replicas.assigned.add(name)
        return variable

    def compare_hosts(self, signature: str) -> None:
        """A collective that compares all that is not compared yet, assigned variables too."""
        lineages = {name: each.value.payload.lineage for name, each in self.variables.items()}
        self.replicas.exchange(signature, {}, (), lineages)

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        return tensor if self.holds(tensor) else self.distribute(tensor, ())

    def copy_from_device(self, tensor: Tensor, target_name: str) -> Tensor:
        return self.context.adopt(self.gather(self.shards_of(tensor)), target_name)

    def execute(self, op: Op) -> list[Tensor]:
        replicas = self.replicas
        thread = replicas.thread
        # An op that a rule runs is part of the user's, and has its lineage.
        if not replicas.is_needed or op.call.has_opaque or thread.lineage is not None:
            return self._execute(op)
        if op.name == "DTensorShardedPrefix":  # its mesh names each host's own devices
            return self._execute(op)
        lineages = [
            t._value.lineage if t._owner is self else replicas.note_tensor(_operand_of(op.name), t)
            for t in op.inputs
        ]
        thread.lineage = hash(tuple(lineages))  # of ints, so the same in every process
        try:
            return self._execute(op)
        finally:
            thread.lineage = None

    def _execute(self, op: Op) -> list[Tensor]:
        if op.call.has_opaque:
            cpu = self.context.host_cpu  # resources and variants are not sharded
            inputs = [self.context.copy(tensor, cpu) for tensor in op.inputs]
            return self.context.execute(op.name, inputs, op.attrs, cpu)
        operands = self._operands(op)
        setting = op.call, self._thread.wanted, self.context.revision
        try:
            plan = self._plans.find(op.name, setting, operands)
            outputs = self._by_rule(op, setting, operands) if plan is None else plan(operands)
        except InvalidArgumentError as error:
            if str(error).startswith(op.name):
                raise
            raise InvalidArgumentError(f"{op.name}: {error}") from None
        return list(map(self.hold, outputs))

    def _operands(self, op: Op) -> list[Shards]:
        return [t._value if t._owner is self else self.whole(t.numpy()) for t in op.inputs]

    def _by_rule(self, op: Op, setting: Hashable, operands: list[Shards]) -> Sequence[Shards]:
        sharded, rule = ShardedOp(self, op, operands), RULES.get(op.name)
        are_whole = all(each.is_whole for each in operands)
        outcome = (
            rule(sharded)
            if rule and (self.wanted is not None or not are_whole or op.name in _LAYING_OUT)
            else None
        )
        if outcome is None and are_whole and op.name not in _DRAWN_ONCE:
            outcome = partial(self._run_whole, sharded.kernel)
        if not callable(outcome):
            return self._run_gathered(sharded) if outcome is None else outcome
        if not op.call.holds_arrays:
            self._plans.keep(op.name, setting, operands, sharded.inputs_read, outcome)
        return outcome(operands)

    def _run_whole(self, kernel: Runner, operands: Sequence[Shards]) -> list[Shards]:
        arrays = [array for each in operands for array in each.blocks.values()]
        return list(map(self.whole, kernel(arrays)))

    def _run_gathered(self, sharded: ShardedOp) -> list[Shards]:
        arrays = sharded.kernel([self.gather(each) for each in sharded.inputs])
        if sharded.name in _DRAWN_ONCE:
            peers = range(1, self.hosts.count)
            sends, sources = ({}, [0]) if self.host else (dict.fromkeys(peers, arrays), [])
            arrays = self.link.exchange(f"{sharded.name}()", sends, sources).get(0, arrays)
        for shards in sharded.inputs:
            if any(parts > 1 for parts in shards.layout.parts):
                self.note_gather(sharded.name, "has no sharding rule", shards)
        return list(map(self.whole, arrays))
