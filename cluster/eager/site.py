"""What a job tells each host's context about its surroundings."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.eager.tpu import TpuSystem


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


@dataclass(frozen=True, slots=True)
class Site:
    host: int = 0
    hosts: int = 1
    path_for_writing: Callable[[str], str] = _absolute
    tpu: TpuSystem = field(default_factory=TpuSystem)
