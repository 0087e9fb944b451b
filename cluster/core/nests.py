"""Nests of dicts, lists and tuples. None is an empty nest; anything else is a leaf."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from cluster.core.errors import InvalidArgumentError

MAX_DEPTH = 100
Path: TypeAlias = tuple[Any, ...]


def map_with_paths(change: Callable[[Path, Any], Any], nest: Any, path: Path = ()) -> Any:
    """A nest of the same form, holding `change(path, leaf)` for each leaf."""
    if len(path) > MAX_DEPTH:
        raise InvalidArgumentError(
            f"a nest goes at most {MAX_DEPTH} levels deep: check that it does not contain itself"
        )
    if nest is None:
        return None
    if isinstance(nest, Mapping):
        return {key: map_with_paths(change, item, (*path, key)) for key, item in nest.items()}
    if not isinstance(nest, list | tuple):
        return change(path, nest)
    fields = getattr(nest, "_fields", None)
    keyed = zip(fields or range(len(nest)), nest, strict=True)
    items = [map_with_paths(change, item, (*path, key)) for key, item in keyed]
    return type(nest)(items) if fields is None else type(nest)(*items)


def leaves_with_paths(nest: Any) -> list[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = []
    map_with_paths(lambda path, leaf: found.append((path, leaf)), nest)
    return found
