"""Pytrees of jax.Array on their way to and from a checkpoint, and back to the driver."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import convert_element_type_p
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from cluster.backends.jax_layouts import layout_of
from cluster.comm.jax_lockstep import Lockstep
from cluster.core import boxes, nests
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.layout import Block, Layout, Mesh, choose
from cluster.spmd import Shards

_SHARDINGS_REMEMBERED = 1024


@dataclass(frozen=True, slots=True)
class Target:
    """A leaf of `like`, as it is stored and read. A PRNG key is stored as its integers."""

    leaf: Any
    shape: Shape
    dtype: np.dtype[Any]
    sharding: Sharding | None  # None for an array that is committed to no device
    layout: Layout


class JaxState:
    """Its errors do not name the leaf, which only the caller knows."""

    def __init__(self, mesh: Mesh, jax_mesh: jax.sharding.Mesh) -> None:
        self._mesh, self.jax_mesh = mesh, jax_mesh
        self._positions = {device: i for i, device in enumerate(jax_mesh.devices.flat)}
        self._hosts = {device.process_index for device in self._positions}
        find = partial(layout_of, mesh=mesh, jax_mesh=jax_mesh)
        self._layout_of = lru_cache(_SHARDINGS_REMEMBERED)(find)
        self._lockstep = Lockstep(jax_mesh) if len(self._hosts) > 1 else None

    def launch_lockstep_check(self) -> Callable[[], None] | None:
        """See `Lockstep.launch`. None where there is one host."""
        return self._lockstep.launch() if self._lockstep else None

    def must_be_equal(self, shards: Shards) -> bool:
        """Whether hosts in step hold the same bits. Accelerators may round differently."""
        if self._lockstep is None or not shards.is_whole:
            return False
        return shards.dtype.kind in "biu" or self.jax_mesh.devices.flat[0].platform == "cpu"

    @staticmethod
    def open_node(node: Any) -> nests.Opened | None:
        """One level of a pytree."""
        is_root = iter([True])
        keyed, form = jax.tree.flatten_with_path(node, lambda _: not next(is_root, False))
        if keyed and not keyed[0][0]:
            return None
        items = [(jax.tree_util.keystr(path, simple=True), item) for path, item in keyed]
        return items, partial(jax.tree.unflatten, form)

    @staticmethod
    def owns(leaf: Any) -> bool:
        return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)

    def set_aside(self, leaf: Any) -> "Shards | Array":
        """A copy that outlives donation: this host's blocks, or an array that only it has.

        It may still be on its way. `settle` waits for as much of that as the program must.
        """
        if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
            raise InvalidArgumentError("it has no values: save arrays, outside jax.jit")
        if leaf.is_deleted():
            raise InvalidArgumentError(
                "it was donated to a step, or deleted: save the state that the step returned"
            )
        array = jax.random.key_data(leaf) if _is_key(leaf) else leaf
        if len(self._hosts) > 1 and array.is_fully_addressable:
            return _on_host(array)
        self._check_reach(array.sharding)
        if array.is_fully_replicated or not array.size:
            layout = self._whole(array.shape)
            held = {(0,) * array.ndim: array.addressable_data(0)}
        else:
            if (found := self._layout_of(array.sharding, array.shape)) is None:
                found = self._staging(array.shape)
                array = jax.device_put(array, self._sharding_of(found))
            layout, at = found, self._positions
            held = {layout.block_of(at[s.device]): s.data for s in array.addressable_shards}
        return Shards(layout, array.shape, array.dtype, _Copies(held))

    @staticmethod
    def settle(shards: Shards) -> None:
        if isinstance(shards.blocks, _Copies):
            shards.blocks.leave_accelerator()

    def target(self, leaf: Any) -> Target:
        stored = leaf
        if _is_key(leaf):
            keys = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)  # type: ignore[no-untyped-call]
            stored = jax.eval_shape(jax.random.key_data, keys)
        shape, dtype = tuple(stored.shape), np.dtype(stored.dtype)
        if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
            raise InvalidArgumentError(
                f"JAX would narrow {dtype} to {narrow}: restore it into a NumPy array, or add "
                "`env: {JAX_ENABLE_X64: '1'}` to the launch file"
            )
        sharding = self._sharding_wanted(leaf)
        if sharding is None:
            return Target(leaf, shape, dtype, None, self._whole(shape))
        _check_even(sharding, shape)
        if not sharding.is_fully_addressable:
            self._check_reach(sharding)
        layout = self._layout_of(sharding, shape)
        if layout is None:
            needs_all = sharding.is_fully_addressable or sharding.is_fully_replicated
            layout = self._whole(shape) if needs_all else self._staging(shape)
        return Target(leaf, shape, dtype, sharding, layout)

    def restored(self, target: Target, shards: Shards) -> Any:
        sharding, leaf = target.sharding, target.leaf
        if sharding is None:
            array = jax.device_put(*shards.blocks.values())
        elif shards.is_whole or self._layout_of(sharding, target.shape) is not None:
            array = _assemble(shards, sharding)
        else:
            array = jax.device_put(_assemble(shards, self._sharding_of(shards.layout)), sharding)
        if _is_key(leaf):
            return jax.random.wrap_key_data(array, dtype=leaf.dtype)
        if leaf.weak_type:  # or it would widen the bfloat16 arrays that it meets
            return convert_element_type_p.bind(
                array, new_dtype=array.dtype, weak_type=True, sharding=None
            )
        return array

    def for_driver(self, result: Any) -> Any:
        """`result` with NumPy arrays for JAX's, which would make the driver claim devices."""
        try:
            leaves = nests.leaves_with_paths(result, self.open_node)
        except InvalidArgumentError:  # it contains itself, which pickle allows
            return result
        if not any(isinstance(leaf, jax.Array) for _, leaf in leaves):
            return result
        return nests.map_with_paths(_returned, result, self._open_result)

    def _open_result(self, node: Any) -> nests.Opened | None:
        """A mapping that JAX does not know becomes a dict, which always pickles."""
        opened = self.open_node(node)
        if opened is None and isinstance(node, Mapping):
            return nests.open_node(dict(node), None, ())
        return opened

    def _sharding_wanted(self, leaf: Any) -> Sharding | None:
        if isinstance(leaf, jax.Array) and not leaf.committed:
            return None
        sharding: Sharding | None = leaf.sharding
        if sharding is None:
            return self._sharding_of(self._whole(()))
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
            return NamedSharding(self.jax_mesh, sharding.spec)
        return sharding

    def _check_reach(self, sharding: Sharding) -> None:
        used: set[Any] = sharding.device_set
        if len(self._hosts) == 1 or used == self._positions.keys():
            return
        if not sharding.is_fully_replicated or {d.process_index for d in used} != self._hosts:
            raise InvalidArgumentError(
                f"it lies on {len(used)} of the job's {len(self._positions)} devices: "
                "give it a sharding over all of them, such as one on worker.jax_mesh"
            )

    def _whole(self, shape: Shape) -> Layout:
        return Layout.for_shape(self._mesh, (), shape)

    def _staging(self, shape: Shape) -> Layout:
        """Where an array rests between a checkpoint and a sharding that has no layout."""
        return choose.by_rules(self._mesh, "auto", {"": shape}, even=True)[""]

    def _sharding_of(self, layout: Layout) -> NamedSharding:
        spec = PartitionSpec(*layout.sharding)  # type: ignore[no-untyped-call]
        return NamedSharding(self.jax_mesh, spec)


