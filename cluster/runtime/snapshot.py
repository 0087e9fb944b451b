"""What one host sets aside for a save, and the names that a nest's leaves are stored under."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cluster.checkpoint.plan import TensorSpec
from cluster.checkpoint.writer import Piece
from cluster.core import nests
from cluster.core.boxes import Box
from cluster.core.errors import InvalidArgumentError
from cluster.spmd import MeshDevice, Shards, Variable
from cluster.spmd.shards import fingerprint


def leaf_name(path: nests.Path) -> str:
    return "/".join(map(str, path))


def named_leaves(state: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    paths: dict[str, nests.Path] = {}
    for path, leaf in nests.leaves_with_paths(state):
        name = leaf_name(path)
        if not name:
            raise InvalidArgumentError("a leaf has no name: put it in a dict, as in {'w': w}")
        if name in leaves:
            raise InvalidArgumentError(
                f"the leaves at {list(paths[name])} and {list(path)} would both be stored as "
                f"{name!r}: rename one"
            )
        leaves[name], paths[name] = leaf, path
    return leaves


@dataclass(frozen=True, slots=True)
class Snapshot:
    """References to blocks. Tensors never change, so later assignments cannot reach them."""

    tensors: Mapping[str, Shards]
    plain: Mapping[str, int]  # checksums of the leaves that are not on the mesh

    @classmethod
    def of(cls, state: Any, device: MeshDevice) -> "Snapshot":
        tensors, plain = {}, {}
        for name, leaf in named_leaves(state).items():
            value = leaf.value if isinstance(leaf, Variable) else leaf
            if device.holds(value):
                tensors[name] = device.shards_of(value)
                continue
            try:
                tensors[name] = device.shards_of(device.distribute(value, ()))
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"cannot save {name!r}: {error}") from None
            plain[name] = fingerprint(device.gather(tensors[name]))
        return cls(dict(sorted(tensors.items())), plain)

    def specs(self) -> list[TensorSpec]:
        return [TensorSpec(name, t.shape, t.dtype, t.layout) for name, t in self.tensors.items()]

    def piece(self, name: str, box: Box) -> Piece:
        shards = self.tensors[name]
        if 0 in shards.shape:  # recorded whole, whatever its layout
            return Piece(name, shards.shape, box, np.empty(shards.shape, shards.dtype))
        steps = shards.layout.local_shape(shards.shape)
        block = tuple(start // step for (start, _), step in zip(box, steps, strict=True))
        return Piece(name, shards.shape, box, shards.blocks[block])

    def manifest(self) -> dict[str, tuple[str, int | None]]:
        """What must be the same on every host."""
        return {name: (repr(t), self.plain.get(name)) for name, t in self.tensors.items()}

    def digest(self) -> bytes:
        return hashlib.blake2b(repr(self.manifest()).encode(), digest_size=16).digest()


def difference(first: Mapping[str, Any], other: Mapping[str, Any], host: int) -> str:
    """How the manifest of `host` differs from that of host 0."""
    name = min(name for name in {*first, *other} if first.get(name) != other.get(name))
    ours, theirs = (manifest.get(name, ("absent", None))[0] for manifest in (first, other))
    if ours != theirs:
        return f"{name!r} is {ours} on host 0, but {theirs} on host {host}: save the same state"
    return (
        f"{name!r} has different values on hosts 0 and {host}, and only one could be kept: "
        "put what differs in a tensor sharded over the hosts (worker.distribute_local)"
    )
