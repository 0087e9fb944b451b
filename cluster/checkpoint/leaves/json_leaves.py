"""`Json` and `PerHost`: leaves for state that is no array, such as a data loader's.

A `Json` is stored as a string scalar of its text, and a `PerHost` as a vector of one for each host.
"""

import json
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cluster.checkpoint.leaves.handler import LeafHandler, LeafShards, Target, whole
from cluster.checkpoint.leaves.staging import Staging
from cluster.core import dtypes, wording
from cluster.core.dtypes import STRING, Array, Shape
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError


@dataclass(frozen=True, slots=True)
class Json:
    """A leaf that holds any JSON value, the same on every host. In `like`, any value will do."""

    value: Any = None


class PerHost:
    """A leaf that holds a different JSON value on each host."""

    def __init__(self, value: Any = None) -> None:
        self._value = value
        self._saved: list[Any] | None = None
        self._hosts = 0  # that restored it

    @property
    def value(self) -> Any:
        """This host's. It raises if the checkpoint was saved by another number of hosts."""
        if self._saved is not None and len(self._saved) != self._hosts:
            raise FailedPreconditionError(
                f"this value was saved by {wording.count(len(self._saved), 'host')} and restored "
                f"by {self._hosts}, so none is this host's own: share out `.values` anew"
            )
        return self._value

    @property
    def values(self) -> list[Any]:
        """Those of all the hosts that saved, in their order. Before a restore, just this one's."""
        return [self._value] if self._saved is None else self._saved

    def __repr__(self) -> str:
        return f"PerHost({self._value!r})" if self._saved is None else f"<PerHost {self._saved!r}>"


class JsonLeaves(LeafHandler):
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def owns(self, kind: type) -> bool:
        return issubclass(kind, Json | PerHost)

    def take(self, leaf: Any, staging: Staging) -> LeafShards:
        _check(leaf.value)
        is_own = isinstance(leaf, PerHost)
        try:
            text = np.array(json.dumps(leaf.value).encode(), object)
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"JSON cannot hold it: {error}") from None
        return LeafShards(STRING, whole(()), lambda: [text], not is_own, is_per_rank=is_own)

    def target(self, leaf: Any, shape: Shape, dtype: np.dtype[Any]) -> Target:
        if dtype != STRING or len(shape) != isinstance(leaf, PerHost):
            raise InvalidArgumentError(
                f"it was saved as {dtypes.name_of(dtype)}{list(shape)}, but is a "
                f"{type(leaf).__name__} in `like`: declare it as it was saved"
            )
        return Target(STRING, whole(shape))

    def build(self, leaf: Any, target: Target, arrays: Sequence[Array]) -> Any:
        try:
            values = [json.loads(text) for text in arrays[0].flat]
        except ValueError:
            raise InvalidArgumentError("it was saved as a string, and not as JSON") from None
        if isinstance(leaf, Json):
            return Json(values[0])
        restored = PerHost(values[self._rank] if len(values) == self._size else None)
        restored._saved, restored._hosts = values, self._size
        return restored


def _check(value: Any) -> None:
    """Refuses what JSON would refuse, or would give back as something that is not equal."""
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict | list) and id(item) in seen:
            continue  # json.dumps tells a cycle from a list that is there twice
        seen.add(id(item))
        if isinstance(item, dict) and all(isinstance(key, str) for key in item):
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item
        elif not (item is None or isinstance(item, str | int | float)):
            raise InvalidArgumentError(
                f"JSON would not give back the {type(item).__name__} {reprlib.repr(item)}: use "
                "lists, dicts whose keys are text, numbers, text and None. For an array, .tolist()"
            )
