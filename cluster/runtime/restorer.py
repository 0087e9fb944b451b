"""Restores: each host reads its own blocks, and nothing changes until all have read theirs."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from cluster import checkpoint
from cluster.checkpoint import Reader
from cluster.core import boxes, dtypes, nests, wording
from cluster.core.errors import InvalidArgumentError, NotFoundError
from cluster.eager import Tensor
from cluster.layout import Layout, choose
from cluster.runtime.channel import Channel
from cluster.runtime.snapshot import leaf_name, named_leaves
from cluster.spmd import MeshDevice, Shards, Variable

log = logging.getLogger("podslice")
_SCALARS = (bool, int, float, complex, str, bytes)


class Restorer:
    """With `exact`, the checkpoint must hold the names asked for and no others."""

    def __init__(self, device: MeshDevice, channel: Channel, path: str, exact: bool) -> None:
        self._device, self._channel, self._path, self._exact = device, channel, path, exact

    def into_variables(self, rules: choose.ShardingRules = None) -> list[str]:
        """Every tensor becomes a named variable. Returns their names."""
        tensors = self._read(lambda reader: self._variable_layouts(reader, rules))
        for name, tensor in tensors.items():
            self._device.define(name, tensor)
        return list(tensors)

    def like(self, like: Any) -> Any:
        leaves = named_leaves(like)
        tensors = self._read(lambda reader: self._leaf_layouts(reader, leaves))
        return nests.map_with_paths(lambda at, leaf: _as(leaf, tensors[leaf_name(at)]), like)

    def _read(self, choose_layouts: Any) -> dict[str, Tensor]:
        signature = f"restore({self._path!r})"

        def resolve() -> str:
            with checkpoint.open(self._path) as reader:
                return reader.path

        def read() -> dict[str, Shards]:
            with checkpoint.open(path) as reader:
                layouts: dict[str, Layout] = choose_layouts(reader)
                tensors = {name: self._empty(reader, name, at) for name, at in layouts.items()}
                reader.read_into(
                    (name, shards.box(block), array)
                    for name, shards in tensors.items()
                    for block, array in shards.blocks.items()
                )
            return tensors

        # A directory's latest checkpoint may change meanwhile, so one host decides for all.
        path = self._channel.on_first_host(signature, resolve)
        tensors = self._channel.on_every_host(signature, read)
        return {name: self._device.hold(shards) for name, shards in tensors.items()}

    def _empty(self, reader: Reader, name: str, layout: Layout) -> Shards:
        info = reader.info(name)
        assert isinstance(info.dtype, np.dtype)
        held = self._device.local_boxes(layout, info.shape)
        blocks = {block: np.empty(boxes.shape_of(box), info.dtype) for block, box in held.items()}
        return Shards(layout, info.shape, info.dtype, blocks)

    def _variable_layouts(self, reader: Reader, rules: choose.ShardingRules) -> dict[str, Layout]:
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
        layouts = choose.by_rules(mesh, rules, shapes)
        for name, shape in shapes.items():
            if name in variables:
                self._check_type(reader, name, variables[name])
                layouts.setdefault(name, variables[name].layout)
            elif name not in layouts:
                layouts[name] = Layout.for_shape(mesh, (), shape)
        return layouts

    def _leaf_layouts(self, reader: Reader, leaves: Mapping[str, Any]) -> dict[str, Layout]:
        self._check_names(reader, leaves)
        layouts = {}
        for name, leaf in leaves.items():
            typed = dtypes.as_array(leaf) if type(leaf) in _SCALARS else leaf
            if not (hasattr(typed, "shape") and hasattr(typed, "dtype")):
                raise InvalidArgumentError(
                    f"the leaf {name!r} of `like` is a {type(leaf).__name__}: use a tensor, an "
                    "array, a scalar, or an object with shape, dtype and sharding"
                )
            self._check_type(reader, name, typed)
            layouts[name] = Layout.for_shape(
                self._device.mesh, _sharding(leaf) or (), tuple(typed.shape)
            )
        return layouts

    def _check_names(self, reader: Reader, wanted: Mapping[str, Any]) -> None:
        stored = set(reader.keys())
        if missing := sorted(wanted.keys() - stored):
            others = sorted(stored - wanted.keys())
            raise NotFoundError(
                f"{reader.path} lacks {wording.some(missing)}"
                + (f", but holds {wording.some(others)}" if others else "")
                + ": restore under the names that were saved"
            )
        if self._exact and (extra := sorted(stored - wanted.keys())):
            raise InvalidArgumentError(
                f"{reader.path} also holds {wording.some(extra)}, which the program has not "
                "declared: declare it before restoring, or use another checkpoint directory"
            )

    def _check_type(self, reader: Reader, name: str, wanted: Any) -> None:
        info, dtype = reader.info(name), dtypes.as_dtype(wanted.dtype)
        if (info.shape, info.dtype) != (tuple(wanted.shape), dtype):
            raise InvalidArgumentError(
                f"{name!r} is {dtypes.name_of(info.dtype)}{list(info.shape)} in {reader.path}, but "
                f"{dtypes.name_of(dtype)}{list(wanted.shape)} here: declare it as it was saved, "
                "or restore another checkpoint"
            )

    def _warn(self, text: str, names: Any) -> None:
        if names and self._channel.host == 0:
            log.warning(f"%s {text}", self._path, wording.some(sorted(names)))


def _sharding(leaf: Any) -> Any:
    """None for a leaf that is not on the mesh."""
    layout = getattr(leaf, "layout", None)
    return layout.sharding if isinstance(layout, Layout) else getattr(leaf, "sharding", None)


def _as(leaf: Any, tensor: Tensor) -> Any:
    """The restored value, of the kind that `leaf` is."""
    if isinstance(leaf, Variable):
        leaf.assign(tensor)
        return leaf
    if _sharding(leaf) is not None:
        return tensor
    array = tensor.numpy()
    if isinstance(leaf, Tensor):
        return leaf.context.tensor(array, device=leaf.device)
    if type(leaf) in _SCALARS:
        return array.item().decode() if type(leaf) is str else array.item()
    return array[()] if isinstance(leaf, np.generic) else array.copy()
