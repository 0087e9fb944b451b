"""Collectives on plain arrays, one from each host. Mesh tensors need none of these."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from cluster.comm.communicator import Communicator
from cluster.core import dtypes
from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager import Tensor
from cluster.layout import Layout, Mesh
from cluster.layout.hosts import Hosts
from cluster.layout.moves import even_ranges
from cluster.layout.teams import Term
from cluster.runtime.run import MAIN, CurrentRun
from cluster.spmd.collectives import COMBINERS, Collectives

T = TypeVar("T")
_AXIS = "hosts"


class HostCollectives:
    """Every host gets the same bits, and so does every run."""

    def __init__(self, index: int, hosts: Hosts, current: CurrentRun, link: Communicator) -> None:
        self.index, self.count = index, hosts.count
        self.slice_index, self.slice_count = index // hosts.per_slice, hosts.slices
        self._current = current
        self._collectives = Collectives(Hosts(hosts.count, 1, hosts.slices), index, link)

    def barrier(self) -> None:
        """Wait until every host is here."""
        self._current.get().channels[MAIN].barrier()

    def should_stop(self) -> bool:
        """True on all hosts at the same call, once SIGTERM or a node's drain has reached any."""
        run, asked = self._current.get(), np.array(self._current.asked_to_stop)
        run.listens = True
        run.has_stopped = bool(self._reduce(asked, "any", None, "should_stop"))
        return run.has_stopped

    def broadcast(self, value: T, root: int = 0) -> T:
        """The `root` host's value, which may be anything that pickles."""
        if not 0 <= root < self.count:
            raise InvalidArgumentError(f"root is a host from 0 to {self.count - 1}, not {root}")
        return self._current.get().channels[MAIN].broadcast(f"broadcast(root={root})", value, root)

    def all_reduce(self, array: Any, op: str = "sum") -> Array:
        """The hosts' arrays, combined by sum, mean, prod, max, min, all or any."""
        return self._reduce(self._own(array), op, None, "all_reduce")

    def reduce_scatter(self, array: Any, op: str = "sum", axis: int = 0) -> Array:
        """This host's block, along `axis`, of what `all_reduce` would give."""
        array = self._own(array)
        axis = _axis(axis, array)
        return self._reduce(array, op, axis, f"reduce_scatter[axis={axis}]")

    def all_gather(self, array: Any, axis: int = 0) -> Array:
        """The hosts' arrays joined along `axis`, where their sizes may differ."""
        array = np.atleast_1d(self._own(array))
        parts = dict.fromkeys(range(self.count), array)
        return self._join("all_gather", array, parts, _axis(axis, array))

    def all_to_all(self, array: Any, split_axis: int = 0, concat_axis: int = 0) -> Array:
        """Block i along `split_axis` goes to host i, which joins what it gets on `concat_axis`."""
        array = self._own(array)
        axis = _axis(split_axis, array)
        spans = enumerate(even_ranges(array.shape[axis], self.count))
        parts = {host: array[(slice(None),) * axis + (slice(*span),)] for host, span in spans}
        return self._join(f"all_to_all[split_axis={axis}]", array, parts, _axis(concat_axis, array))

    def _reduce(self, array: Array, op: str, axis: int | None, name: str) -> Array:
        how = "sum" if op == "mean" else op
        is_float = array.dtype.kind in "fc" or dtypes.is_half(array.dtype)
        is_number = is_float or array.dtype.kind in "iu"
        fits = {"mean": is_float, "all": array.dtype.kind == "b", "any": array.dtype.kind == "b"}
        if how not in COMBINERS or not fits.get(op, is_number):
            raise InvalidArgumentError(
                f"cannot combine {dtypes.name_of(array.dtype)} arrays by {op!r}: use sum, prod, "
                "max or min for numbers, mean for floats, and all or any for bools"
            )
        half = array.dtype if dtypes.is_half(array.dtype) else None
        wide = array if half is None else array.astype(np.float32)
        whole, result = _layouts(self.count, array.ndim, axis)
        terms: dict[Term, Array] = {((0,) * array.ndim, (self.index,)): wide}
        name = f"{name}[mean]" if op == "mean" else name
        [total] = self._collectives.reduce(
            terms, array.shape, whole, (_AXIS,), result, how, name, half
        ).values()
        return np.asarray(total / self.count if op == "mean" else total, array.dtype)

    def _join(self, name: str, array: Array, parts: Mapping[int, Array], axis: int) -> Array:
        shape = ", ".join("*" if dim == axis else str(n) for dim, n in enumerate(array.shape))
        sends = {host: [part] for host, part in parts.items() if host != self.index}
        heard = self._collectives.router.swap(
            f"{name}({dtypes.name_of(array.dtype)}[{shape}])", sends, sends
        )
        heard[self.index] = [parts[self.index]]
        return np.concatenate([heard[host][0] for host in range(self.count)], axis)

    def _own(self, value: Any) -> Array:
        """A copy, if a peer in this process may still read it after the call has returned."""
        if isinstance(value, Tensor):
            return value.numpy()
        array = dtypes.as_array(value)
        return array.copy() if self._current.shares_memory else array


@lru_cache(maxsize=256)
def _layouts(count: int, rank: int, axis: int | None) -> tuple[Layout, Layout]:
    """Over a line of hosts: that of a whole array, and that of one split along `axis`."""
    mesh = Mesh({_AXIS: count})
    split = tuple(_AXIS if dim == axis else None for dim in range(rank))
    return Layout(mesh, (None,) * rank), Layout(mesh, split)


def _axis(axis: int, array: Array) -> int:
    if not -array.ndim <= axis < array.ndim:
        raise InvalidArgumentError(f"an array of shape {array.shape} has no axis {axis}")
    return axis % array.ndim
