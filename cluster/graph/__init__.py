"""TensorFlow's graphs, without TensorFlow. Each name loads on first use, for a quick start."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cluster.graph.files import load as load
    from cluster.graph.files import save as save
    from cluster.graph.model import Graph as Graph
    from cluster.graph.optimizing import optimize as optimize
    from cluster.graph.session import Session as Session
    from cluster.graph.shared_names import share_resource_names as share_resource_names
    from cluster.graph.tracing import to_jax as to_jax
    from cluster.graph.upgrading import upgrade as upgrade

_HOMES = {
    "Graph": "model",
    "Session": "session",
    "load": "files",
    "optimize": "optimizing",
    "save": "files",
    "share_resource_names": "shared_names",
    "to_jax": "tracing",
    "upgrade": "upgrading",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cluster.graph' has no attribute {name!r}")
    return getattr(import_module(f"cluster.graph.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
