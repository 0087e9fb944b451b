"""Reads a launch file into ruamel.yaml's nodes, and says how to cure its syntax errors.

Nodes, not ruamel's values: they keep the text that was typed, which `name` and `env` take as it is.
"""

import re
import unicodedata
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import Node
from ruamel.yaml.reader import ReaderError

from cluster.config.problems import Place, Problem, brief, did_you_mean, refusal

MAX_BYTES = 256 * 1024
MAX_DEPTH = 64

# What word processors and web pages put in place of spaces, quotes and minus signs.
_LOOKALIKES = re.compile(
    r"[\u00a0\u2000-\u200b\u202f\u2060\ufeff]"
    r"|(?<!\S)[\u2018\u201a\u201c\u201e]"
    r"|(?<![^\se])[\u2013\u2212](?=[0-9])"
)


def read_file(path: Path, place: Place) -> bytes:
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
    return data


def parse(source: bytes | str, place: Place) -> Node | None:
    """The one document in `source`, or None if there is none."""
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth, yaml.composer.warn_double_anchors = MAX_DEPTH + 1, False
    try:
        found = yaml.compose_all(source)
        documents: list[Node] = [each for each in found if each.value != "" or each.style]
    except ReaderError as error:
        raise refusal(_character_problem(error, source, place)) from None
    except MaxDepthExceededError as error:
        reason = f"values nest more than {MAX_DEPTH} deep"
        raise refusal(Problem(place.at(error.problem_mark.line + 1), reason)) from None
    except MarkedYAMLError as error:
        raise refusal(_syntax_problem(error, place)) from None
    except (AssertionError, ValueError, OverflowError) as error:  # a bad %YAML line or \U escape
        raise refusal(Problem(place, f"not valid YAML: {error}")) from None
    if len(documents) > 1:
        reason = "a second document starts here; remove the --- above it"
        raise refusal(Problem(place.at(documents[1].start_mark.line + 1), reason))
    return documents[0] if documents else None


def _character_problem(error: ReaderError, source: bytes | str, place: Place) -> Problem:
    if error.encoding != "unicode":  # the position counts bytes
        assert isinstance(source, bytes)
        reason = "this line is not valid Unicode text; save the file as UTF-8"
        return Problem(place.at(source.count(b"\n", 0, error.position) + 1), reason)
    text = source if isinstance(source, str) else source.decode(errors="replace")
    reason = (
        f"the control character {chr(error.character)!r} is not allowed; "
        "remove it, or save the file as UTF-8"
    )
    return Problem(place.at(text.count("\n", 0, error.position) + 1), reason)


def lookalike(text: str) -> str | None:
    """A message, if `text` has a character that only looks like YAML's punctuation."""
    found = _LOOKALIKES.search(text)
    if not found:
        return None
    return (
        f"{brief(text.strip(' '))} has a {unicodedata.name(found[0]).lower()} "
        f"(U+{ord(found[0]):04X}); retype it in plain ASCII, or put the value in straight quotes"
    )


def _syntax_problem(error: MarkedYAMLError, place: Place) -> Problem:
    lines = re.split(r"\r\n?|\n", error.problem_mark.buffer.strip("\0\ufeff"))
    last = min(error.problem_mark.line, len(lines) - 1)
    first = min(error.context_mark.line, last) if error.context_mark else last
    problem = str(error.problem)
    # The parser often notices a slip one line late.
    for number in dict.fromkeys((last, first, max(last - 1, 0))):
        code = re.sub(r"(^|(?<=\s))#.*", "", lines[number])
        cure = lookalike(code)
        if "\t" in code and (number == last or code.lstrip(" ").startswith("\t")):
            cure = "this line has a tab; use spaces"
        elif code.startswith("```"):
            cure = "this line is a Markdown fence; remove it"
        elif slip := re.match(r"\s*(\w+)(?::(?=\S)|\s*=\s*)(.*)", code):
            cure = f"a key needs a colon and a space; write {slip[1]}: {slip[2]}"
        if cure:
            return Problem(place.at(number + 1), cure)
    if "undefined alias" in problem:
        cure = "no anchor of that name comes before it; if it is text, quote it"
    elif "escape" in problem:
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
