"""How a JobConfig came about: what loading it again needs, beyond its fields."""

from dataclasses import dataclass, field
from pathlib import Path

from cluster.config.problems import KeyPath
from cluster.config.templates import Expansion


@dataclass(frozen=True, slots=True)
class Origin:
    folder: Path = field(default_factory=Path.cwd)
    default_name: str | None = None  # None if a name was given
    directory_file: Path | None = None  # the launch file, if it gave checkpoints.directory
    expansions: dict[KeyPath, Expansion] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict, repr=False)  # that those used
