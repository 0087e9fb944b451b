"""Layouts for tensors that are restored by name: from patterns, or chosen automatically."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias

from cluster.core.dtypes import Shape
from cluster.core.errors import InvalidArgumentError
from cluster.layout.layout import Layout
from cluster.layout.mesh import Mesh

Rule: TypeAlias = Sequence[str | None] | Literal["auto"]
ShardingRules: TypeAlias = Mapping[str, Rule] | Literal["auto"] | None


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
    layouts = {}
    for name, shape in shapes.items():
        pattern = next((pattern for pattern in rules if _matches(name, pattern)), None)
        if pattern is not None:
            why = f"{name!r} matches {pattern!r}"
            layouts[name] = _apply(mesh, rules[pattern], shape, even, why)
    return layouts


def unmatched(rules: ShardingRules, names: Iterable[str]) -> list[str]:
    """The patterns that fit no name, which are usually typing mistakes."""
    patterns = list(rules) if isinstance(rules, Mapping) else []
    for name in names:
        patterns = [pattern for pattern in patterns if not _matches(name, pattern)]
    return patterns


def _matches(name: str, pattern: str) -> bool:
    # Only * and ? are wild, since tensor names hold brackets.
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def _apply(mesh: Mesh, rule: Rule, shape: Shape, even: bool, why: str) -> Layout:
    if rule == "auto":
        return automatic(mesh, shape, even)
    try:
        return Layout.for_shape(mesh, rule, shape)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{why}, but {error}") from None
