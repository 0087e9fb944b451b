"""`jax.Array`s and pytrees, in any sharding. Each array's own device map says who holds what."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.extend.core.primitives import convert_element_type_p
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from cluster.checkpoint.leaves import plain_values
from cluster.checkpoint.leaves.handler import Holding, LeafHandler, LeafShards, Target, whole
from cluster.checkpoint.leaves.staging import Staging
from cluster.core import dtypes, nests
from cluster.core.boxes import Box
from cluster.core.dtypes import STRING, Array, Shape
from cluster.core.errors import InvalidArgumentError

_SHARDINGS_REMEMBERED = 4096
_RESTORES_KEYS = (0, 10, 2)  # the first version whose wrap_key_data takes a dtype


class JaxLeaves(LeafHandler):
    """`mesh` is a job's. Outside `jax.set_mesh`, a leaf of `like` without devices goes there."""

    def __init__(self, rank: int, size: int, mesh: Mesh | None = None) -> None:
        self._size, self._mesh = size, mesh

    def owns(self, kind: type) -> bool:
        return issubclass(kind, jax.Array | jax.ShapeDtypeStruct | jax.core.Tracer)

    def open_node(self, node: Any) -> nests.Opened | None:
        return open_pytree(node)

    def wait_for(self, leaf: Any) -> None:
        is_array = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if is_array and not leaf.is_deleted():
            leaf.block_until_ready()

    def take(self, leaf: Any, staging: Staging) -> LeafShards:
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise InvalidArgumentError("it has no values: save arrays, outside jax.jit")
        if leaf.is_deleted():
            raise InvalidArgumentError(
                "it was donated to a step, or deleted: save the state that the step returned"
            )
        if is_key(leaf) and jax.__version_info__ < _RESTORES_KEYS:
            raise InvalidArgumentError(
                f"JAX {jax.__version__} could not restore a PRNG key: upgrade to 0.10.2 or later, "
                "or save jax.random.key_data(key)"
            )
        array = jax.random.key_data(leaf) if is_key(leaf) else leaf
        dtype = dtypes.as_array_dtype(array.dtype)
        holding, holders = _held(array.sharding, array.shape)
        self._check_group(array.sharding)
        on_device = {shard.device: shard.data for shard in array.addressable_shards}
        is_on_cpu = all(each.platform == "cpu" for each in holders)
        with jax.transfer_guard_device_to_host("allow"):  # a save is an explicit transfer
            shards = [on_device[device] for device in holders]
            arrays = (_copied if is_on_cpu else _fetched)(shards, staging)
        # Every process has an array of its own, or else accelerators may round differently.
        is_exact = dtype.kind in "biu" or is_on_cpu
        is_compared = self._is_private(array.sharding) or (array.is_fully_replicated and is_exact)
        return LeafShards(
            dtype, holding, arrays, is_compared, spans_processes=not array.is_fully_addressable
        )

    def target(self, leaf: Any, shape: Shape, dtype: np.dtype[Any]) -> Target:
        if _is_weak_scalar(leaf) and not shape and dtype not in (STRING, leaf.dtype):
            return Target(dtype, whole(()))  # what JAX makes of a Python number names no width
        stored = leaf
        if is_key(leaf):
            keys = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)  # type: ignore[no-untyped-call]
            stored = jax.eval_shape(jax.random.key_data, keys)
        shape, dtype = tuple(stored.shape), dtypes.as_array_dtype(stored.dtype)
        if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
            raise InvalidArgumentError(
                f"JAX would narrow {dtype} to {narrow}: restore it into a NumPy array, or set "
                "JAX_ENABLE_X64=1, in a launch file under `env`"
            )
        if (sharding := self._sharding_of(leaf)) is None:
            return Target(dtype, whole(shape))
        _check_even(sharding, shape)
        self._check_group(sharding)
        return Target(dtype, _held(sharding, shape)[0])

    def build(self, leaf: Any, target: Target, arrays: Sequence[Array]) -> Any:
        dtype, holding = target.dtype, target.holding
        if _is_weak_scalar(leaf) and dtype != leaf.dtype:
            if (cast := plain_values.cast_exactly(arrays[0], dtype := leaf.dtype)) is None:
                return plain_values.from_array(arrays[0], 0)
            arrays = [cast]
        sharding = self._sharding_of(leaf)
        # A restore is an explicit transfer, and the leaf's mesh need not be the context's.
        with jax.transfer_guard_host_to_device("allow"), jax.set_mesh(None):
            if sharding is None:
                array = jax.device_put(arrays[0])
            else:
                array = _placed(leaf, sharding, dtype, holding, arrays)
            if is_key(leaf):
                return jax.random.wrap_key_data(array, dtype=leaf.dtype)
            # Else it would widen the bfloat16 arrays that it meets.
            return _weakened(array) if leaf.weak_type else array

    def _is_private(self, sharding: Sharding) -> bool:
        return self._size > 1 and sharding.is_fully_addressable

    def _check_group(self, sharding: Sharding) -> None:
        if self._size == 1 and not sharding.is_fully_addressable:
            raise InvalidArgumentError(
                'it lies on several processes, but this one saves alone: pass group="jax"'
            )

    def _sharding_of(self, leaf: Any) -> Sharding | None:
        """None for an array that is committed to no device."""
        if isinstance(leaf, jax.Array):
            return leaf.sharding if leaf.committed else None
        sharding: Sharding | None = leaf.sharding
        mesh = self._mesh if (context := jax.sharding.get_mesh()).empty else context
        if sharding is None:
            if mesh is None and self._size == 1:
                return None
            mesh = mesh or Mesh(np.array(jax.devices()), ("devices",))
            return NamedSharding(mesh, PartitionSpec())  # type: ignore[no-untyped-call]
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
            if mesh is None or _axes(mesh) != _axes(sharding.mesh):
                raise InvalidArgumentError(
                    f"its sharding is on {sharding.mesh}, which has no devices, and the mesh here "
                    f"is {mesh}: restore under jax.set_mesh, with the mesh that `like` was made for"
                )
            return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
        return sharding


