"""An immutable sequence whose changed copies share nearly all of it.

It is a tree of tuples, 32 wide, in which None stands for any run of empty slots. So changing one
slot costs the tree's height, and reserving or adding mostly empty sequences is as cheap.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from typing import Any, NamedTuple

_BITS = 5
_WIDTH = 1 << _BITS
_EMPTY = (None,) * _WIDTH


class Slots(NamedTuple):
    """`length` slots, each a value or None. Those past the end are all None."""

    length: int = 0
    height: int = 0
    root: Any = None

    @classmethod
    def of(cls, values: Iterable[Any]) -> "Slots":
        level = list(values)
        length, height = len(level), 0
        while len(level) > 1:
            starts = range(0, len(level), _WIDTH)
            level = [(*level[at : at + _WIDTH], *_EMPTY)[:_WIDTH] for at in starts]
            height += 1
        return cls(length, height, level[0] if level else None)

    def get(self, index: int) -> Any:
        if index >> (_BITS * self.height):
            return None
        node = self.root
        for level in reversed(range(self.height)):
            if node is None:
                break
            node = node[(index >> (_BITS * level)) % _WIDTH]
        return node

    def put(self, index: int, value: Any) -> "Slots":
        """An index past the end makes it longer."""
        height = max(self.height, -(-index.bit_length() // _BITS))
        root = _put(self._root_at(height), height, index, value)
        return Slots(max(self.length, index + 1), height, root)

    def resized(self, length: int) -> "Slots":
        if length >= self.length:
            return Slots(length, self.height, self.root)
        if length == self.length - 1:
            return self.put(length, None)._replace(length=length)
        return Slots.of(islice(self.values(), length))

    def values(self) -> Iterator[Any]:
        yield from islice(_walk(self.root, self.height), self.length)
        yield from repeat(None, self.length - _WIDTH**self.height)

    def mapped(self, function: Callable[[Any], Any]) -> "Slots":
        """Empty slots stay empty."""
        return self._replace(root=_map(self.root, self.height, function))

    def merged(self, other: "Slots", combine: Callable[[Any, Any], Any]) -> "Slots":
        """`combine` is called only where both have a value."""
        height = max(self.height, other.height)
        root = _merge(self._root_at(height), other._root_at(height), height, combine)
        return Slots(max(self.length, other.length), height, root)

    def _root_at(self, height: int) -> Any:
        root = self.root
        for _ in range(height - self.height if root is not None else 0):
            root = (root, *_EMPTY[1:])
        return root


def _put(node: Any, height: int, index: int, value: Any) -> Any:
    if not height:
        return value
    children, at = list(node or _EMPTY), (index >> (_BITS * (height - 1))) % _WIDTH
    children[at] = _put(children[at], height - 1, index, value)
    return tuple(children)


def _walk(node: Any, height: int) -> Iterator[Any]:
    if node is None or not height:
        yield from repeat(node, _WIDTH**height)
    elif height == 1:
        yield from node
    else:
        for child in node:
            yield from _walk(child, height - 1)


def _map(node: Any, height: int, function: Callable[[Any], Any]) -> Any:
    if node is None:
        return None
    return tuple(_map(each, height - 1, function) for each in node) if height else function(node)


def _merge(first: Any, second: Any, height: int, combine: Callable[[Any, Any], Any]) -> Any:
    if first is None or second is None:
        return second if first is None else first
    if not height:
        return combine(first, second)
    return tuple(_merge(a, b, height - 1, combine) for a, b in zip(first, second, strict=True))
