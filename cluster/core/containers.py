"""Makes a mapping or a sequence of the same class as another, with new items.

A subclass may have any constructor, or forbid assignment, so none of its own code is relied on
where a built-in base class will do. Its attributes are static, like a pytree node's metadata.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from cluster.core.errors import InvalidArgumentError


def mapping_like(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if type(model) is dict:
        return items

    def holds_items(made: Any) -> bool:
        return len(made) == len(items) and _same((made[key] for key in items), items.values())

    ways = (_through_dict, _through_assignment, _through_constructor)
    return _first_that_works(ways, model, items, holds_items, "dict")


def sequence_like(model: Sequence[Any], items: list[Any]) -> Any:
    if type(model) in (list, tuple):
        return items if type(model) is list else tuple(items)
    ways = (_through_sequence, _through_constructor)
    return _first_that_works(ways, model, items, lambda made: _same(made, items), "list")


def _first_that_works(
    ways: Iterable[Callable[[Any, Any], Any]],
    model: Any,
    items: Any,
    holds_items: Callable[[Any], bool],
    plain: str,
) -> Any:
    for way in ways:
        with suppress(Exception):  # the user's class may raise anything
            made = way(model, items)
            if type(made) is type(model) and holds_items(made):
                return made
    raise InvalidArgumentError(
        f"a {type(model).__name__} cannot be made again from its items: convert it to a {plain}"
    )


def _same(found: Iterable[Any], given: Iterable[Any]) -> bool:
    """A frozen mapping may wrap the containers that it is given."""
    pairs = zip(found, given, strict=True)
    return all(a is b or isinstance(b, Mapping | list | tuple) for a, b in pairs)


def _through_dict(model: Any, items: dict[Any, Any]) -> Any:
    base: Any = OrderedDict if isinstance(model, OrderedDict) else dict
    made = base.__new__(type(model))
    for key, item in items.items():
        base.__setitem__(made, key, item)
    if isinstance(model, defaultdict):
        object.__setattr__(made, "default_factory", model.default_factory)
    if _attributes(model) is model:  # the `self.__dict__ = self` idiom
        object.__setattr__(made, "__dict__", made)
        return made
    _copy_attributes(model, made)
    for name, value in _attributes(model).items():
        if name in model and model[name] is value and name in items:  # it mirrors an item
            _attributes(made)[name] = items[name]
    return made


def _through_assignment(model: Any, items: dict[Any, Any]) -> Any:
    # Deep, or the copy would share the dict inside it. The items themselves are not copied.
    made = copy.deepcopy(model, {id(item): item for item in model.values()})
    for key in model.keys() - items.keys():
        del made[key]
    for key, item in items.items():
        made[key] = item
    return made


def _through_sequence(model: Any, items: list[Any]) -> Any:
    made: Any
    if isinstance(model, tuple):
        made = tuple.__new__(type(model), items)
    else:
        made = list.__new__(type(model))
        list.extend(made, items)
    _copy_attributes(model, made)
    return made


def _through_constructor(model: Any, items: Any) -> Any:
    return type(model)(items)


def _attributes(value: Any) -> dict[str, Any]:
    try:  # not getattr, which a subclass may answer from its items
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _copy_attributes(model: Any, made: Any) -> None:
    _attributes(made).update(_attributes(model))
    for kind in type(model).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # the slot is empty
                    slot.__set__(made, slot.__get__(model))
