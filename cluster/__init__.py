"""podslice's public names. Each loads on first use, so `import cluster` starts nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cluster import checkpoint as checkpoint
    from cluster import devices as devices
    from cluster import errors as errors
    from cluster import graph as graph
    from cluster import ops as ops
    from cluster.checkpoint import SaveHandle as SaveHandle
    from cluster.config import JobConfig as JobConfig
    from cluster.core.device_name import DeviceName as DeviceName
    from cluster.core.dtypes import RESOURCE as RESOURCE
    from cluster.core.topology import Topology as Topology
    from cluster.eager import Context as Context
    from cluster.eager import CustomDevice as CustomDevice
    from cluster.job.job import Job as Job
    from cluster.job.job import start as start
    from cluster.layout import Layout as Layout
    from cluster.layout import Mesh as Mesh
    from cluster.runtime.worker import Worker as Worker

_MODULES = ("checkpoint", "devices", "errors", "graph", "ops")
_HOMES = {
    "RESOURCE": "cluster.core.dtypes",
    "Context": "cluster.eager",
    "CustomDevice": "cluster.eager",
    "DeviceName": "cluster.core.device_name",
    "Job": "cluster.job.job",
    "JobConfig": "cluster.config",
    "Layout": "cluster.layout",
    "Mesh": "cluster.layout",
    "SaveHandle": "cluster.checkpoint",
    "Topology": "cluster.core.topology",
    "Worker": "cluster.runtime.worker",
    "start": "cluster.job.job",
}
__all__ = [*_MODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"cluster.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'cluster' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
