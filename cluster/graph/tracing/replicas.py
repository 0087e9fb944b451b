"""A TPU cluster as one XLA program: its function, mapped over the replicas."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from cluster.core.errors import UnimplementedError
from cluster.eager.cross_replica import AllToAll, Collective, Permute, Sum, collective_of, widened
from cluster.eager.kernels.variables import Variable
from cluster.eager.resources import Handle, ResourceManager
from cluster.graph.running.functions import is_write
from cluster.graph.running.plan import Plan, Step
from cluster.graph.tracing import special
from cluster.graph.tracing.checks import Checks
from cluster.graph.tracing.loading import Loaded, obstacle
from cluster.graph.tracing.tracer import Tracer
from cluster.graph.tracing.values import (
    ResourceKey,
    UntraceableError,
    is_array,
    is_traced,
    known,
    required,
)

AXIS = "replica"
_COLLECTIVES = ("AllToAll", "CollectivePermute", "CrossReplicaSum")
# Not the tracer's own count, which ends a loop, and would leave the other replicas waiting in it.
_FAILED = ResourceKey("the replica's first failed check", np.zeros((), np.int32))


class Replicated(NamedTuple):
    """The outputs of all replicas, each stacked along a leading dimension."""

    results: list[Any]
    updates: dict[int, Any]  # the variables that changed, by their place among the arguments
    failure: Any  # from 1 among the messages; 0 if every check has passed


class Cluster(NamedTuple):
    """A TPU cluster's function, with its number of replicas and their devices."""

    loaded: Loaded
    plan: Plan
    replicas: int
    devices: Sequence[Any]  # one for each replica; or none, to have them share whichever is used
    variables: Mapping[int, int]  # each argument that is one, and the first place that has it


def replicate(
    cluster: Cluster,
    own: list[Any],
    shared: list[Any],
    key: Any,
    iterations: int,
    messages: list[str],
) -> Replicated:
    """`own` are stacked by replica. The checks' `messages` are added to that list."""

    def one(own: list[Any], traced: list[Any], key: Any) -> Replicated:
        rest, index = iter(traced), jax.lax.axis_index(AXIS)
        arguments = [*own, *(next(rest) if is_traced(each) else each for each in shared)]
        key = None if key is None else jax.random.fold_in(key, index)
        return _ReplicaTracer(cluster, iterations, key, messages).replica(arguments)

    traced = list(filter(is_traced, shared))
    if not cluster.devices:
        mapped = jax.vmap(one, (0, None, None), axis_name=AXIS, axis_size=cluster.replicas)
        return mapped(own, traced, key)

    def on_device(own: list[Any], traced: list[Any], key: Any) -> Any:
        return jax.tree.map(lambda x: x[None], one([each[0] for each in own], traced, key))

    split, whole = PartitionSpec(AXIS), PartitionSpec()  # type: ignore[no-untyped-call]
    mesh = Mesh(np.array(cluster.devices), (AXIS,))
    specs: dict[str, Any] = {"in_specs": (split, whole, whole), "out_specs": split}
    done: Replicated = jax.shard_map(on_device, mesh=mesh, check_vma=False, **specs)(
        own, traced, key
    )
    return done


