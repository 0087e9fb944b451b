"""A launch file's bytes as a tree of nodes that know their lines and the text that was typed."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from cluster.config.problems import Place, Problem, brief, did_you_mean, refusal

MAX_BYTES = 256 * 1024
MAX_DEPTH = 64

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "map", "seq")))
_COLON = re.compile(r"\s*:")

# What word processors and web pages put in place of spaces, quotes and minus signs.
_LOOKALIKES = re.compile(
    r"[\u00a0\u2000-\u200b\u202f\u2060\ufeff]"
    r"|(?<!\S)[\u2018\u201a\u201c\u201e]"
    r"|(?<![^\se])[\u2013\u2212](?=[0-9])"
)


@dataclass(slots=True)
class Node:
    """A mapping's `children` are its keys and values in turn. An alias is its anchor's node."""

    kind: Literal["plain", "quoted", "list", "mapping"]
    place: Place
    text: str = ""
    children: list["Node"] = field(default_factory=list)


def read_text(path: Path, place: Place) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        neighbours = (other.name for other in path.parent.glob("*.y*ml"))
        reason = f"no such launch file{did_you_mean(path.name, neighbours)}"
        raise refusal(Problem(place, reason)) from None
    except IsADirectoryError:
        reason = f"this is a folder; name the launch file, such as {path / 'job.yaml'}"
        raise refusal(Problem(place, reason)) from None
    except (OSError, ValueError) as error:
        raise refusal(Problem(place, f"cannot be read: {error}")) from None
    if len(data) > MAX_BYTES:
        reason = f"a launch file has at most {MAX_BYTES // 1024} KiB; keep data in its own file"
        raise refusal(Problem(place, reason))
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        reason = "this line is not valid Unicode text; save the file as UTF-8"
        raise refusal(Problem(place.at(line), reason)) from None
    # Ctrl-Z is how DOS tools end a file.
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")


def parse(text: str, place: Place) -> Node | None:
    """The one document in `text`, or None if there is none."""
    try:
        return _Composer(text, place).document()
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        reason = (
            f"the control character {text[error.position]!r} is not allowed; "
            "remove it, or save the file as UTF-8"
        )
        raise refusal(Problem(place.at(line), reason)) from None
    except MarkedYAMLError as error:
        raise refusal(_syntax_problem(error, text, place)) from None
    except (AssertionError, ValueError, OverflowError) as error:  # a bad %YAML line or \U escape
        raise refusal(Problem(place, f"not valid YAML: {error}")) from None


def _lookalike(text: str) -> str | None:
    """A message, if `text` has a character that only looks like YAML's punctuation."""
    found = _LOOKALIKES.search(text)
    if not found:
        return None
    return (
        f"{brief(text.strip(' '))} has a {unicodedata.name(found[0]).lower()} "
        f"(U+{ord(found[0]):04X}); retype it in plain ASCII, or put the value in straight quotes"
    )


def _syntax_problem(error: MarkedYAMLError, text: str, place: Place) -> Problem:
    lines = text.split("\n")
    last = min(error.problem_mark.line, len(lines) - 1)
    first = min(error.context_mark.line, last) if error.context_mark else last
    problem = str(error.problem)
    # The parser often notices a slip one line late.
    for number in dict.fromkeys((last, first, max(last - 1, 0))):
        code = re.sub(r"(^|(?<=\s))#.*", "", lines[number])
        cure = _lookalike(code)
        if "\t" in code and (number == last or code.lstrip(" ").startswith("\t")):
            cure = "this line has a tab; use spaces"
        elif code.startswith("```"):
            cure = "this line is a Markdown fence; remove it"
        elif slip := re.match(r"\s*(\w+)(?::(?=\S)|\s*=\s*)(.*)", code):
            cure = f"a key needs a colon and a space; write {slip[1]}: {slip[2]}"
        if cure:
            return Problem(place.at(number + 1), cure)
    if "escape" in problem:
        cure = "put text with backslashes in single quotes"
    elif "quoted scalar" in str(error.context):
        last, cure = first, "close the quote that opens on this line"
    elif "flow" in str(error.context) and "${" in lines[last]:
        cure = 'between braces, a value that has ${...} needs quotes, as in "${SCRATCH}/lm"'
    elif "flow" in str(error.context):
        last, cure = first, "check the commas and the closing bracket of what opens on this line"
    elif "simple key" in str(error.context):
        last, cure = first, "write KEY: VALUE, or start a comment with #"
    else:
        cure = "check the indentation, and quote a value that has ': ' or starts with punctuation"
    return Problem(place.at(last + 1), f"not valid YAML ({problem}); {cure}")


def _scalar(event: Any, place: Place) -> Node:
    if event.style or event.tag:
        # JSON escapes a character beyond U+FFFF as two halves.
        halves = event.value.encode("utf-16", "surrogatepass")
        return Node("quoted", place, halves.decode("utf-16", "surrogatepass"))
    return plain(event.value, place)


def plain(text: str, place: Place) -> Node:
    """An unquoted value."""
    if reason := _lookalike(text):
        raise refusal(Problem(place, reason))
    return Node("plain", place, text)


class _Composer:
    def __init__(self, text: str, place: Place) -> None:
        self._text = text
        self._place = place
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, Node] = {}

    def document(self) -> Node | None:
        root = None
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                node = self._node(event, depth=0)
                if node.kind == "plain" and not node.text:
                    continue
                if root is not None:
                    reason = "a second document starts here; remove the --- above it"
                    raise refusal(Problem(node.place, reason))
                root = node
        return root

    def _node(self, event: Any, depth: int) -> Node:
        place = self._place.at(event.start_mark.line + 1)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                reason = f"no anchor &{event.anchor} ends before this; if it is text, quote it"
                raise refusal(Problem(place, reason))
            return self._anchors[event.anchor]
        if depth > MAX_DEPTH:
            raise refusal(Problem(place, f"values nest more than {MAX_DEPTH} deep"))
        if event.tag not in _TAGS:
            reason = f"the tag {event.tag} is not supported; remove it, or quote the value"
            raise refusal(Problem(place, reason))
        if isinstance(event, events.ScalarEvent):
            node = _scalar(event, place)
        else:
            node = self._collection(event, place, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, start: Any, place: Place, depth: int) -> Node:
        node = Node("mapping" if isinstance(start, events.MappingStartEvent) else "list", place)
        previous_end = 0
        for event in self._events:
            if isinstance(event, events.CollectionEndEvent):
                break
            child = self._node(event, depth + 1)
            is_flow_value = start.flow_style and node.kind == "mapping" and len(node.children) % 2
            # YAML reads {steps:200} and {rate: 0,5} as keys that have no value.
            is_blank = child.kind == "plain" and not child.text
            if is_flow_value and is_blank and not _COLON.match(self._text, previous_end):
                key = node.children[-1]
                reason = (
                    f"{brief(key.text)} has no value; write KEY: VALUE with a space after the "
                    "colon, decimals with a point, and text that has commas in quotes"
                )
                raise refusal(Problem(key.place, reason))
            node.children.append(child)
            previous_end = event.end_mark.index
        return node
