"""What is wrong with a launch file, and where."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches

from cluster.core.errors import InvalidArgumentError

KeyPath = tuple[Hashable, ...]
MAX_SHOWN = 20


class ConfigError(InvalidArgumentError):
    """A launch file or an override is wrong. The message has a line for each problem."""


@dataclass(frozen=True, slots=True)
class Place:
    """A file and a line of it, or a source that has no lines, such as an override."""

    source: str
    line: int | None = None
    is_override: bool = False

    @property
    def order(self) -> tuple[bool, int]:
        return self.is_override, self.line or 0

    def at(self, line: int) -> "Place":
        return self if self.is_override else Place(self.source, line)

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


@dataclass(frozen=True, slots=True)
class Problem:
    """One line of a `ConfigError`."""

    place: Place
    text: str
    path: KeyPath = ()

    def __str__(self) -> str:
        key = f"{dotted(self.path)}: " if self.path else ""
        return f"{self.place}: {key}{self.text}"


def refusal(*problems: Problem) -> ConfigError:
    """One error for all `problems`: those of the file in line order, then the overrides'."""
    ordered = sorted(problems, key=lambda p: p.place.order)
    lines = list(dict.fromkeys(map(str, ordered)))
    if len(lines) > MAX_SHOWN:
        lines[MAX_SHOWN:] = [f"... and {len(lines) - MAX_SHOWN} more problems"]
    return ConfigError("\n".join(lines))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def brief(value: object) -> str:
    """A value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def closest(word: object, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(str(word).lower(), by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A question to append to a message, or nothing if no choice is close."""
    match = closest(word, choices)
    return f"; did you mean {match!r}?" if match else ""
