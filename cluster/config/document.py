"""A launch file's values, with overrides applied, and the place where each was written."""

import copy
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from cluster.config.problems import KeyPath, Place, Problem, brief, dotted, refusal
from cluster.config.yaml_file import MAX_DEPTH, lookalike, parse

MAX_VALUES = 100_000

_NULL = "~|null|Null|NULL|"
_DIGITS = "(?:[0-9]{1,3}(?:_[0-9]{3}){1,99}|[0-9]{1,400})"
# YAML 1.2's core schema, and 1_000. Anything else is text, also ruamel's dates and its 2024_01_05.
_SCALARS: tuple[tuple[str, Callable[[str], object]], ...] = (
    (_NULL, lambda text: None),
    ("true|True|TRUE", lambda text: True),
    ("false|False|FALSE", lambda text: False),
    (f"[-+]?{_DIGITS}", int),
    ("0o[0-7]{1,400}|0x[0-9a-fA-F]{1,400}", lambda text: int(text, 0)),
    (rf"[-+]?(\.[0-9]+|{_DIGITS}(\.[0-9]*)?)([eE][-+]?[0-9]+)?", float),
    (r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", lambda text: float(text.replace(".", ""))),
)
_YAML_TAG = "tag:yaml.org,2002:"
_TAGS = {f"{_YAML_TAG}{name}" for name in ("str", "map", "seq")}
_COLON = re.compile(r"\s*:")
DIRECTORY: KeyPath = ("checkpoints", "directory")
OUTPUT: KeyPath = ("output",)
FOLDERS = (DIRECTORY, OUTPUT)
VARIABLE_SECTIONS = (("runtime_env", "env_vars"), ("env",))  # the later one wins
_SECTIONS_WITH_DOTTED_KEYS = (*VARIABLE_SECTIONS, ("resources",))


def _is_verbatim(path: KeyPath) -> bool:
    return path == ("name",) or path[:-1] in VARIABLE_SECTIONS


def _resolve(text: str, path: KeyPath = ()) -> object:
    """What an unquoted value means at `path`."""
    is_folder = path in FOLDERS and not re.fullmatch(_NULL, text)
    if _is_verbatim(path) or is_folder:
        return text
    return next((read(text) for form, read in _SCALARS if re.fullmatch(form, text)), text)


class Document:
    """Plain `data`, and the `problems` found on the way that did not stop the reading."""

    def __init__(self, origin: Place) -> None:
        self.data: dict[Any, Any] = {}
        self.problems: list[Problem] = []
        self._places: dict[KeyPath, Place] = {(): origin}
        self._values = 0

    def read_yaml(self, content: bytes) -> None:
        file = self._places[()]
        if (root := parse(content, file)) is None:
            return
        if not isinstance(root, MappingNode):
            found = "a list" if isinstance(root, SequenceNode) else brief(root.value)
            reason = f"expected lines of KEY: VALUE, with a space after the colon, not {found}"
            raise refusal(
                Problem(_at(root, file), (_is_plain(root) and lookalike(root.value)) or reason)
            )
        self.data = self._value(root, (), file)

    def copy(self) -> "Document":
        twin = copy.copy(self)
        twin.data, twin.problems = dict(self.data), list(self.problems)
        return twin

    def get(self, path: KeyPath) -> object:
        """The value at `path`, or None."""
        value: object = self.data
        for key in path:
            value = dict(value) if isinstance(value, BaseModel) else value
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def put(self, path: KeyPath, value: object, place: Place | None = None) -> None:
        """Sets a key of a mapping that exists. Whatever held the old value is copied."""
        parent: Any = self.data
        for key in path[:-1]:
            parent[key] = _editable(parent[key])
            parent = parent[key]
        parent[path[-1]] = value
        if place is not None:
            self._move(path, place)

    def _move(self, path: KeyPath, place: Place) -> None:
        self._places = {p: at for p, at in self._places.items() if p[: len(path)] != path}
        self._places[path] = place

    def place_of(self, path: KeyPath) -> Place:
        """Where the key at `path` was written, or else the nearest key around it."""
        while path not in self._places:
            path = path[:-1]
        return self._places[path]

    def overrides_under(self, *keys: str) -> list[Place]:
        places = (p for path, p in self._places.items() if p.is_override and path[0] in keys)
        return list(dict.fromkeys(places))

    def override(self, text: str) -> None:
        """Apply one `KEY=VALUE`. Whatever held the old value is copied, never changed."""
        place = Place(f"override {brief(text)}", is_override=True)
        key, equals, typed = text.partition("=")
        path = _split_key(key.strip())
        if not equals or not all(path) or len(path) > MAX_DEPTH:
            self.problems.append(Problem(place, "expected KEY=VALUE, as in args.steps=200"))
            return
        parent: Any = self.data
        reached: KeyPath = ()
        for word in path:
            step = _step(parent, word)
            if step is None:
                reason = f"{dotted(reached)} is {brief(parent)}, which has no {word!r} to set"
                self.problems.append(Problem(place, reason))
                return
            reached = (*reached, step)
            if len(reached) == len(path):
                break
            child = parent.get(step) if isinstance(parent, dict) else parent[step]
            if child is None:
                self._places[reached] = place
            parent[step] = _editable(child)
            parent = parent[step]
        self._move(reached, place)
        parent[step] = self._override_value(typed, reached, place)

    def _override_value(self, typed: str, path: KeyPath, place: Place) -> object:
        # Only brackets and quotes make it YAML, so that "a: b" and "a #b" stay whole.
        if _is_verbatim(path) or not typed:
            return typed
        if typed.lstrip().startswith(tuple("[{\"'")) and (node := parse(typed, place)):
            return self._value(node, path, place)
        return _resolve(_checked(typed.strip(), place), path)

    def _value(self, node: Node, path: KeyPath, source: Place) -> Any:
        self._admit(node, len(path), source)
        if isinstance(node, MappingNode):
            mapping = {}
            for key, (place, child) in self._entries(node, path, len(path), source).items():
                self._places[(*path, key)] = place
                mapping[key] = self._value(child, (*path, key), source)
            return mapping
        if isinstance(node, SequenceNode):
            return [self._value(child, (*path, i), source) for i, child in enumerate(node.value)]
        return _resolve(_text(node, source), path) if _is_plain(node) else _text(node, source)

    def _entries(
        self, node: MappingNode, path: KeyPath, depth: int, source: Place
    ) -> dict[Hashable, tuple[Place, Node]]:
        """A mapping's entries. Merges are expanded in place, since a mesh's axes have an order."""
        entries: dict[Hashable, tuple[Place, Node]] = {}
        written: dict[Hashable, Place] = {}
        for key_node, child in node.value:
            self._admit(key_node, depth, source)
            if _is_plain(key_node) and key_node.value == "<<":
                for merged in self._merged(child, depth, source):
                    for key, entry in self._entries(merged, path, depth + 1, source).items():
                        entries.setdefault(key, entry)
                continue
            key, place = _key(key_node, path, source), _at(key_node, source)
            if node.flow_style and _is_plain(child) and not child.value:
                _require_colon(key_node, place)
            if key in written:
                first = f", first on line {written[key].line}" if written[key].line else ""
                reason = f"this key is repeated{first}; keep one of them"
                self.problems.append(Problem(place, reason, (*path, key)))
            written.setdefault(key, place)
            entries[key] = (place, child)
        return entries

    def _merged(self, node: Node, depth: int, source: Place) -> Iterator[MappingNode]:
        for merged in node.value if isinstance(node, SequenceNode) else [node]:
            self._admit(merged, depth, source)
            if not isinstance(merged, MappingNode):
                reason = "<< merges mappings, as in <<: *defaults"
                raise refusal(Problem(_at(merged, source), reason))
            yield merged

    def _admit(self, node: Node, depth: int, source: Place) -> None:
        """Counts a node towards the limits, and refuses its tag."""
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            reason = (
                f"with aliases expanded, a launch file has at most {MAX_VALUES:,} keys and "
                f"values, nested at most {MAX_DEPTH} deep"
            )
            raise refusal(Problem(_at(node, source), reason))
        if _has_tag(node) and node.tag not in _TAGS:
            reason = f"the tag {node.tag} is not supported; remove it, or quote the value"
            raise refusal(Problem(_at(node, source), reason))


def _at(node: Node, source: Place) -> Place:
    return source.at(node.start_mark.line + 1)


def _has_tag(node: Node) -> bool:
    """One that was typed. ruamel gives every other node a tag of YAML's, with no handle."""
    return node.ctag.handle is not None or not str(node.tag).startswith(_YAML_TAG)


def _is_plain(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and not _has_tag(node)


def _text(node: Node, source: Place) -> str:
    if _is_plain(node):
        return _checked(node.value, _at(node, source))
    # JSON escapes a character beyond U+FFFF as two halves.
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _checked(unquoted: str, place: Place) -> str:
    if reason := lookalike(unquoted):
        raise refusal(Problem(place, reason))
    return unquoted


def _require_colon(key: Node, place: Place) -> None:
    """YAML reads {steps:200} and {rate: 0,5} as keys that have no value."""
    if not _COLON.match(key.end_mark.buffer, key.end_mark.pointer):
        reason = (
            f"{brief(key.value)} has no value; write KEY: VALUE with a space after the "
            "colon, decimals with a point, and text that has commas in quotes"
        )
        raise refusal(Problem(place, reason))


def _key(node: Node, path: KeyPath, source: Place) -> Hashable:
    if not isinstance(node, ScalarNode):
        reason = "a key cannot be a list or a mapping; quote text that has brackets"
        raise refusal(Problem(_at(node, source), reason))
    # Only a mapping that is handed to the program, such as {1000: 0.1}, has keys that are not text.
    is_users_own = _is_plain(node) and len(path) > 1 and path[0] == "args"
    return _resolve(_text(node, source)) if is_users_own else _text(node, source)


def _split_key(key: str) -> tuple[str, ...]:
    words = tuple(key.split("."))
    for section in _SECTIONS_WITH_DOTTED_KEYS:
        if words[: len(section)] == section and words != section:
            return (*section, ".".join(words[len(section) :]))
    return words


def _step(parent: object, word: str) -> Hashable | None:
    """The key or index of `parent` that one word of an override names."""
    if isinstance(parent, dict):
        return next((key for key in parent if key is not None and str(key) == word), word)
    if isinstance(parent, list):
        return next((index for index in range(len(parent)) if str(index) == word), None)
    return None


def _editable(value: object) -> object:
    if value is None:
        return {}
    if isinstance(value, Mapping | BaseModel):
        return dict(value)
    return list(value) if isinstance(value, list | tuple) else value
