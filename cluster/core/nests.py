"""Nests of dicts, lists and tuples. None is an empty nest; anything else is a leaf."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from cluster.core.containers import mapping_like, sequence_like
from cluster.core.errors import InvalidArgumentError

MAX_DEPTH = 100
Path: TypeAlias = tuple[Any, ...]
# A node's items with their keys, and what makes a node of that form from new items.
Opened: TypeAlias = tuple[list[tuple[Any, Any]], Callable[[list[Any]], Any]]
Opener: TypeAlias = Callable[[Any], Opened | None]  # for further kinds of node
# These are never offered to an opener: JAX's would sort a defaultdict's keys.
_BUILT_IN = frozenset({dict, list, tuple, OrderedDict, defaultdict})


def map_with_paths(
    change: Callable[[Path, Any], Any], nest: Any, opener: Opener | None = None, path: Path = ()
) -> Any:
    """A nest of the same form, holding `change(path, leaf)` for each leaf."""
    if nest is None:
        return None
    if (opened := open_node(nest, opener, path)) is None:
        return change(path, nest)
    keyed, rebuild = opened
    return rebuild([map_with_paths(change, item, opener, (*path, key)) for key, item in keyed])


def leaves_with_paths(
    nest: Any, opener: Opener | None = None, path: Path = ()
) -> list[tuple[Path, Any]]:
    if nest is None:
        return []
    if (opened := open_node(nest, opener, path)) is None:
        return [(path, nest)]
    return [
        found for key, item in opened[0] for found in leaves_with_paths(item, opener, (*path, key))
    ]


def name_of(path: Path) -> str:
    """The name that the leaf at `path` is stored under."""
    return "/".join(map(str, path))


def named_leaves(nest: Any, opener: Opener | None = None) -> dict[str, Any]:
    """The leaves by their stored names. Refuses a nest that a restore could not rebuild."""
    found: dict[str, tuple[Path, Any]] = {}
    if nest is not None:
        _name_leaves(nest, opener, (), found)
    return {name: leaf for name, (_, leaf) in found.items()}


def _name_leaves(
    node: Any, opener: Opener | None, path: Path, found: dict[str, tuple[Path, Any]]
) -> None:
    if (opened := open_node(node, opener, path)) is not None:
        keyed, rebuild = opened
        if type(node) not in _BUILT_IN and isinstance(node, Mapping | list | tuple):
            try:
                rebuild([item for _, item in keyed])
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"at {list(path)}, {error}") from None
        for key, item in keyed:
            if item is not None:
                _name_leaves(item, opener, (*path, key), found)
    elif not (name := name_of(path)):
        raise InvalidArgumentError("a leaf has no name: put it in a dict, as in {'w': w}")
    elif name in found:
        raise InvalidArgumentError(
            f"the leaves at {list(found[name][0])} and {list(path)} would both be stored as "
            f"{name!r}: rename one"
        )
    else:
        found[name] = path, node


def open_node(nest: Any, opener: Opener | None, path: Path) -> Opened | None:
    """One level of a nest, or None for a leaf."""
    if len(path) > MAX_DEPTH:
        raise InvalidArgumentError(
            f"a nest goes at most {MAX_DEPTH} levels deep: check that it does not contain itself"
        )
    if opener and type(nest) not in _BUILT_IN and (opened := opener(nest)):
        return opened
    if isinstance(nest, Mapping):
        keyed = list(nest.items())
        return keyed, lambda items: mapping_like(nest, dict(zip(nest, items, strict=True)))
    if not isinstance(nest, list | tuple):
        return None
    fields = getattr(nest, "_fields", range(len(nest)))
    return list(zip(fields, nest, strict=True)), partial(sequence_like, nest)