class _ReplicaTracer(Tracer):
    """A variable is part of the state here, so loops and branches carry its value."""

    def __init__(self, cluster: Cluster, iterations: int, key: Any, messages: list[str]) -> None:
        super().__init__(cluster.loaded, iterations, Checks(False), key)
        self._cluster, self._messages = cluster, messages
        self.state[_FAILED] = _FAILED.blank

    def replica(self, arguments: list[Any]) -> Replicated:
        places = self._cluster.variables
        keys = {at: ResourceKey(("variable", at), None) for at in places.values()}
        before = {at: arguments[at] for at in keys}
        self.state |= {keys[at]: value for at, value in before.items()}
        given = [keys[places[at]] if at in places else each for at, each in enumerate(arguments)]
        results = self.run(self._cluster.plan, given)
        after = {at: self.state[key] for at, key in keys.items()}
        updates = {at: _array(new) for at, new in after.items() if new is not before[at]}
        return Replicated(list(map(_array, results)), updates, _array(self.state[_FAILED]))

    def check(self, condition: Any, message: str) -> None:
        self._messages += [message] * (message not in self._messages)
        earlier, number = self.state.get(_FAILED, _FAILED.blank), self._messages.index(message) + 1
        self.state[_FAILED] = jnp.where(condition | (earlier != 0), earlier, np.int32(number))

    def obstacle(self, step: Step) -> str | None:
        op = step.node.op
        if "_xla_outside_compilation" in step.node.proto.attr:
            return "it is marked to run on the host"
        if op in (*_COLLECTIVES, "XlaReplicaId") or (step.kind == "op" and _updates_variable(op)):
            return None
        return obstacle(step)

    def _op(self, current: special.TracedNode, inputs: list[Any]) -> list[Any]:
        call = current.call
        if call.name == "XlaReplicaId":
            return [jax.lax.axis_index(AXIS).astype(np.int32)]
        if call.name in _COLLECTIVES:
            value, table = jnp.asarray(required(inputs[0])), known(required(inputs[1]), "groups")
            count = self._cluster.replicas
            collective = collective_of(call.name, call.attrs, value.shape, table, count)
            return [self._meet(collective, value)]
        keys = [
            each for each in inputs if type(each) is ResourceKey and type(each.identity) is tuple
        ]
        if keys and call.name not in ("Identity", "IdentityN"):
            return self._on_variables(current, inputs, keys)
        return super()._op(current, inputs)

    def _on_variables(
        self, current: special.TracedNode, inputs: list[Any], keys: list[ResourceKey]
    ) -> list[Any]:
        """The op's own kernel runs, on variables that hold the traced values."""
        if any(key not in self.state for key in keys):
            raise UntraceableError("its variable is not known here")
        handles, held = {key: Handle("", str(key.identity)) for key in keys}, ResourceManager()
        for key, handle in handles.items():
            held.create("", handle.name, Variable((v := required(self.state[key])).dtype, v))
        inputs = [handles[each] if type(each) is ResourceKey else required(each) for each in inputs]
        outer, self.variables = self.variables, held
        try:
            if not is_write(current.call.name):
                return super()._op(current, inputs)
            with jax.numpy_dtype_promotion("standard"):
                current.call.run(jnp, inputs, held)
        finally:
            self.variables = outer
        self.state |= {key: held.lookup("", each.name).value for key, each in handles.items()}
        return []

    def _meet(self, collective: Collective, value: Any) -> Any:
        if self._cluster.devices:
            return _NATIVE[type(collective)](collective, value)
        # `vmap` has no groups.
        values = dict(enumerate(jax.lax.all_gather(value, AXIS)))
        results = [collective.result(jnp, values, replica) for replica in values]
        return jnp.stack(results)[jax.lax.axis_index(AXIS)]


def _updates_variable(op: str) -> bool:
    return is_write(op) and op.startswith(("Assign", "ResourceApply"))


def _array(value: Any) -> Any:
    if not is_array(required(value)) or value.dtype == object:
        raise UnimplementedError("it gives a value that is no array of numbers")
    return jnp.asarray(value)


def _sum(collective: Sum, value: Any) -> Any:
    psum: Any = partial(jax.lax.psum, axis_index_groups=collective.groups)
    return psum(widened(value), AXIS).astype(value.dtype)


def _all_to_all(each: AllToAll, value: Any) -> Any:
    exchange: Any = partial(jax.lax.all_to_all, axis_index_groups=each.groups, tiled=True)
    return exchange(value, AXIS, each.split, each.concat)


def _permute(collective: Permute, value: Any) -> Any:
    return jax.lax.ppermute(value, AXIS, collective.pairs)  # type: ignore[no-untyped-call]


_NATIVE: dict[type, Callable[..., Any]] = {Sum: _sum, AllToAll: _all_to_all, Permute: _permute}
