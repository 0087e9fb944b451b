"""How a JobConfig came about: what loading it again needs, beyond its fields."""

from dataclasses import dataclass, field
from pathlib import Path

from cluster.config.problems import KeyPath
from cluster.config.templates import Expansion


@dataclass(frozen=True, slots=True)
class Origin:
    """The folder, templates and variables that a `JobConfig` was made from."""

    folder: Path = field(default_factory=Path.cwd)
    default_name: str | None = None  # None if a name was given
    files: dict[KeyPath, Path] = field(default_factory=dict)  # the launch file, by folders it gave
    expansions: dict[KeyPath, Expansion] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict, repr=False)  # that those used
