"""From a file, a dict or a JobConfig, and overrides, to a checked JobConfig."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cluster.config.document import Document
from cluster.config.explaining import explain
from cluster.config.models import JobConfig
from cluster.config.problems import ConfigError, KeyPath, Place, Problem, brief, refusal
from cluster.config.references import Reference
from cluster.config.values import folder_safe
from cluster.config.yaml_tree import read_text
from cluster.core.errors import InvalidArgumentError, NotFoundError

_GENERIC_STEMS = ("job", "config")
# Ray names its copy of a folder by content, so a job named after it would lose its checkpoints
# with every edit.
_RAY_COPY_PREFIX = "_ray_pkg_"
_UNNAMED = (
    "%s has no name, so this job is called `job`, like every other such job on the cluster. "
    "Add `name: ...` to keep its checkpoints apart from theirs."
)


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | JobConfig, overrides: Sequence[str] = ()
) -> JobConfig:
    """Read and check a launch file, after applying each `KEY=VALUE` in turn.

    Raises one ConfigError that lists every problem.
    """
    document, folder = _open(source)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        document.override(override)
    problems = [*document.problems, *_missing_files(document, folder)]
    try:
        config = JobConfig.model_validate(document.data)
    except ValidationError as error:
        raise refusal(*problems, *explain(error, document)) from None
    if problems:
        raise refusal(*problems)
    config._folder = folder
    return config


def _open(source: object) -> tuple[Document, Path]:
    if isinstance(source, JobConfig | Mapping):
        document = Document(Place("config"))
        document.data = dict(source)
        return document, source.folder if isinstance(source, JobConfig) else Path.cwd()
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"a config is a path, a dict or a JobConfig, not {brief(source)}")
    place = Place(os.fspath(source))
    path = Path(os.path.expanduser(source))
    document = Document(place)
    document.read_yaml(read_text(path, place))
    folder = path.absolute().parent.resolve()
    default_name = folder.name if path.stem in _GENERIC_STEMS else path.stem
    if default_name.startswith(_RAY_COPY_PREFIX):
        default_name = "job"
        if "name" not in document.data and document.data.get("checkpoints"):
            logging.getLogger("podslice").warning(_UNNAMED, source)
    document.data.setdefault("name", folder_safe(default_name))
    return document, folder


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
