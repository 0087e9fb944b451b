"""`${...}` in a launch file's text: an environment variable, `${name}` or `${args.KEY}`."""

import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

from cluster.config.problems import brief, did_you_mean

MAX_LENGTH = 128 * 1024  # Linux's limit for one environment variable

_TOKEN = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
_VARIABLE = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_LIST_SEPARATORS = ("", ":", ";", ",", " ")
_WORDS = {True: "true", False: "false", None: "null"}
# Ray expands $NAME and ${NAME} in env_vars, has no escape, and then deletes each ${UNSET}.
_NOTHING = "${PODSLICE_NEVER_SET}"


class Expansion(NamedTuple):
    """A value as written, as expanded, and as escaped so that Ray leaves it alone."""

    template: str
    text: str
    for_ray: str  # what Ray's own expansion, on a worker's node, turns into `text`


@dataclass(slots=True)
class Scope:
    """The values that `${...}` can name. A bad reference is a ValueError with the cure."""

    name: str | None  # None if the job's name says nothing about it
    args: object
    environment: Mapping[str, str]
    require_variables: bool = True  # else an unset one stays as written
    used: dict[str, str] = field(default_factory=dict)  # of `environment`
    _defined: dict[str, Expansion] = field(default_factory=dict)

    def directory(self, template: str) -> Expansion:
        def resolve(match: re.Match[str]) -> tuple[str, str]:
            key = match[1]
            if key.startswith("args."):
                value = self._argument(key)
                is_path = match.start() == 0 and template[match.end() :][:1] in ("", "/")
                if not (is_path and isinstance(value, str | os.PathLike)):
                    return _path_component(key, value), ""
                text = os.fspath(value)
            else:
                text = self._name_or_variable(key, "")
            if not text:
                raise ValueError(f"{match[0]} is empty: give it a value, or write the path out")
            return text, ""

        expansion = _expand(template, resolve)
        return expansion._replace(for_ray=expansion.text)

    def variable(self, name: str, template: str) -> Expansion:
        """The value of an entry of `env`, which later entries may then refer to."""

        def resolve(match: re.Match[str]) -> tuple[str, str]:
            key = match[1]
            if key in self._defined and key != "name":
                return self._defined[key].text, self._defined[key].for_ray
            if key == name and _is_list_item(match):
                return match[0], match[0]  # as in PATH: ${PATH}:/x, which extends each node's own
            if key.startswith("args."):
                text = _as_text(key, self._argument(key))
            else:
                text = self._name_or_variable(key, f", or ${key} for each node's own value")
            return text, re.sub(r"\$", lambda _: "$" + _NOTHING, text)

        self._defined[name] = _expand(template, resolve)
        return self._defined[name]

    def _name_or_variable(self, key: str, other_cure: str) -> str:
        if key == "name":
            if self.name is None:
                raise ValueError("${name} needs a `name` in a Ray job: add one, as in name: lm")
            return self.name
        if not _VARIABLE.fullmatch(key):
            raise ValueError(
                f"{brief('${' + key + '}')} is not ${{VARIABLE}}, ${{name}} or ${{args.KEY}}; "
                "for a plain ${ write $${"
            )
        if key in self.environment:
            self.used[key] = self.environment[key]
            return self.used[key]
        if not self.require_variables:
            return f"${{{key}}}"
        if isinstance(self.args, Mapping) and key in self.args:
            other_cure = f", or ${{args.{key}}} for the argument"
        raise ValueError(
            f"the environment variable {key} is not set: set it where the driver runs, "
            f"or write the value out{other_cure}"
        )

    def _argument(self, key: str) -> object:
        for value in _find(self.args, key.removeprefix("args.")):
            return value
        names = list(self.args)[:1000] if isinstance(self.args, Mapping) else []
        hint = did_you_mean(key, (f"args.{name}" for name in names))
        raise ValueError(f"${{{key}}} names no argument: add it to args{hint}")


def _expand(template: str, resolve: Callable[[re.Match[str]], tuple[str, str]]) -> Expansion:
    parts, position, length = [], 0, len(template)
    for match in _TOKEN.finditer(template):
        if match[1] is not None and not match[2]:
            raise ValueError(f"{brief(match[0])} has no closing }}; for a plain ${{ write $${{")
        plain = template[position : match.start()]
        value = ("${", f"${_NOTHING}{{") if match[1] is None else resolve(match)
        parts += [(plain, plain), value]
        position, length = match.end(), length + len(value[0])
        if length > MAX_LENGTH:
            raise ValueError(f"this expands to over {MAX_LENGTH:,} characters: shorten it")
    parts.append((template[position:], template[position:]))
    text, for_ray = map("".join, zip(*parts, strict=True))
    return Expansion(template, text, for_ray)


def _is_list_item(match: re.Match[str]) -> bool:
    around = match.string[: match.start()][-1:], match.string[match.end() :][:1]
    return any(around) and all(each in _LIST_SEPARATORS for each in around)


def _find(value: object, dotted: str) -> Iterator[object]:
    """The values under a dotted name. A key may have dots of its own."""
    if isinstance(value, Mapping | list | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            if dotted == str(key):
                yield child
            elif dotted.startswith(f"{key}."):
                yield from _find(child, dotted.removeprefix(f"{key}."))


def _as_text(key: str, value: object) -> str:
    if value is None or isinstance(value, bool):
        return _WORDS[value]
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    part = next(iter(value), "KEY") if isinstance(value, Mapping) else 0
    is_nest = isinstance(value, Mapping | list | tuple)
    cure = f"name one item, as in ${{{key}.{part}}}" if is_nest else "name another argument"
    raise ValueError(f"${{{key}}} is {brief(value)}, not text, a number or a switch: {cure}")


def _path_component(key: str, value: object) -> str:
    """Text that no other value gives, and that cannot lead out of the folder around it."""
    text = _as_text(key, value)
    if not isinstance(value, str | os.PathLike):
        return text
    if _spells_a_scalar(text):
        return f"'{text}'"
    unsafe = r"[%'\x00-\x1f]"
    if text and {"", ".", ".."} & set(text.split("/")):
        unsafe += r"|/|\A\."
    return re.sub(unsafe, lambda found: quote(found[0], safe="").replace(".", "%2E"), text)


def _spells_a_scalar(text: str) -> bool:
    for kind in (int, float):
        with suppress(ValueError):
            if repr(kind(text)) == text:
                return True
    return text in _WORDS.values()
