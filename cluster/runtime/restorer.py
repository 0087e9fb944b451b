"""Restores: which tensors are wanted in which layouts, and what becomes of them."""

import hashlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cluster.checkpoint import Reader
from cluster.core import dtypes, nests, wording
from cluster.core.collector import no_full_collections
from cluster.core.dtypes import DType, Shape
from cluster.core.errors import InvalidArgumentError, NotFoundError
from cluster.eager import Tensor
from cluster.layout import Layout, choose
from cluster.runtime.channel import Channel
from cluster.runtime.disks import Disks
from cluster.runtime.loading import ChooseLayouts, Loader
from cluster.runtime.snapshot import Naming, leaf_name, named_leaves
from cluster.spmd import MeshDevice, Shards, Variable

if TYPE_CHECKING:
    from cluster.backends.jax_state import JaxState, Target

log = logging.getLogger("podslice")
_SCALARS = (bool, int, float, complex, str, bytes)


class MismatchError(NotFoundError):
    """The checkpoint is sound, but lacks a name that the program asks for."""


class _Want(NamedTuple):
    shape: Shape
    dtype: DType
    layout: Layout


class Restorer:
    """With `exact`, the checkpoint must hold the names asked for and no others."""

    def __init__(
        self,
        device: MeshDevice,
        channel: Channel,
        disks: Disks,
        path: str,
        jax: "JaxState | None",
        exact: bool,
    ) -> None:
        self._device, self._channel, self._disks = device, channel, disks
        self._path, self._exact = path, exact
        self._jax = jax
        self._targets: dict[str, Target] = {}  # the leaves that become JAX arrays

    @no_full_collections()
    def into_variables(self, rules: choose.ShardingRules = None) -> list[str]:
        """Every tensor becomes a named variable. Returns their names."""
        # The order of patterns may come from a set, and so differ where it does not matter.
        told = sorted(map(repr, rules.items())) if isinstance(rules, Mapping) else rules is None
        tensors = self._load(told, lambda reader: self._variable_layouts(reader, rules))
        held = {}
        for name in list(tensors):
            with Naming("restore", name):
                held[name] = self._device.hold(tensors.pop(name))
        for name, value in held.items():
            self._device.define(name, value)
        return list(held)

    @no_full_collections()
    def like(self, like: Any) -> Any:
        leaves = named_leaves(like, self._jax)
        wants = {name: self._want(name, leaf) for name, leaf in leaves.items()}
        kinds: dict[_Want, list[str]] = {}
        for name in sorted(wants):
            kinds.setdefault(wants[name], []).append(name)
        tensors = self._load(kinds, lambda reader: self._leaf_layouts(reader, wants))
        values = {}
        for name in sorted(leaves):  # in one order, since JAX may move a leaf between hosts
            with Naming("restore", name):
                values[name] = self._as(name, leaves[name], tensors.pop(name))
        for name, leaf in leaves.items():  # last, so that a refusal changes no variable
            if isinstance(leaf, Variable):
                leaf.assign(values[name])
                values[name] = leaf
        opener = self._jax.open_node if self._jax else None
        return nests.map_with_paths(lambda at, _: values[leaf_name(at)], like, opener)

    def _load(self, request: object, choose_layouts: ChooseLayouts) -> dict[str, Shards]:
        digest = hashlib.blake2b(repr(request).encode(), digest_size=6).hexdigest()
        signature = f"restore({self._path!r}, names, types and shardings {digest})"
        loader = Loader(self._device, self._channel, self._disks)
        return loader.load(signature, self._path, choose_layouts)

    def _as(self, name: str, leaf: Any, shards: Shards) -> Any:
        """The restored value, of the kind that `leaf` is."""
        if self._jax and name in self._targets:
            return self._jax.restored(self._targets[name], shards)
        if _sharding(leaf) is not None:
            return self._device.hold(shards)
        [array] = shards.blocks.values()
        if isinstance(leaf, Tensor):
            return leaf.context.adopt(array, leaf.device)
        if type(leaf) in _SCALARS:
            return array.item().decode() if type(leaf) is str else array.item()
        return array[()] if isinstance(leaf, np.generic) else array

    def _variable_layouts(self, reader: Reader, rules: choose.ShardingRules) -> dict[str, Layout]:
        """Host 0's variables count, since a run that failed may have left the hosts unlike."""
        mesh, variables = self._device.mesh, self._device.variables
        infos = {name: reader.info(name) for name in reader.keys()}  # noqa: SIM118
        shapes = {name: i.shape for name, i in infos.items() if isinstance(i.dtype, np.dtype)}
        if self._exact and variables:
            self._check_names(reader, variables)
        self._warn("holds no array for %s, so that is left out", infos.keys() - shapes.keys())
        self._warn(
            "lacks %s, so those variables keep their values", variables.keys() - shapes.keys()
        )
        self._warn("has no tensor that the pattern %s matches", choose.unmatched(rules, shapes))
        layouts = choose.by_rules(mesh, rules, shapes, even=self._jax is not None)
        for name, shape in shapes.items():
            if name in variables:
                self._check_type(reader, name, variables[name])
                layouts.setdefault(name, variables[name].layout)
            elif name not in layouts:
                layouts[name] = Layout.for_shape(mesh, (), shape)
        return layouts

    def _leaf_layouts(self, reader: Reader, wants: Mapping[str, _Want]) -> dict[str, Layout]:
        self._check_names(reader, wants)
        for name, want in wants.items():
            self._check_type(reader, name, want)
        return {name: want.layout for name, want in wants.items()}

    def _want(self, name: str, leaf: Any) -> _Want:
        if self._jax and self._jax.owns(leaf):
            with Naming("restore", name):
                target = self._targets[name] = self._jax.target(leaf)
                return _Want(target.shape, dtypes.as_dtype(target.dtype), target.layout)
        typed = dtypes.as_array(leaf) if type(leaf) in _SCALARS else leaf
        if not (hasattr(typed, "shape") and hasattr(typed, "dtype")):
            raise InvalidArgumentError(
                f"the leaf {name!r} of `like` is a {type(leaf).__name__}: use a tensor, an "
                "array, a scalar, or an object with shape, dtype and sharding"
            )
        shape = tuple(map(int, typed.shape))
        with Naming("restore", name):
            layout = Layout.for_shape(self._device.mesh, _sharding(leaf) or (), shape)
            return _Want(shape, dtypes.as_dtype(typed.dtype), layout)

    def _check_names(self, reader: Reader, wanted: Mapping[str, Any]) -> None:
        stored = set(reader.keys())
        if missing := sorted(wanted.keys() - stored):
            others = sorted(stored - wanted.keys())
            raise MismatchError(
                f"{reader.path} lacks {wording.some(missing)}"
                + (f", but holds {wording.some(others)}" if others else "")
                + ": restore under the names that were saved"
            )
        if self._exact and (extra := sorted(stored - wanted.keys())):
            raise InvalidArgumentError(
                f"{reader.path} also holds {wording.some(extra)}, which the program has not "
                "declared: declare it before restoring, or use another checkpoint directory"
            )

    def _check_type(self, reader: Reader, name: str, wanted: _Want | Variable) -> None:
        info, dtype = reader.info(name), wanted.dtype
        if (info.shape, info.dtype) != (wanted.shape, dtype):
            raise InvalidArgumentError(
                f"{name!r} is {dtypes.name_of(info.dtype)}{list(info.shape)} in {reader.path}, but "
                f"{dtypes.name_of(dtype)}{list(wanted.shape)} here: declare it as it was saved, "
                "or restore another checkpoint"
            )

    def _warn(self, text: str, names: Any) -> None:
        if names:
            log.warning(f"%s {text}", self._path, wording.some(sorted(names)))


def _sharding(leaf: Any) -> Any:
    """None for a leaf that is not on the mesh."""
    layout = getattr(leaf, "layout", None)
    return layout.sharding if isinstance(layout, Layout) else getattr(leaf, "sharding", None)
