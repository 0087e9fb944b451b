"""Which tensors a conversion takes, and the names and dtypes that it gives them."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from cluster.checkpoint.reader import TensorInfo
from cluster.checkpoint.tools.casting import as_float_dtype, has_floats
from cluster.core import wording
from cluster.core.errors import InvalidArgumentError

Rules: TypeAlias = Sequence[tuple[str, str]]
_MAX_NAMES_TO_SUGGEST_FROM = 2000


@dataclass(frozen=True, slots=True)
class Edits:
    """The options of `ckpt convert`. Each rule must match something."""

    select: Sequence[str] = ()
    exclude: Sequence[str] = ()
    rename: Rules = ()  # a pattern, and the new name, whose stars are what the pattern's matched
    replace: Rules = ()  # a text, and what takes its place
    dtype: Rules = ()  # a pattern of the source's names, and a float type

    def chosen(self, names: list[str]) -> list[str]:
        taken = {name for each in self.select for name in _matches("--select", each, names)}
        left = {name for each in self.exclude for name in _matches("--exclude", each, names)}
        chosen = [name for name in names if (name in taken or not self.select) and name not in left]
        if names and not chosen:
            raise InvalidArgumentError("--exclude leaves no tensor to convert: narrow it")
        return chosen

    def new_names(self, names: list[str]) -> dict[str, str]:
        """By the source's names. Each rule applies to what the rules before it have made."""
        new = {name: name for name in names}
        for pattern, template in self.rename:
            first, *rest = template.split("*")
            if rest and len(rest) != pattern.count("*"):
                raise InvalidArgumentError(
                    f"--rename has {wording.count(pattern.count('*'), 'star')} in {pattern!r} and "
                    f"{len(rest)} in {template!r}: give the new name as many, or none"
                )
            found = _matches("--rename", pattern, list(new.values()))
            for name, now in new.items():
                if now in found:
                    new[name] = first + "".join(map(str.__add__, found[now], rest))
        for text, other in self.replace:
            if not text or not any(text in now for now in new.values()):
                raise _no_match("--replace", text, list(new.values()))
            new = {name: now.replace(text, other) for name, now in new.items()}
        sources: dict[str, str] = {}
        for name, now in new.items():
            if name and not now:
                raise InvalidArgumentError(f"renaming leaves {name!r} with no name: change a rule")
            if (first := sources.setdefault(now, name)) != name:
                raise InvalidArgumentError(
                    f"both {first!r} and {name!r} would be named {now!r}: "
                    "change a rule, or --exclude one of them"
                )
        return new

    def new_dtypes(self, tensors: Mapping[str, TensorInfo]) -> dict[str, np.dtype[Any]]:
        """Of the floats that a rule matches. The last such rule counts."""
        floats = [name for name, info in tensors.items() if has_floats(info)]
        new: dict[str, np.dtype[Any]] = {}
        for pattern, dtype in self.dtype:
            if not floats:
                raise InvalidArgumentError("--dtype casts floats, and there are none: leave it out")
            matched = _matches("--dtype", pattern, floats, "float tensor")
            new |= dict.fromkeys(matched, as_float_dtype(dtype))
        return new


def _matches(
    option: str, pattern: str, names: Collection[str], noun: str = "tensor"
) -> dict[str, Sequence[str]]:
    """The names that match, each with the text of every star.

    A star is any text, and the shortest that will do. A pattern that is a name means only that.
    """
    if pattern in names:
        return {pattern: "*" * pattern.count("*")}
    first, *rest = map(re.escape, pattern.split("*"))
    # Atomic groups, or each further star would multiply the time that a long name takes to fail.
    middle = "".join(f"(?>(.*?){text})" for text in rest[:-1])
    regex = re.compile(first + middle + "".join(f"(.*){text}" for text in rest[-1:]), re.DOTALL)
    if found := {name: match.groups() for name in names if (match := regex.fullmatch(name))}:
        return dict(found)
    raise _no_match(option, pattern, list(names), noun)


def _no_match(
    option: str, pattern: str, names: list[str], noun: str = "tensor"
) -> InvalidArgumentError:
    if any(name.startswith(pattern) for name in names if pattern):
        cure = f"a pattern matches whole names, so try {pattern + '*'!r}"
    elif close := difflib.get_close_matches(pattern, names[:_MAX_NAMES_TO_SUGGEST_FROM], n=1):
        cure = f"the closest name is {close[0]!r}"
    else:
        cure = f"the names are {wording.some(names)}" if names else "there are none"
    return InvalidArgumentError(f"{option} {pattern!r} matches no {noun}: {cure}")
