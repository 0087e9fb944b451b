"""The mesh device under `backend: jax`: its tensors are `jax.Array`s, and XLA runs its ops."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from cluster.backends.jax_agreement import Agreement
from cluster.backends.jax_programs import XlaProgram, compile_op
from cluster.backends.jax_shards import JaxShards, Placement, require_even
from cluster.comm.communicator import Communicator
from cluster.core.dtypes import STRING, Opaque, Shape, name_of
from cluster.core.errors import InvalidArgumentError
from cluster.eager import Op, Tensor
from cluster.eager.call import Call
from cluster.eager.handlers import is_users
from cluster.eager.kernels.random import STATELESS
from cluster.eager.static import static_inputs
from cluster.eager.table import keywords_of
from cluster.layout import Layout, Mesh
from cluster.layout.hosts import Hosts
from cluster.spmd.collectives import Collectives
from cluster.spmd.device import MeshDevice
from cluster.spmd.sharded_op import ShardedOp
from cluster.spmd.shards import Shards

_MAX_PROGRAMS = 2048
# XLA's programs want these packed, and arrays that come from the host are not.
_PACKED = {"int2", "uint2", "int4", "uint4", "float4_e2m1fn"}


class JaxMeshDevice(MeshDevice):
    """Strings stay on the host, as plain `Shards`. Every other payload is a `JaxShards`."""

    def __init__(
        self, mesh: Mesh, hosts: Hosts, host: int, link: Communicator, jax_mesh: jax.sharding.Mesh
    ) -> None:
        super().__init__(mesh, hosts, host, link)
        self.link = self._agreement = Agreement(self.replicas)
        self.collectives = Collectives(hosts, host, self.link)
        self.jax_mesh = jax_mesh
        self.placement = Placement(mesh, jax_mesh, self.devices)
        self._programs: dict[tuple[Any, ...], XlaProgram | None] = {}

    def hold(self, shards: Shards) -> Tensor:
        if not isinstance(shards, JaxShards):
            require_even(shards.layout, shards.shape)
            if shards.dtype == STRING:
                return super().hold(shards)
            shards = self.placement.put(shards)
        return self._tensor(shards)

    def compare_hosts(self, signature: str) -> None:
        super().compare_hosts(signature)
        self._agreement.compare(signature, self.host, self.hosts.count)

    def check_layout(self, layout: Layout, shape: Shape) -> None:
        require_even(layout, shape)

    def _produce(self, shape: Shape, layout: Any, compute: Callable[[], Tensor]) -> Tensor:
        require_even(layout, shape)
        return super()._produce(shape, layout, compute)

    def _execute(self, op: Op) -> list[Tensor]:
        static = _static_or_reason(op.call)
        if static is None:
            return super()._execute(op)
        if is_users(self.context.runner(op.call)):
            return self._run_on_host(op, "has a handler of yours")
        if isinstance(static, str):
            return self._run_on_host(op, static)

        operands: list[Any] = []
        arguments = []
        key: list[Any] = [op.call, self.wanted]
        for tensor, is_static in zip(op.inputs, static, strict=True):
            if tensor._owner is self and not is_static:
                operand = tensor._value
                arguments.append(operand.array)
                key.append((operand.shape, operand.layout.sharding))
            else:
                operand = self.gather(tensor._value) if tensor._owner is self else tensor.numpy()
                key.append((operand.shape, operand.tobytes() if is_static else None))
                if not is_static:
                    arguments.append(operand)
            operands.append(operand)
        with jax.enable_x64(True):
            try:
                program = self._programs.pop(found := tuple(key))
            except KeyError:
                program = compile_op(self.placement, op.call, operands, static, self.wanted)
                if len(self._programs) >= _MAX_PROGRAMS:
                    del self._programs[next(iter(self._programs))]
            self._programs[found] = program  # last, as the one most recently used
            if program is not None:
                return self._launch(program, arguments)
        return self._run_on_host(op, "cannot be traced")

    def _launch(self, program: XlaProgram, arguments: list[Any]) -> list[Tensor]:
        if program.communicates:
            self._agreement.admit(program)
        arrays = program.run(*arguments)
        if program.complaint is not None:
            wrong, value = np.asarray(arrays[-1].addressable_data(0))
            if wrong:
                raise InvalidArgumentError(program.complaint.format(value))
        made = zip(program.layouts, arrays, strict=False)
        return [self.hold(self.placement.wrap(layout, array)) for layout, array in made]

    def _run_on_host(self, op: Op, why: str) -> list[Tensor]:
        sharded = ShardedOp(self, op, self._operands(op))
        if any(map(self.holds, op.inputs)):
            largest = max(sharded.inputs, key=lambda shards: np.prod(shards.shape))
            self.note_gather(op.name, f"{why} and runs on the host", largest)
        return [self.hold(self._as_wanted(each)) for each in self._run_gathered(sharded)]

    def _as_wanted(self, shards: Shards) -> Shards:
        if self.wanted is None or self.wanted[0] != shards.shape:
            return shards
        return self.collectives.relayout(shards, self.layout(self.wanted[1]))


@lru_cache(maxsize=4096)
def _static_or_reason(call: Call) -> tuple[bool, ...] | str | None:
    """Which inputs are static, or why XLA cannot run the op, or None if NumPy's device is right.

    That device makes only this host's blocks of a random tensor, lays strings out anew, and
    leaves resources on the CPU.
    """
    types = (*call.input_dtypes, *call.output_dtypes)
    if call.name in STATELESS or any(isinstance(each, Opaque) for each in types):
        return None
    if STRING in types:
        return None if call.name == "Identity" else "works on strings"
    if any(name_of(each) in _PACKED for each in types):
        return "works on less than a byte"
    row = call.row
    if row.kernel is None or row.host_only or "resource_manager" in keywords_of(row.kernel):
        return "has no kernel for XLA"
    return static_inputs(call)
