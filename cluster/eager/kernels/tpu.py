"""The ops of TPU graphs: the system's, the queues', and those between replicas."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, DType, Shape, name_of
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.eager.cross_replica import collective_of
from cluster.eager.kernels._indexing import read_int
from cluster.eager.resources import ResourceManager
from cluster.eager.table import Namespace, add_kernels, kernel
from cluster.eager.tpu import Queues, Replica


@kernel("ConfigureDistributedTPU", host_only=True)
def configure(
    xp: Namespace,
    *,
    embedding_config: str,
    tpu_embedding_config: str,
    resource_manager: ResourceManager,
) -> bytes:
    if embedding_config or tpu_embedding_config:
        raise InvalidArgumentError(
            "podslice has no TPU embedding engine: build the graph with no embedding_config"
        )
    return resource_manager.tpu.system.configure()


@kernel("ShutdownDistributedTPU", host_only=True)
def shut_down(xp: Namespace) -> None:
    """The system is the job's, or the process's, and ends with that."""


@kernel("TPUCompilationResult", host_only=True)
def compilation_result(xp: Namespace) -> bytes:
    """Empty, which means success: a cluster that cannot run says so when it is run."""
    return b""


@kernel("TPUOrdinalSelector", host_only=True)
def ordinal_selector(xp: Namespace) -> Array:
    return np.zeros(1, np.int32)


@kernel("XlaSharding")
def unchanged(xp: Namespace, value: Array) -> Array:
    return value


def _replica(resources: ResourceManager) -> Replica:
    if resources.tpu.replica is None:
        raise FailedPreconditionError(
            "only a replica can run this: put it inside tpu.replicate or tpu.rewrite, and run "
            "the graph in a graph.Session"
        )
    return resources.tpu.replica


@kernel("XlaReplicaId", host_only=True)
def replica_id(xp: Namespace, *, resource_manager: ResourceManager) -> Array:
    return np.array(_replica(resource_manager).index, np.int32)


def _meet(op: str, xp: Namespace, x: Array, table: Array, *, resource_manager: Any) -> Array:
    replica = _replica(resource_manager)
    return replica.meet(collective_of(op, {}, x.shape, table, replica.count), x)


add_kernels(
    {op: partial(_meet, op) for op in ("CrossReplicaSum", "CollectivePermute")}, host_only=True
)


@kernel("AllToAll", host_only=True)
def all_to_all(
    xp: Namespace,
    x: Array,
    groups: Array,
    *,
    concat_dimension: int,
    split_dimension: int,
    split_count: int,
    resource_manager: ResourceManager,
) -> Array:
    attrs = {"concat_dimension": concat_dimension, "split_dimension": split_dimension}
    attrs["split_count"], replica = split_count, _replica(resource_manager)
    return replica.meet(collective_of("AllToAll", attrs, x.shape, groups, replica.count), x)


def _queues(resources: ResourceManager, is_in_cluster: bool) -> Queues:
    if is_in_cluster:
        _replica(resources)
    if resources.tpu.queues is None or (resources.tpu.replica and not is_in_cluster):
        raise FailedPreconditionError(
            "this is the host's end of a TPU's queue: run it in the graph.Session of the "
            "replicated computation, outside that"
        )
    return resources.tpu.queues


def _checked(
    values: Sequence[Array], dtypes: Sequence[DType], shapes: Sequence[Shape | None]
) -> list[Array]:
    def fits(value: Array, dtype: DType, shape: Shape | None) -> bool:
        sizes = zip(value.shape, shape or (), strict=False)
        is_shaped = shape is None or (
            len(shape) == value.ndim and all(b in (a, -1) for a, b in sizes)
        )
        return value.dtype == dtype and is_shaped

    if not (len(values) == len(dtypes) == len(shapes) and all(map(fits, values, dtypes, shapes))):
        found = ", ".join(f"{name_of(each.dtype)}{list(each.shape)}" for each in values)
        wanted = zip(map(name_of, dtypes), shapes, strict=False)
        raise InvalidArgumentError(
            f"the queue's item is ({found}), but this op is declared for "
            f"({', '.join(f'{name}{list(shape or ())}' for name, shape in wanted)})"
        )
    return list(values)


@kernel("InfeedEnqueue", "InfeedEnqueueTuple", host_only=True)
def infeed_enqueue(
    xp: Namespace, values: Any, *, device_ordinal: int, resource_manager: ResourceManager
) -> None:
    _queues(resource_manager, False).put(device_ordinal, _listed(values))


@kernel("OutfeedEnqueue", "OutfeedEnqueueTuple", host_only=True)
def outfeed_enqueue(xp: Namespace, values: Any, *, resource_manager: ResourceManager) -> None:
    _queues(resource_manager, True).put(-1, _listed(values))


def _listed(values: Any) -> list[Array]:
    return values if isinstance(values, list) else [values]


@kernel("InfeedDequeueTuple", host_only=True)
def infeed_dequeue_tuple(
    xp: Namespace, *, dtypes: Any, shapes: Any, resource_manager: ResourceManager
) -> list[Array]:
    return _checked(_queues(resource_manager, True).take(-1), dtypes, shapes)


@kernel("InfeedDequeue", host_only=True)
def infeed_dequeue(
    xp: Namespace, *, dtype: DType, shape: Any, resource_manager: ResourceManager
) -> Array:
    return _checked(_queues(resource_manager, True).take(-1), [dtype], [shape])[0]


@kernel("OutfeedDequeueTuple", host_only=True)
def outfeed_dequeue_tuple(
    xp: Namespace, *, dtypes: Any, shapes: Any, device_ordinal: int, resource_manager: Any
) -> list[Array]:
    return _checked(_queues(resource_manager, False).take(device_ordinal), dtypes, shapes)


@kernel("OutfeedDequeue", host_only=True)
def outfeed_dequeue(
    xp: Namespace, *, dtype: DType, shape: Any, device_ordinal: int, resource_manager: Any
) -> Array:
    return _checked(_queues(resource_manager, False).take(device_ordinal), [dtype], [shape])[0]


@kernel("OutfeedDequeueTupleV2", host_only=True)
def outfeed_dequeue_tuple_v2(
    xp: Namespace, ordinal: Array, *, dtypes: Any, shapes: Any, resource_manager: Any
) -> list[Array]:
    taken = _queues(resource_manager, False).take(read_int(ordinal, "device_ordinal"))
    return _checked(taken, dtypes, shapes)


@kernel("OutfeedDequeueV2", host_only=True)
def outfeed_dequeue_v2(
    xp: Namespace, ordinal: Array, *, dtype: DType, shape: Any, resource_manager: Any
) -> Array:
    taken = _queues(resource_manager, False).take(read_int(ordinal, "device_ordinal"))
    return _checked(taken, [dtype], [shape])[0]
