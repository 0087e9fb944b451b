"""Checkpoints: sharded saves and restores by any group of processes, and plain reads and writes.

Each name loads on first use, so that reading one tensor imports little.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cluster.checkpoint.calls import export as export
    from cluster.checkpoint.calls import restore as restore
    from cluster.checkpoint.calls import save as save
    from cluster.checkpoint.checkpointer import Checkpointer as Checkpointer
    from cluster.checkpoint.distributed.saver import SaveHandle as SaveHandle
    from cluster.checkpoint.dtensor_prefixes import sharded_prefixes as sharded_prefixes
    from cluster.checkpoint.leaves.json_leaves import Json as Json
    from cluster.checkpoint.leaves.json_leaves import PerHost as PerHost
    from cluster.checkpoint.merging import merge as merge
    from cluster.checkpoint.opening import open as open
    from cluster.checkpoint.reader import Reader as Reader
    from cluster.checkpoint.writing import write as write

_HOMES = {
    "Checkpointer": "checkpointer",
    "Json": "leaves.json_leaves",
    "PerHost": "leaves.json_leaves",
    "Reader": "reader",
    "SaveHandle": "distributed.saver",
    "export": "calls",
    "merge": "merging",
    "open": "opening",
    "restore": "calls",
    "save": "calls",
    "sharded_prefixes": "dtensor_prefixes",
    "write": "writing",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
