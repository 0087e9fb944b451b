"""Nests of dicts, lists and tuples. None is an empty nest; anything else is a leaf."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from cluster.core.errors import InvalidArgumentError

MAX_DEPTH = 100
Path: TypeAlias = tuple[Any, ...]
# A node's items with their keys, and what makes a node of that form from new items.
Opened: TypeAlias = tuple[list[tuple[Any, Any]], Callable[[list[Any]], Any]]
Opener: TypeAlias = Callable[[Any], Opened | None]  # for further kinds of node


def map_with_paths(
    change: Callable[[Path, Any], Any], nest: Any, opener: Opener | None = None, path: Path = ()
) -> Any:
    """A nest of the same form, holding `change(path, leaf)` for each leaf."""
    if nest is None:
        return None
    if (opened := _open(nest, opener, path)) is None:
        return change(path, nest)
    keyed, rebuild = opened
    return rebuild([map_with_paths(change, item, opener, (*path, key)) for key, item in keyed])


def leaves_with_paths(
    nest: Any, opener: Opener | None = None, path: Path = ()
) -> list[tuple[Path, Any]]:
    if nest is None:
        return []
    if (opened := _open(nest, opener, path)) is None:
        return [(path, nest)]
    return [
        found for key, item in opened[0] for found in leaves_with_paths(item, opener, (*path, key))
    ]


def _open(nest: Any, opener: Opener | None, path: Path) -> Opened | None:
    if len(path) > MAX_DEPTH:
        raise InvalidArgumentError(
            f"a nest goes at most {MAX_DEPTH} levels deep: check that it does not contain itself"
        )
    if opener and type(nest) not in (dict, list, tuple) and (opened := opener(nest)):
        return opened
    if isinstance(nest, Mapping):
        return list(nest.items()), lambda items: dict(zip(nest, items, strict=True))
    if not isinstance(nest, list | tuple):
        return None
    if (fields := getattr(nest, "_fields", None)) is None:
        return list(enumerate(nest)), type(nest)
    return list(zip(fields, nest, strict=True)), lambda items: type(nest)(*items)
