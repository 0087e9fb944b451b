"""The kinds of leaf that a checkpoint takes. A new one is a new handler, and a row here."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from cluster.checkpoint.leaves import plain_values
from cluster.checkpoint.leaves.handler import LeafHandler
from cluster.checkpoint.leaves.json_leaves import JsonLeaves
from cluster.checkpoint.leaves.numpy_leaves import NumpyLeaves
from cluster.core import nests

# By the package that makes such leaves. One that the program has not imported is never loaded.
_FRAMEWORKS = {
    "jax": ("cluster.checkpoint.leaves.jax_leaves", "JaxLeaves"),
    "torch": ("cluster.checkpoint.leaves.torch_leaves", "TorchLeaves"),
}


class Handlers:
    """Those of one call. `first` come from above, as a job's does for its mesh tensors."""

    def __init__(self, rank: int, size: int, first: Sequence[LeafHandler] = ()) -> None:
        self._known = [*first, JsonLeaves(rank, size)]
        for package, (module, name) in _FRAMEWORKS.items():
            if package in sys.modules:
                kind = getattr(import_module(module), name)
                if not any(isinstance(each, kind) for each in first):
                    self._known.append(kind(rank, size))
        self._plain = NumpyLeaves()
        self._by_type: dict[type, LeafHandler] = {}

    def of(self, leaf: Any) -> LeafHandler:
        if (handler := self._by_type.get(kind := type(leaf))) is None:
            handler = next((each for each in self._known if each.owns(kind)), self._plain)
            self._by_type[kind] = handler
        # A mapping that serves its keys as attributes may raise anything for another name.
        is_settled = handler is not self._plain or leaf is None or isinstance(leaf, Mapping)
        return handler if is_settled else self._by_value(leaf)

    def open_node(self, node: Any) -> nests.Opened | None:
        if plain_values.is_plain(node) or self.of(node) is not self._plain:
            return None
        return next(filter(None, (each.open_node(node) for each in self._known)), None)

    def complete(self, like: Any, stored: Sequence[str], rename: Callable[[str], str]) -> Any:
        for each in self._known:
            like = each.complete(like, stored, rename)
        return like

    def _by_value(self, leaf: Any) -> LeafHandler:
        return next((each for each in self._known if each.claims(leaf)), self._plain)
