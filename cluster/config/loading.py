"""From a file, a dict or a JobConfig, and overrides, to a checked JobConfig."""

import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from cluster.config import naming
from cluster.config.document import DIRECTORY, FOLDERS, VARIABLE_SECTIONS, Document
from cluster.config.explaining import explain
from cluster.config.models import JobConfig
from cluster.config.origin import Origin
from cluster.config.problems import MAX_SHOWN, ConfigError, KeyPath, Place, Problem, brief, refusal
from cluster.config.references import Reference
from cluster.config.templates import Expansion, Scope
from cluster.config.values import folder_safe
from cluster.config.yaml_file import read_file
from cluster.core.errors import InvalidArgumentError, NotFoundError

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | JobConfig


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> JobConfig:
    """Read and check a launch file, after applying each `KEY=VALUE` in turn.

    Raises one ConfigError that lists every problem.
    """
    return Draft(source, overrides).check()


class Draft:
    """A launch file as written, with its overrides: nothing is expanded or checked yet."""

    def __init__(self, source: ConfigSource, overrides: Sequence[str] = ()) -> None:
        self._document, self._origin = _open(source)
        for override in [overrides] if isinstance(overrides, str) else overrides:
            self._document.override(override)

    def update(self, keys: Mapping[str, Any]) -> None:
        """Replaces top-level keys with Python values."""
        for key, value in keys.items():
            self._document.put((key,), value, Place(f"keyword {key}", is_override=True))

    def file_of(self, folder: KeyPath) -> Path | None:
        """The launch file, if it gives one of the FOLDERS and nothing has replaced that."""
        is_kept = not self._document.place_of(folder).is_override
        return self._origin.files.get(folder) if is_kept and self._document.get(folder) else None

    def check(self, *, require_variables: bool = True) -> JobConfig:
        """Without `require_variables`, an unset `${VARIABLE}` stays as it is written."""
        document, folder = self._document.copy(), self._origin.folder
        default = None if "name" in document.data else self._origin.default_name
        name = str(document.data.setdefault("name", default))
        is_unnamed_ray_job = default is not None and naming.is_ray_copy(folder)
        scope = Scope(
            None if is_unnamed_ray_job and name == naming.FALLBACK_NAME else name,
            document.data.get("args"),
            ChainMap(self._origin.variables, os.environ),
            require_variables,
        )
        expansions = _expand(document, scope)
        problems = [*document.problems, *_missing_files(document, folder)]
        directory = expansions.get(DIRECTORY)
        if is_unnamed_ray_job and directory and naming.is_relative(directory.text):
            reason = naming.needs_name(directory.text, name)
            problems.append(Problem(document.place_of(DIRECTORY), reason, DIRECTORY))
        try:
            config = JobConfig.model_validate(document.data)
        except ValidationError as error:
            raise refusal(*problems, *explain(error, document)) from None
        if problems:
            raise refusal(*problems)
        files = {path: file for path in FOLDERS if (file := self.file_of(path))}
        config._origin = Origin(folder, default, files, expansions, scope.used)
        return config


def escaped_for_ray(config: JobConfig) -> JobConfig:
    """`config`, with its variables spelled so that Ray does not expand them a second time."""
    document = Document(Place("config"))
    document.data = {"env": config.env, "runtime_env": config.runtime_env}
    for path, expansion in config._origin.expansions.items():
        if expansion.for_ray != expansion.text:
            document.put(path, expansion.for_ray)
    return config.model_copy(update=document.data)


def _open(source: object) -> tuple[Document, Origin]:
    if isinstance(source, JobConfig):
        return _reopen(source)
    if isinstance(source, Mapping):
        document = Document(Place("config"))
        document.data = dict(source)
        return document, Origin(default_name=naming.FALLBACK_NAME)
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"a config is a path, a dict or a JobConfig, not {brief(source)}")
    place = Place(os.fspath(source))
    path = Path(os.path.expanduser(source))
    document = Document(place)
    document.read_yaml(read_file(path, place))
    folder = path.absolute().parent.resolve()
    name = folder_safe(naming.default_name(path, folder))
    return document, Origin(folder, name, dict.fromkeys(FOLDERS, folder / path.name))


def _reopen(config: JobConfig) -> tuple[Document, Origin]:
    """Undoes what `check` did, except to values that have been replaced since."""
    document, origin = Document(Place("config")), config._origin
    document.data = dict(config)
    if not config.is_named:
        origin = replace(origin, default_name=document.data.pop("name"))
    for path, (template, *forms) in origin.expansions.items():
        if document.get(path) not in forms:
            origin = replace(origin, files={k: v for k, v in origin.files.items() if k != path})
        elif template != document.get(path):
            document.put(path, template)
    return document, origin


def _expand(document: Document, scope: Scope) -> dict[KeyPath, Expansion]:
    """Expands the folders and the variables in place. The model reports what is not text."""
    paths = list(FOLDERS)
    for section in VARIABLE_SECTIONS:
        if isinstance(variables := document.get(section), Mapping):
            paths += [(*section, name) for name in variables]
    expansions = {}
    for path in paths:
        value = document.get(path)
        if not isinstance(value, str | os.PathLike) and type(value) is not int:
            continue
        name, text = str(path[-1]), str(value)
        try:
            found = scope.directory(text) if path in FOLDERS else scope.variable(name, text)
        except ValueError as error:
            document.problems.append(Problem(document.place_of(path), str(error), path))
            if len(document.problems) > MAX_SHOWN:
                break
            continue
        if found.text != text:
            document.put(path, found.text)
        expansions[path] = found
    return expansions


def _missing_files(document: Document, folder: Path) -> Iterator[Problem]:
    references: dict[KeyPath, object] = {("program",): document.data.get("program")}
    if isinstance(devices := document.data.get("custom_devices"), Mapping):
        for name, entry in devices.items():
            if isinstance(entry, Mapping):
                references["custom_devices", name, "device"] = entry.get("device")
            elif isinstance(entry, str):
                references["custom_devices", name] = entry
    for path, text in references.items():
        try:
            reference = Reference.parse(str(text))
            # An absolute path may exist only on the hosts.
            if reference.is_file and not reference.source.startswith(("/", "~")):
                reference.find_file(folder)
        except InvalidArgumentError:
            continue  # the model reports it
        except NotFoundError as error:
            yield Problem(document.place_of(path), str(error), path)
