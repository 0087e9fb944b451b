"""Restores: which tensors are wanted in which layouts, and what becomes of them."""

import hashlib
import logging
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from cluster.checkpoint import Reader
from cluster.checkpoint.leaves import plain_values
from cluster.checkpoint.leaves.matching import Match
from cluster.comm.channel import Channel
from cluster.core import dtypes, nests, wording
from cluster.core.collector import no_full_collections
from cluster.core.dtypes import STRING, DType, Shape
from cluster.core.errors import InvalidArgumentError, NotFoundError
from cluster.eager import Tensor
from cluster.layout import Layout, choose
from cluster.runtime.disks import Disks
from cluster.runtime.loading import ChooseLayouts, Loader
from cluster.runtime.snapshot import Naming
from cluster.spmd import MeshDevice, Shards, Variable

if TYPE_CHECKING:
    from cluster.backends.jax_state import JaxState, Target

log = logging.getLogger("podslice")
Missing: TypeAlias = Literal["error", "keep"]


class MismatchError(NotFoundError):
    """The checkpoint is sound, but lacks a name that the program asks for."""


class _Want(NamedTuple):
    shape: Shape
    dtype: DType
    layout: Layout


class Restorer:
    """One restore. With `exact`, the checkpoint may hold no name that is not asked for.

    A name that it lacks is an error, unless `missing` is "keep".
    """

    def __init__(
        self,
        device: MeshDevice,
        channel: Channel,
        disks: Disks,
        path: str,
        jax: "JaxState | None",
        exact: bool,
        missing: Missing = "error",
    ) -> None:
        if missing not in get_args(Missing):
            raise InvalidArgumentError(f'`missing` is "error" or "keep", not {missing!r}')
        self._device, self._channel, self._disks = device, channel, disks
        self._path, self._exact, self._keeps = path, exact, missing == "keep"
        self._jax = jax
        self._targets: dict[str, Target] = {}  # the leaves that become JAX arrays

    @no_full_collections()
    def into_variables(
        self, rules: choose.ShardingRules = None, required: Collection[str] | None = None
    ) -> list[str]:
        """Every tensor becomes a named variable. Returns their names.

        The `required` variables must be among them. By default all are required.
        """
        # The order of patterns may come from a set, and so differ where it does not matter.
        told = sorted(map(repr, rules.items())) if isinstance(rules, Mapping) else rules is None
        tensors = self._load(told, lambda reader: self._variable_layouts(reader, rules, required))
        held = {}
        for name in list(tensors):
            with Naming("restore", name):
                held[name] = self._device.hold(tensors.pop(name))
        for name, value in held.items():
            self._device.define(name, value)
        return list(held)

    @no_full_collections()
    def like(self, like: Any) -> Any:
        opener = self._jax.open_node if self._jax else None
        declared = nests.named_leaves(like, opener)
        wants = {name: self._want(name, leaf) for name, leaf in declared.items()}
        kinds: dict[_Want | None, list[str]] = {}
        for name in sorted(wants):
            kinds.setdefault(wants[name], []).append(name)
        match = None

        def choose_layouts(reader: Reader) -> dict[str, Layout]:
            nonlocal match
            match = Match(like, declared, set(reader.keys()), opener, not self._keeps)
            return self._leaf_layouts(reader, match.leaves, wants)

        tensors = self._load(kinds, choose_layouts)
        match = match or Match(like, declared, tensors, opener, not self._keeps)
        values, read = dict(match.leaves), sorted(tensors.keys() & match.leaves.keys())
        for name in read:  # in one order, since JAX may move a leaf between hosts
            with Naming("restore", name):
                values[name] = self._as(name, values[name], wants, tensors.pop(name))
        variables = {
            name: leaf for name in read if isinstance(leaf := match.leaves[name], Variable)
        }
        result = match.build(values | variables)
        for name, variable in variables.items():  # last, so that a refusal changes no variable
            variable.assign(values[name])
        return result

    def _load(self, request: object, choose_layouts: ChooseLayouts) -> dict[str, Shards]:
        digest = hashlib.blake2b(repr((request, self._keeps)).encode(), digest_size=6).hexdigest()
        signature = f"restore({self._path!r}, names, types and shardings {digest})"
        loader = Loader(self._device, self._channel, self._disks)
        return loader.load(signature, self._path, choose_layouts)

    def _as(self, name: str, leaf: Any, wants: Mapping[str, _Want | None], shards: Shards) -> Any:
        """The restored value, of the kind that `leaf` is."""
        want = wants[name] if name in wants else self._want(name, leaf)
        if want is not None and want.dtype != shards.dtype:
            assert isinstance(want.dtype, np.dtype)
            [scalar] = shards.blocks.values()
            if (cast := plain_values.cast_exactly(scalar, want.dtype)) is not None:
                shards = Shards(shards.layout, (), want.dtype, {(): cast})
            elif _is_weak(leaf):
                return plain_values.from_array(scalar, 0)
            else:
                raise InvalidArgumentError(
                    f"it was saved as the {scalar.dtype} {scalar}, which {want.dtype} cannot "
                    f"stand for: put a Python number in `like`, or a {scalar.dtype}"
                )
        if self._jax and name in self._targets:
            return self._jax.restored(self._targets[name], shards)
        if _sharding(leaf) is not None:
            return self._device.hold(shards)
        [array] = shards.blocks.values()
        if isinstance(leaf, Tensor):
            return leaf.context.adopt(array, leaf.device)
        if leaf is None or plain_values.is_plain(leaf):
            return plain_values.from_array(array, leaf)
        return array

    def _variable_layouts(
        self, reader: Reader, rules: choose.ShardingRules, required: Collection[str] | None
    ) -> dict[str, Layout]:
        """Host 0's variables count, since a run that failed may have left the hosts unlike."""
        mesh, variables = self._device.mesh, self._device.variables
        infos = {name: reader.info(name) for name in reader.keys()}  # noqa: SIM118
        shapes = {name: i.shape for name, i in infos.items() if isinstance(i.dtype, np.dtype)}
        if variables:
            self._check_names(reader, shapes, variables if required is None else required)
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

    def _leaf_layouts(
        self, reader: Reader, leaves: Mapping[str, Any], wants: Mapping[str, _Want | None]
    ) -> dict[str, Layout]:
        stored = set(reader.keys())
        self._check_names(reader, stored, leaves)
        self._warn("lacks %s, so those keep their values in `like`", leaves.keys() - stored)
        if unread := sorted(stored - leaves.keys()):
            log.info("%s also holds %s, left unread", self._path, wording.some(unread))
        layouts = {}
        for name, leaf in leaves.items():
            if name not in stored:
                continue
            info = reader.info(name)
            if (want := wants[name] if name in wants else self._want(name, leaf)) is None:
                self._check_untyped(reader, name, leaf)
                layouts[name] = self._device.layout((None,) * len(info.shape))
                continue
            if not _may_cast(info.shape, info.dtype, want, _is_weak(leaf)):
                self._check_type(reader, name, want)
            layouts[name] = want.layout
        return layouts

    def _want(self, name: str, leaf: Any) -> _Want | None:
        """None for a leaf that leaves its dtype to the checkpoint."""
        if plain_values.is_untyped(leaf):
            return None
        if self._jax and self._jax.owns(leaf):
            with Naming("restore", name):
                target = self._targets[name] = self._jax.target(leaf)
                return _Want(target.shape, dtypes.as_dtype(target.dtype), target.layout)
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise InvalidArgumentError(
                f"the leaf {name!r} of `like` is a {type(leaf).__name__}: use a tensor, an "
                "array, a scalar, or an object with shape, dtype and sharding"
            )
        shape = tuple(map(int, leaf.shape))
        with Naming("restore", name):
            layout = Layout.for_shape(self._device.mesh, _sharding(leaf) or (), shape)
            return _Want(shape, dtypes.as_dtype(leaf.dtype), layout)

    def _check_names(
        self, reader: Reader, stored: Collection[str], wanted: Collection[str]
    ) -> None:
        extra = sorted(set(stored).difference(wanted))
        if not self._keeps and (missing := sorted(set(wanted).difference(stored))):
            raise MismatchError(
                f"{reader.path} lacks {wording.some(missing)}"
                + (f", but holds {wording.some(extra or sorted(stored))}" if stored else "")
                + ': restore under the names that were saved, or pass missing="keep" to leave '
                "what it lacks as it is"
            )
        if self._exact and extra:
            raise InvalidArgumentError(
                f"{reader.path} also holds {wording.some(extra)}, which the program has not "
                "declared: declare it before restoring, or use another checkpoint directory"
            )

    def _check_untyped(self, reader: Reader, name: str, leaf: Any) -> None:
        info = reader.info(name)
        was_sharded = leaf is None and len(reader.pieces(name)) > 1
        if was_sharded or not plain_values.fits(leaf, info.shape, info.dtype):
            here = "has no sharding" if was_sharded else f"is a {type(leaf).__name__}"
            raise InvalidArgumentError(
                f"{name!r} is {dtypes.name_of(info.dtype)}{list(info.shape)} in {reader.path}, but "
                f"{here} in `like`: declare it as it was saved, or restore another checkpoint"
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


def _is_weak(leaf: Any) -> bool:
    """Whether it is what JAX makes of a Python number, and so names no width either."""
    return getattr(leaf, "weak_type", False) is True


def _may_cast(shape: Shape, dtype: DType, want: _Want, is_weak: bool) -> bool:
    """Whether a stored scalar may take another dtype, provided that its value stays."""
    if shape or want.shape or want.dtype == STRING:
        return False
    if not (isinstance(dtype, np.dtype) and isinstance(want.dtype, np.dtype)):
        return False
    return is_weak or plain_values.may_be_python_number(shape, dtype)


def _sharding(leaf: Any) -> Any:
    """None for a leaf that is not on the mesh."""
    layout = getattr(leaf, "layout", None)
    return layout.sharding if isinstance(layout, Layout) else getattr(leaf, "sharding", None)
