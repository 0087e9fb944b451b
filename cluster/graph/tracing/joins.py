"""Where the ways through a graph meet, one XLA value must stand for each way's."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

from cluster.core.errors import UnimplementedError
from cluster.graph.tracing.loading import Filler
from cluster.graph.tracing.values import (
    Buffer,
    Either,
    Maybe,
    Pile,
    Refused,
    ResourceContents,
    ResourceKey,
    agree,
    blank,
    is_array,
    is_traced,
    narrowing,
)

Refuse: TypeAlias = Callable[[str], UnimplementedError]
GROWS = "it changes the length of a list or stack, or chooses between resources"


def lasting(outer: ResourceContents, *inner: ResourceContents) -> list[ResourceKey]:
    """The resources that were there before, and any new gradients of those."""
    identities = {key.identity for key in outer}
    keys = (key for state in (outer, *inner) for key in state if key.identity in identities)
    return list(dict.fromkeys(keys))


def contents(state: ResourceContents, keys: list[ResourceKey]) -> list[Any]:
    return [state.get(key, key.blank) for key in keys]


def _stand_in(value: Any) -> Any:
    """Of the same form, for a way on which nothing reads it. What is known stays known."""
    return jax.tree.map(lambda x: blank(x.shape, x.dtype) if is_traced(x) else x, value)


def filled(value: Any, others: Sequence[Any]) -> Any:
    """An unwritten buffer takes its shape from one that has content."""
    for other in others:
        if type(value) is type(other) is Buffer and value.data is None and other.data is not None:
            return value.holding(blank((value.length, *other.data.shape[1:]), value.dtype))
    return value


def _is_unread(value: Any) -> bool:
    return type(value) is Filler or (type(value) is Maybe and value.components is None)


def reconciled(values: Sequence[Any], selector: int, refuse: Refuse) -> Sequence[Any]:
    """What each branch gives for one result, all in one form; or else the refusal alone."""
    model = next((each for each in values if not _is_unread(each)), values[0])
    values = [_stand_in(model) if _is_unread(each) else filled(each, values) for each in values]
    if all(type(each) is Pile for each in values):
        longest: tuple[Any, ...] = max(values, key=lambda pile: len(pile.items)).items
        room = _stand_in(longest)
        piles: Sequence[Pile] = values
        values = [Pile(each.items + room[len(each.items) :], each.count) for each in piles]
    lost = mismatch(values, refuse, "its branches give")
    if lost and all(type(each) in (Maybe, Either) for each in values):
        spare = tuple(_stand_in(list(values)))
        options = [(*spare[:at], values[at], *spare[at + 1 :]) for at in range(len(spare))]
        return [Either(each, selector) for each in options]
    return [lost] if lost else values


def mismatch(values: Sequence[Any], refuse: Refuse, subject: str) -> Refused | None:
    """Why one XLA value cannot stand for all of these."""
    for value in values:
        if isinstance(value, Refused):
            return value
    if len(set(map(jax.tree.structure, values))) > 1:
        return Refused(refuse(GROWS))
    for leaves in zip(*map(jax.tree.leaves, values), strict=True):
        if agree(leaves):
            continue
        if not all(map(is_array, leaves)):
            return Refused(refuse(GROWS))
        if len(shapes := dict.fromkeys(each.shape for each in leaves)) > 1:
            listed = " and ".join(map(str, shapes))
            return Refused(refuse(f"{subject} the shapes {listed}, but XLA needs one shape"))
        if reason := narrowing(leaves[0].dtype):
            return Refused(refuse(reason))
    return None
