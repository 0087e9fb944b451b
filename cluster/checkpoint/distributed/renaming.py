"""`rename`: from a leaf's name in a state to its name in a checkpoint."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

from cluster.core import wording
from cluster.core.errors import InvalidArgumentError

Rename: TypeAlias = Callable[[str], str] | Mapping[str, str] | None
_ITEM = re.compile(r"(.*/)?(0|[1-9][0-9]*)(/.*)?", re.DOTALL)
_MOST_COMPARED = 2000


def stored_names(names: Iterable[str], rename: Rename) -> dict[str, str]:
    """A dict leaves the names that it lacks as they are."""
    if rename is None:
        return {name: name for name in names}
    if isinstance(rename, Mapping):
        stored = {name: rename.get(name, name) for name in names}
        if rename and stored and rename.keys().isdisjoint(stored):
            raise InvalidArgumentError(
                f"`rename` has {wording.some(rename)}, but the state's leaves are "
                f"{wording.some(stored)}: it maps a leaf's name to the stored name"
            )
    elif callable(rename):
        stored = {name: rename(name) for name in names}
    else:
        raise InvalidArgumentError(f"`rename` is a function or a dict, not {rename!r}")
    for name, new in stored.items():
        if not isinstance(new, str) or not new:
            raise InvalidArgumentError(f"`rename` gives {new!r} for {name!r}: return a name")
    return stored


def stored_name(name: str, rename: Rename) -> str:
    if isinstance(rename, Mapping):
        return rename.get(name, name)
    return stored_names([name], rename)[name]


def as_seen(stored: Collection[str], declared: Mapping[str, str]) -> dict[str, str]:
    """The stored tensors by the names that `like` would give them. `declared` is what it has.

    Further items of a list that was renamed are renamed too, so that none is dropped unseen.
    """
    seen = {name: there for name, there in declared.items() if there in stored}
    lists = {}  # by the stored name of a list, its name in `like`
    for name, there in declared.items():
        if name != there and (ours := _ITEM.fullmatch(name)) and (theirs := _ITEM.fullmatch(there)):
            lists[theirs[1], theirs[3]] = ours[1] or "", ours[3] or ""
    claimed = set(declared.values())
    for there in (name for name in stored if name not in claimed):
        name = there
        if lists and (item := _ITEM.fullmatch(there)) and (ends := lists.get((item[1], item[3]))):
            name = item[2].join(ends)
        if name not in declared:
            seen[name] = there
    return seen


def likely_rename(missing: list[str], unread: Collection[str]) -> str | None:
    """Python for a `rename` that would find the most of the `missing` names among the `unread`."""
    others, best, most = set(unread), None, 0
    for old, new in (("", ""), ("/", "."), (".", "/")):
        for drop, add in _prefix_changes(missing[:3], others, old, new):
            found = sum(add + n.removeprefix(drop).replace(old, new) in others for n in missing)
            if found > most:
                text = "name" + (f".removeprefix({_quote(drop)})" if drop else "")
                text += f".replace({_quote(old)}, {_quote(new)})" if old else ""
                best, most = f"lambda name: {f'{_quote(add)} + ' if add else ''}{text}", found
    # Where one side has a leaf and the other a nest, as with a Json for a dict, no name will do.
    others = {
        n for n in others if not (missing[0].startswith(f"{n}/") or n.startswith(f"{missing[0]}/"))
    }
    if best is None and (
        close := difflib.get_close_matches(missing[0], sorted(others)[:_MOST_COMPARED], 1)
    ):
        return f"{{{_quote(missing[0])}: {_quote(close[0])}}}"
    return best


def _prefix_changes(
    names: list[str], others: Collection[str], old: str, new: str
) -> list[tuple[str, str]]:
    """For each name, the starts that part it from the stored name that shares its longest end."""
    changes = []
    for name in names:
        for start in (0, *(found.end() for found in re.finditer("[./]", name))):
            end = name[start:].replace(old, new)
            starts = (other.removesuffix(end) for other in others if other.endswith(end))
            if adds := sorted(each for each in starts if each[-1:] in ("", ".", "/")):
                changes += [(name[:start], add) for add in adds[:8]]
                break
    return changes


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
