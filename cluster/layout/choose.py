"""Layouts for tensors that are restored by name: from patterns, or chosen automatically."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias

from cluster.core.dtypes import Shape
from cluster.core.errors import InvalidArgumentError
from cluster.layout.layout import Layout
from cluster.layout.mesh import Mesh

PatternRule: TypeAlias = Sequence[str | None] | Literal["auto"]
ShardingRules: TypeAlias = Mapping[str, PatternRule] | Literal["auto"] | None


def automatic(mesh: Mesh, shape: Shape, even: bool = False) -> Layout:
    """The largest mesh axis splits the largest dimension, the next the next, and so on.

    With `even`, an axis passes over the dimensions that it does not divide.
    """
    sharding: list[str | None] = [None] * len(shape)
    free = sorted(range(len(shape)), key=lambda dim: -shape[dim])
    for axis, size in sorted(mesh.axes.items(), key=lambda item: -item[1]):
        fits = [dim for dim in free if 1 < size <= shape[dim] and not (even and shape[dim] % size)]
        if fits:
            sharding[fits[0]] = axis
            free.remove(fits[0])
    return Layout(mesh, tuple(sharding))


def by_rules(
    mesh: Mesh, rules: ShardingRules, shapes: Mapping[str, Shape], even: bool = False
) -> dict[str, Layout]:
    """The layout of each tensor that a rule matches. The first match wins."""
    if rules is None:
        return {}
    if not isinstance(rules, Mapping):
        if not isinstance(rules, str) or rules != "auto":
            raise InvalidArgumentError(
                "sharding is 'auto' or a dict from name patterns to shardings, "
                f"such as {{'*': ('x',)}}, not {rules!r}"
            )
        rules = {"*": "auto"}
    layouts, alike = {}, {}
    for name, pattern in _first_matches(list(rules), shapes):
        rule, shape = rules[pattern], shapes[name]
        if (key := (repr(rule), shape)) not in alike:
            alike[key] = _apply(mesh, rule, shape, even, f"{name!r} matches {pattern!r}")
        layouts[name] = alike[key]
    return layouts


def unmatched(rules: ShardingRules, names: Collection[str]) -> list[str]:
    """The patterns that fit no name, which are usually typing mistakes."""
    return [
        pattern
        for pattern in (rules if isinstance(rules, Mapping) else ())
        if pattern not in names
        and not (_is_wild(pattern) and any(_matches(name, pattern) for name in names))
    ]


def _first_matches(patterns: list[str], names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Plain names are looked up, so that a rule for each tensor costs no more than one for all."""
    places = {pattern: place for place, pattern in enumerate(patterns)}
    wild = list(filter(_is_wild, patterns))
    for name in names:
        found = next((pattern for pattern in wild if _matches(name, pattern)), None)
        if name in places and (found is None or places[name] < places[found]):
            found = name
        if found is not None:
            yield name, found


def _is_wild(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def _matches(name: str, pattern: str) -> bool:
    # Only * and ? are wild, since tensor names hold brackets.
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def _apply(mesh: Mesh, rule: PatternRule, shape: Shape, even: bool, why: str) -> Layout:
    if rule == "auto":
        return automatic(mesh, shape, even)
    try:
        return Layout.for_shape(mesh, rule, shape)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{why}, but {error}") from None
