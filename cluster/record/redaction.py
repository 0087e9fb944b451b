"""Keeps a job's secrets out of its record, and makes users' values plain JSON."""

import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np

from cluster.core.credentials import HIDDEN, without_credentials
from cluster.record.events import printable
from cluster.record.metric_lines import as_json

MOST_ITEMS = 100_000
_MOST_LEVELS, _LONGEST_TEXT = 64, 100_000
# Such as 1, 4096 or false. To hide those wherever they occur would ruin every log.
_HARMLESS = re.compile(r".{0,4}|false|[-+.0-9]{1,7}", re.IGNORECASE)


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        hidden = {line for line in lines if not _HARMLESS.fullmatch(line)}
        hidden |= {repr(line)[1:-1] for line in hidden}
        longest_first = sorted(hidden, key=len, reverse=True)
        self._secrets = re.compile("|".join(map(re.escape, longest_first))) if hidden else None

    def __call__(self, text: str) -> str:
        text = self._secrets.sub(HIDDEN, text) if self._secrets else text
        return printable(without_credentials(text))

    def plain(self, value: Any) -> Any:
        """As JSON. What JSON cannot hold, and what is past MOST_ITEMS, is only described."""
        return self._plain(value, [MOST_ITEMS], 0)

    def _plain(self, value: Any, room: list[int], level: int) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            if value.size > room[0]:
                return f"{value.dtype}{list(value.shape)}"
            value = value.tolist()
        if isinstance(value, float):
            return as_json(float(value))
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63):
            return value
        if isinstance(value, str | os.PathLike):
            return self(os.fsdecode(value))[:_LONGEST_TEXT]
        is_nest = isinstance(value, Mapping | list | tuple | Set)
        if not is_nest or len(value) > room[0] or level > _MOST_LEVELS:
            return self._described(value)
        room[0] -= len(value)
        if isinstance(value, Mapping):
            return {self(str(k)): self._plain(item, room, level + 1) for k, item in value.items()}
        return [self._plain(item, room, level + 1) for item in value]

    def _described(self, value: Any) -> str:
        if isinstance(value, Mapping | list | tuple | Set | bytes):
            return f"<{type(value).__name__} of {len(value):,}>"
        with suppress(Exception):  # whole, since half a secret would not be found
            return self(repr(value))[:1000]
        return reprlib.repr(type(value))


def leaves(value: Any) -> Iterator[str]:
    """The texts in a section of a launch file."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    elif isinstance(value, str):
        yield value


def hidden(section: Any) -> Any:
    """Its keys alone."""
    if isinstance(section, Mapping):
        return {key: hidden(value) for key, value in section.items()}
    return HIDDEN
