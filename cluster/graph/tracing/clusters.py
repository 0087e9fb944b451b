"""The two callers of a traced TPU cluster: `to_jax`, and a session in a job under JAX."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cluster.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)
from cluster.eager.kernels.variables import Variable
from cluster.eager.resources import Handle, ResourceManager
from cluster.graph.running.plan import Plan, Planner, Step
from cluster.graph.running.refs import read
from cluster.graph.tpu.calls import ReplicaResult
from cluster.graph.tracing.loading import Loaded, is_numeric, mark_fillers, refusal
from cluster.graph.tracing.replicas import AXIS, Cluster, Replicated, replicate
from cluster.graph.tracing.tracer import MAX_UNROLLED_ITERATIONS, Tracer
from cluster.graph.tracing.values import required


class GraphTracer(Tracer):
    """A tracer that also takes replicated calls. With too few devices, they share one."""

    def _call(self, plan: Plan, step: Step, inputs: list[Any]) -> list[Any]:
        if step.kind != "replicate":
            return super()._call(plan, step, inputs)
        count, cores = step.node.get("num_replicas"), step.node.get("num_cores_per_replica")
        each = len(step.node.get("Tinputs")) // count
        values = [self._value(value) for value in inputs]
        own = [jnp.stack(values[at : each * count : each]) for at in range(each)]
        first = [*inputs[:each], *inputs[each * count :]]
        places = {at: at for at, value in enumerate(first) if type(value) is Handle}
        devices = jax.devices()[::cores][:count] if 1 < count * cores <= jax.device_count() else ()
        cluster = Cluster(self.loaded, self.functions[step.callees[0]], count, devices, places)
        messages: list[str] = []
        shared = values[each * count :]
        done = replicate(cluster, own, shared, self.draws.key, self.iterations, messages)
        if done.updates:
            why = "it changes a variable, and a JAX function has no state. Use graph.Session"
            raise refusal(plan.body, step.node, why)
        for number, message in enumerate(messages, 1):
            self.check((done.failure != number).all(), message)
        return [result[replica] for replica in range(count) for result in done.results]

    def _value(self, value: Any) -> Any:
        if type(value) is Handle:
            with suppress(NotFoundError):
                return self.variables.lookup(value.container, value.name).value
            raise FailedPreconditionError(f"variable {value.name!r} has no value")
        return required(read(value))


class CompiledCluster:
    """A TPU cluster as a jitted program. Each call moves its variables to the devices and back."""

    def __init__(
        self, planner: Planner, plan: Plan, own_inputs: int, devices: Sequence[Any]
    ) -> None:
        mark_fillers(planner)
        self._loaded = Loaded([], [], plan, planner.functions, ResourceManager(), {})
        self._plan, self._own_inputs, self._devices = plan, own_inputs, devices
        self._mesh = jax.sharding.Mesh(np.array(devices), (AXIS,))
        self._messages: list[str] = []
        self._run: Any = jax.jit(self._trace, static_argnums=(0, 1))
        nodes = (node for each in planner.functions.values() for node in each.body.nodes.values())
        is_seeded = any(node.get("seed") or node.get("seed2") for node in nodes)
        self._seed, self._calls = 0 if is_seeded else None, 0
        self._iterations = 0

    def __call__(self, arguments: Sequence[Sequence[Any]]) -> dict[int, ReplicaResult]:
        ids = [id(each) if isinstance(each, Variable) else None for each in arguments[0]]
        variables = tuple((at, ids.index(each)) for at, each in enumerate(ids) if each)
        values = [[_numbers(each) for each in given] for given in arguments]
        stacks = list(zip(*values, strict=True))[: self._own_inputs]
        if any(len({each.shape for each in stack}) > 1 for stack in stacks):
            raise UnimplementedError("the replicas' inputs differ in shape")
        self._calls += 1
        seed = secrets.randbits(32) if self._seed is None else self._calls
        own, shared = list(map(np.stack, stacks)), values[0][self._own_inputs :]
        with jax.enable_x64(), jax.set_mesh(None), jax.transfer_guard("allow"):
            given = (own, shared, np.array(seed, np.uint32))
            self._prepare(variables, given)
            if not self._mesh.local_devices:
                return {}
            split, whole = jax.P(AXIS), jax.P()  # type: ignore[no-untyped-call]
            placed = map(self._placed, given, (split, whole, whole))
            return self._outcomes(self._run(variables, self._iterations, *placed))

    def _prepare(self, variables: Any, given: Any) -> None:
        """Every host traces, so that all refuse alike. XLA's loops may need unrolling."""
        try:
            self._run.eval_shape(variables, self._iterations, *given)
        except UnimplementedError:
            if self._iterations:
                raise
            self._iterations = MAX_UNROLLED_ITERATIONS
            self._prepare(variables, given)

    def _trace(self, variables: Any, iterations: int, own: Any, shared: Any, seed: Any) -> Any:
        count = len(self._devices)
        cluster = Cluster(self._loaded, self._plan, count, self._devices, dict(variables))
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            return replicate(cluster, own, shared, jax.random.key(seed), iterations, self._messages)

    def _placed(self, arrays: Any, spec: Any) -> Any:
        sharding = jax.NamedSharding(self._mesh, spec)

        def place(array: Any) -> Any:
            return jax.make_array_from_callback(array.shape, sharding, lambda at: array[at])

        return jax.tree.map(place, arrays)

    def _outcomes(self, done: Replicated) -> dict[int, ReplicaResult]:
        def of(device: Any, array: Any) -> Any:
            [shard] = (each for each in array.addressable_shards if each.device == device)
            return np.asarray(shard.data).reshape(array.shape[1:])

        outcomes = {}
        for device in self._mesh.local_devices:
            replica, own = self._devices.index(device), jax.tree.map(partial(of, device), done)
            if own.failure:
                raise InvalidArgumentError(
                    f"{self._messages[own.failure - 1]}, in replica {replica}"
                )
            outcomes[replica] = ReplicaResult(own.results, own.updates)
        return outcomes


def _numbers(value: Any) -> Any:
    value = value.value if isinstance(value, Variable) else value
    if not (isinstance(value, np.ndarray) and is_numeric(value.dtype)):
        raise UnimplementedError("it takes a string, a table or an unset variable")
    return value
