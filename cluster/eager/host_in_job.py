"""What a job tells each host's context about its surroundings."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.eager.tpu import TpuSystem


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


@dataclass(frozen=True, slots=True)
class HostInJob:
    """Which host of a job a context is, and how it reaches the job's paths and TPU system."""

    host: int = 0
    hosts: int = 1
    path_for_writing: Callable[[str], str] = _absolute
    tpu: TpuSystem = field(default_factory=TpuSystem)