class _Copies(Mapping[Block, Array]):
    """Blocks that no later step can donate.

    On the CPU a NumPy view would share the step's buffer. So the device makes a copy, in its own
    time. An accelerator has no room for that, so there the blocks move to the host at once.
    """

    def __init__(self, held: Mapping[Block, Any]) -> None:
        self._blocks = dict(held)
        self._on_cpu = all(data.device.platform == "cpu" for data in held.values())
        for block, data in held.items():
            if self._on_cpu:
                self._blocks[block] = jax.device_put(data, may_alias=False)
            else:
                data.copy_to_host_async()

    def leave_accelerator(self) -> None:
        if not self._on_cpu:
            self._blocks = {block: _on_host(data) for block, data in self._blocks.items()}

    def __getitem__(self, block: Block) -> Array:
        return _on_host(self._blocks[block])

    def __iter__(self) -> Iterator[Block]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)


def _on_host(data: Any) -> Array:
    with jax.transfer_guard_device_to_host("allow"):  # a save is an explicit transfer
        return np.asarray(data)


def _is_key(leaf: Any) -> bool:
    return bool(jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key))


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


def _assemble(shards: Shards, sharding: Sharding) -> Any:
    """Each local device's part must lie within one of the blocks."""
    steps = shards.layout.local_shape(shards.shape)

    def part(index: Any) -> Array:
        box = tuple(at.indices(size)[:2] for at, size in zip(index, shards.shape, strict=True))
        block = tuple(start // max(step, 1) for (start, _), step in zip(box, steps, strict=True))
        return shards.blocks[block][boxes.index(box, shards.box(block))]

    return jax.make_array_from_callback(shards.shape, sharding, part, shards.dtype)


def _returned(path: nests.Path, leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        where = f" at {'/'.join(map(str, path))!r}" if path else ""
        raise InvalidArgumentError(
            f"the function returned an array{where}, {leaf.dtype}{list(leaf.shape)}, that is split "
            "over several hosts: save it, or return "
            "jax.experimental.multihost_utils.process_allgather(array, tiled=True)"
        )
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
