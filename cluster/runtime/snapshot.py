"""What one host sets aside for a save."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cluster.checkpoint.distributed.save_plan import TensorSpec
from cluster.checkpoint.formats.bundle.writer import TensorGroup
from cluster.checkpoint.leaves import plain_values
from cluster.core import dtypes, nests
from cluster.core.boxes import Box
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager import Tensor
from cluster.layout import Layout
from cluster.spmd import MeshDevice, Shards, Variable
from cluster.spmd.replica_check import CURE, Report
from cluster.spmd.shards import fingerprint

if TYPE_CHECKING:
    from cluster.backends.jax_state import JaxState

_REPORT = ""  # the entry of a manifest that is about no tensor


class Naming:
    """Says which tensor a refusal is about. A generator would cost more than most tensors do."""

    def __init__(self, verb: str, name: str) -> None:
        self._verb, self._name = verb, name

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InvalidArgumentError | UnimplementedError):
            raise type(error)(f"cannot {self._verb} {self._name!r}: {error}") from None


@dataclass(frozen=True)
class Snapshot:
    """References to blocks that nothing can change: those of tensors, and copies of all else."""

    tensors: Mapping[str, Shards]
    plain: Mapping[str, int]  # checksums of the leaves that are not on the mesh
    replicated: Sequence[str]  # JAX arrays whose checksums can wait for the save thread
    check_lockstep: Callable[[], None] | None  # waits for XLA
    report: Report  # of the plain arrays that the hosts have not compared yet
    on_refusal: Callable[[], None]

    @classmethod
    def of(cls, state: Any, device: MeshDevice, jax: "JaxState | None" = None) -> "Snapshot":
        tensors, plain, replicated, has_tensors = {}, {}, [], False
        # In the same order on every host, since JAX may have to move a leaf between them.
        opener = jax.open_node if jax else None
        leaves = state if state is device.variables else nests.named_leaves(state, opener)
        for name, leaf in sorted(leaves.items()):
            value = leaf.value if isinstance(leaf, Variable) else leaf
            if device.holds(value):
                tensors[name], has_tensors = device.shards_of(value), True
                continue
            with Naming("save", name):
                if jax and jax.owns(value):
                    value = jax.set_aside(value)
                if isinstance(value, Shards):
                    dtypes.as_dtype(value.dtype)  # refuses those that a bundle cannot hold
                    tensors[name] = value
                    if jax and jax.must_be_equal(value):
                        replicated.append(name)
                    continue
                value = value.numpy() if isinstance(value, Tensor) else value
                array = plain_values.to_array(value)
            layout = Layout.for_shape(device.mesh, (), array.shape)
            tensors[name] = Shards(layout, array.shape, array.dtype, {(0,) * array.ndim: array})
            plain[name] = fingerprint(array)
        if jax:
            for shards in tensors.values():
                jax.settle(shards)
            if has_tensors:  # the hosts compare the ops that XLA has run, lest wrong sums be kept
                device.link.exchange("save()", {}, ())
        # Last, so that a state that is refused launches nothing.
        check_lockstep = jax.launch_lockstep_check() if jax else None
        replicas = device.replicas
        report = replicas.report()
        return cls(tensors, plain, replicated, check_lockstep, report, replicas.reset)

    @cached_property
    def kinds(self) -> dict[str, list[str]]:
        """The names of the tensors that have one shape, dtype and layout, by the first of them."""
        kinds: dict[tuple[Any, ...], list[str]] = {}
        for name, t in self.tensors.items():
            kinds.setdefault((t.dtype, t.shape, t.layout.sharding), []).append(name)
        return {names[0]: names for names in kinds.values()}

    def specs(self) -> dict[TensorSpec, int]:
        """The first tensor of each kind, and how many it stands for."""
        firsts = ((name, self.tensors[name], len(names)) for name, names in self.kinds.items())
        return {TensorSpec(name, t.shape, t.dtype, t.layout): count for name, t, count in firsts}

    def pieces(self, first: str, box: Box) -> TensorGroup:
        """That block of every tensor of one kind."""
        names, shards = self.kinds[first], self.tensors[first]
        if 0 in shards.shape:  # recorded whole, whatever its layout
            arrays = [np.empty(shards.shape, shards.dtype)] * len(names)
        else:
            steps = shards.layout.local_shape(shards.shape)
            block = tuple(start // step for (start, _), step in zip(box, steps, strict=True))
            arrays = [self.tensors[name].blocks[block] for name in names]
        return TensorGroup(names, shards.shape, box, arrays)

    @cached_property
    def _checksums(self) -> dict[str, int]:
        blocks = ((n, each) for n in self.replicated for each in self.tensors[n].blocks.values())
        return {**self.plain, **{name: fingerprint(array) for name, array in blocks}}

    def manifest(self) -> dict[str, Any]:
        """What `difference` needs. Call it only once the digests have differed."""
        self.on_refusal()  # or the run's end would raise for the same cause
        checksums = self._checksums
        entries = {n: _Entry(repr(t), checksums.get(n), t.lineage) for n, t in self.tensors.items()}
        return {**entries, _REPORT: self.report}

    def digest(self) -> bytes:
        """Equal on hosts that may commit together. For the save thread, since it waits for XLA.

        It raises if this host is out of step, as the others may then never get their answer.
        """
        if self.check_lockstep is not None:
            self.check_lockstep()
        kinds = [(repr(self.tensors[first]), names) for first, names in self.kinds.items()]
        lineages = [shards.lineage for shards in self.tensors.values()]
        told = kinds, self._checksums, lineages
        return hashlib.blake2b(repr(told).encode(), digest_size=16).digest()


class _Entry(NamedTuple):
    kind: str
    checksum: int | None = None
    lineage: int | None = None


def difference(first: Mapping[str, Any], other: Mapping[str, Any], host: int) -> str:
    """How the manifest of `host` differs from that of host 0."""
    name = min(name for name in {*first, *other} - {_REPORT} if first.get(name) != other.get(name))
    ours, theirs = (manifest.get(name, _Entry("absent")) for manifest in (first, other))
    if ours.kind != theirs.kind:
        return (
            f"{name!r} is {ours.kind} on host 0, but {theirs.kind} on host {host}: "
            "save the same state"
        )
    if ours.checksum == theirs.checksum:
        cause = first[_REPORT].cause(other[_REPORT])
        return f"hosts 0 and {host} disagree: {name!r} {cause}. {CURE}"
    return (
        f"{name!r} has different values on hosts 0 and {host}, and only one could be kept: "
        "run the same steps from the same seed on every host, or put what differs in a tensor "
        "sharded over the hosts (worker.distribute_local)"
    )
