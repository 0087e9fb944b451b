"""Matches the nest `like` to a checkpoint's names, so that no saved item is dropped unseen.

`like` gives the form of the result. Three kinds of node take theirs from the checkpoint, as far
as its names leave no doubt: None, a list or tuple, and a dict that makes its own keys, such as a
defaultdict or a Counter. Any other dict asks for its own keys only.
"""

import ast
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NoReturn, TypeAlias

from cluster.checkpoint.leaves import plain_values
from cluster.core import nests, wording
from cluster.core.containers import mapping_like, sequence_like
from cluster.core.errors import InvalidArgumentError

# Makes one node of the result, from the values of all leaves by name.
Build: TypeAlias = Callable[[Mapping[str, Any]], Any]
_INDEX = re.compile("0|[1-9][0-9]*")
_NO_MODEL = object()


class Match:
    """`leaves` has the model of each leaf of the result, by name: None where `like` has none.

    Stored names that are not among `leaves` have no effect, so hosts that know only the names
    that were read make the same match. Without `may_shrink`, every leaf of `like` stays.
    """

    def __init__(
        self,
        like: Any,
        declared: Collection[str],
        stored: Collection[str],
        opener: nests.Opener | None,
        may_shrink: bool,
    ) -> None:
        """`declared` are the names of `like`'s own leaves."""
        self.leaves: dict[str, Any] = {}
        self._stored, self._opener, self._may_shrink = stored, opener, may_shrink
        self._undeclared = {name for name in stored if name not in declared}
        self._below: dict[str, list[str]] = {}  # by a node's prefix, the rest of those names
        for name in sorted(self._undeclared):
            for cut in (0, *(found.end() for found in re.finditer("/", name))):
                self._below.setdefault(name[:cut], []).append(name[cut:])
        self.build = self._node(like, ())

    def _node(self, node: Any, path: nests.Path) -> Build:
        name = nests.name_of(path)
        opened = None if node is None else nests.open_node(node, self._opener, path)
        if opened is None and (node is not None or name in self._undeclared):
            self.leaves[name] = node
            return itemgetter(name)
        below = self._below.get(f"{name}/" if path else "", [])
        if opened is None:
            if below:
                _refuse(path, below, "is None", "put a nest of that form there")
            return lambda _: None
        keyed, rebuild = opened
        if not keyed and name in self._undeclared:
            _refuse(path, [], f"is an empty {type(node).__name__}", "put a leaf there")
        if isinstance(node, Mapping):
            if hasattr(type(node), "__missing__") and (items := self._by_key(node, path, below)):
                keyed = list(items.items())
                rebuild = partial(_with_keys, node, list(items))
        elif isinstance(node, list | tuple) and not hasattr(node, "_fields"):
            if (resized := self._by_index(node, path, below)) is not None:
                keyed, rebuild = list(enumerate(resized)), partial(sequence_like, node)
        elif [str(key) for key, _ in keyed] == list(map(str, range(len(keyed)))):
            # A pytree node whose items have only numbers, or that has none.
            keys = {str(key) for key, _ in keyed}
            if extra := [rest for rest in below if _head(rest) not in keys]:
                _refuse(path, extra, f"has {wording.count(len(keys), 'item')}", "add the others")
        builds = [self._node(item, (*path, key)) for key, item in keyed]
        if below and (added := {str(key) for key, _ in keyed} - {str(key) for key, _ in opened[0]}):
            lost = [rest for rest in below if nests.name_of((*path, rest)) not in self.leaves]
            if lost := [rest for rest in lost if _head(rest) in added]:
                _refuse(path, lost, "has no item of that form", "give it the items that were saved")
        return lambda values: rebuild([build(values) for build in builds])

    def _by_index(
        self, node: Sequence[Any], path: nests.Path, below: list[str]
    ) -> list[Any] | None:
        """The items of a sequence whose saved length is another."""
        has = f"is a {type(node).__name__} of {wording.count(len(node), 'item')}"
        heads = {_head(rest) for rest in below}
        if not all(map(_INDEX.fullmatch, heads)):
            _refuse(path, below, has, "put a dict there")
        if added := {index for index in map(int, heads) if index >= len(node)}:
            model, length = self._model(node, plain_values.is_plain), max(added) + 1
            if model is _NO_MODEL or len(node) + len(added) < length:
                extra = [rest for rest in below if int(_head(rest)) in added]
                _refuse(path, extra, has, f"give it the {length} items that were saved")
            return [*node, *[model] * len(added)]
        length = len(node)
        while length and not self._was_saved(node[length - 1], (*path, length - 1), heads):
            length -= 1
        return list(node[:length]) if 0 < length < len(node) and self._can_shrink(node) else None

    def _by_key(
        self, node: Mapping[Any, Any], path: nests.Path, below: list[str]
    ) -> dict[Any, Any] | None:
        """The items of a dict of counts and the like, under the keys that were saved."""
        model = self._model(list(node.values()), plain_values.is_scalar)
        if model is _NO_MODEL:
            return None
        if not node and (factory := getattr(node, "default_factory", None)) is not None:
            model = factory()
        is_leaf = model is None or nests.open_node(model, self._opener, path) is None
        heads = dict.fromkeys(below if is_leaf else map(_head, below))  # a key may hold a slash
        items = dict(node)
        if self._can_shrink(list(node.values())):
            items = {k: v for k, v in items.items() if self._was_saved(v, (*path, k), heads)}
        known, kinds = set(map(str, node)), set(map(type, node))
        for head in heads:
            if head not in known:
                if (key := _key_for(head, kinds)) is None:
                    has = f"is a {type(node).__name__} that does not show the type of its keys"
                    _refuse(path, [head], has, "give it the keys that were saved")
                items[key] = model
        return items

    def _model(self, items: Sequence[Any], allowed: Callable[[Any], bool]) -> Any:
        """The item that stands for further ones, if all have one form and are `allowed` leaves."""
        forms = []
        for item in items:
            leaves = nests.leaves_with_paths(item, self._opener)
            if not all(allowed(leaf) for _, leaf in leaves):
                return _NO_MODEL
            forms.append({at: plain_values.form_of(leaf) for at, leaf in leaves})
        if any(form != forms[0] for form in forms):
            return _NO_MODEL
        return items[-1] if items else None

    def _can_shrink(self, items: Sequence[Any]) -> bool:
        """Only a collection of scalars does. An array that is absent is a mistake to report."""
        return (
            self._may_shrink
            and self._model(items, plain_values.is_scalar) is not _NO_MODEL
            and bool(nests.leaves_with_paths(items[:1], self._opener))
        )

    def _was_saved(self, item: Any, path: nests.Path, heads: Collection[str]) -> bool:
        leaves = nests.leaves_with_paths(item, self._opener, path)
        return str(path[-1]) in heads or any(nests.name_of(at) in self._stored for at, _ in leaves)


def _head(name: str) -> str:
    return name.partition("/")[0]


def _with_keys(model: Mapping[Any, Any], keys: list[Any], items: list[Any]) -> Any:
    return mapping_like(model, dict(zip(keys, items, strict=True)))


def _key_for(text: str, kinds: set[type]) -> str | int | None:
    """The key that was stored as `text`, in a dict whose other keys are of these types."""
    if kinds == {int}:
        return int(text) if re.fullmatch("0|-?[1-9][0-9]*", text) else None
    if kinds:
        return text if kinds == {str} else None
    try:
        ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
    return None  # "3" may have been 3


def _refuse(path: nests.Path, below: Sequence[str], has: str, cure: str) -> NoReturn:
    name = nests.name_of(path)
    names = [nests.name_of((*path, rest)) for rest in below] or [name]
    where = f"{name!r} in `like`" if path else "`like`"
    raise InvalidArgumentError(
        f"{where} {has}, so it has no place for the saved {wording.some(names)}: {cure}"
    )