def open_pytree(node: Any) -> nests.Opened | None:
    """One level of a pytree."""
    is_root = iter([True])
    keyed, form = jax.tree.flatten_with_path(node, lambda _: not next(is_root, False))
    if keyed and not keyed[0][0]:
        return None
    items = [(jax.tree_util.keystr(path, simple=True), item) for path, item in keyed]
    return items, partial(jax.tree.unflatten, form)


def is_key(leaf: Any) -> bool:
    return bool(jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _is_weak_scalar(leaf: Any) -> bool:
    return not is_key(leaf) and leaf.weak_type and not leaf.shape


def _axes(mesh: Mesh | AbstractMesh) -> tuple[Any, ...]:
    return mesh.shape_tuple, mesh.axis_types


def _placed(
    leaf: Any, sharding: Sharding, dtype: np.dtype[Any], holding: Holding, arrays: Sequence[Array]
) -> Any:
    """On its devices, and laid out in their memory as `leaf` is."""
    shape, by_box = holding.shape, dict(zip(holding.boxes, arrays, strict=True))
    if not arrays:  # it lies on other processes
        return jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=dtype)

    def place(where: Sharding | Format) -> Any:
        return jax.make_array_from_callback(shape, where, lambda at: by_box[_box(at, shape)], dtype)

    array = place(sharding)  # naming a layout compiles a program, and most are the default
    layout = leaf.format.layout if len(shape) > 1 and not is_key(leaf) else None
    if layout is None or layout == array.format.layout:
        return array
    del array
    with jax.transfer_guard("allow"):
        return place(Format(layout, sharding))


def _weakened(array: jax.Array) -> Any:
    weak = convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
    if weak.sharding.memory_kind == array.sharding.memory_kind:
        return weak
    with jax.transfer_guard("allow"):
        return jax.device_put(weak, array.sharding)


@lru_cache(maxsize=_SHARDINGS_REMEMBERED)
def _held(sharding: Sharding, shape: Shape) -> tuple[Holding, list[Any]]:
    """This process's boxes, and for each a device that holds it."""
    indices: Mapping[Any, Any] = sharding.addressable_devices_indices_map(shape)
    holders = {}
    for device in sorted(indices, key=lambda each: each.id, reverse=True):
        holders[_box(indices[device], shape)] = device
    boxes, devices = tuple(reversed(holders)), list(reversed(holders.values()))
    local = jax.local_devices(backend=devices[0].client) if devices else []
    ordinals = tuple(map(sorted(local, key=lambda each: each.id).index, devices))
    label = "()" if sharding.is_fully_replicated else f"in blocks of {sharding.shard_shape(shape)}"
    return Holding(shape, boxes, ordinals, label), devices


def _box(index: Any, shape: Shape) -> Box:
    return tuple(at.indices(size)[:2] for at, size in zip(index, shape, strict=True))


def _copied(shards: list[Any], staging: Staging) -> Callable[[], Sequence[Array]]:
    """The CPU's shards, where no later step can donate them. NumPy's view shares their buffer."""
    copies = [staging.copy(np.asarray(each)) for each in shards]
    return lambda: copies


def _fetched(shards: list[Any], staging: Staging) -> Callable[[], Sequence[Array]]:
    """An accelerator's shards, which are in the host's memory once `staging` has finished."""
    arrays: list[Array] = []

    def wait() -> None:
        with jax.transfer_guard_device_to_host("allow"):
            arrays.extend(map(np.asarray, shards))

    for each in shards:
        each.copy_to_host_async()
    staging.before_release(wait)
    return lambda: arrays


def _check_even(sharding: Sharding, shape: Shape) -> None:
    if not isinstance(sharding, NamedSharding):
        return
    for dim, (size, entry) in enumerate(zip(shape, sharding.spec, strict=False)):
        axes = (entry,) if isinstance(entry, str) else entry or ()
        if size % (parts := math.prod(sharding.mesh.shape[axis] for axis in axes)):
            raise InvalidArgumentError(
                f"JAX splits evenly, but dimension {dim} has size {size} and the axis {entry!r} "
                f"has {parts} devices: split another dimension, or none"
            )
